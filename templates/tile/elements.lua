-- The element types of tensors and KV caches, by the names in spec.dtype and spec.cache_dtype,
-- which are those of PTX. tile/elements.cuh declares a struct for each type that a kernel needs.
--
-- An 8-bit float needs only its row, since widen_fp8 and narrow_fp8 follow from its format.

---@class ElementType
---@field bits integer
---@field fraction_bits integer
---@field product string the 16-bit type in which tensor cores multiply it; widening must be exact
---@field scaled boolean a cache of this type holds K / k_scale and V / v_scale
---@field largest integer? the finite value at which narrowing to 8 bits saturates
---@field name string? derived, as are the next two
---@field struct string? its name in CUDA
---@field widened boolean? kernels must widen it before they multiply it

---@type table<string, ElementType>
local TYPES = {
  f16 = { bits = 16, fraction_bits = 10, product = "f16", scaled = false },
  bf16 = { bits = 16, fraction_bits = 7, product = "bf16", scaled = false },
  e4m3 = { bits = 8, fraction_bits = 3, product = "f16", scaled = true, largest = 448 },
}

for name, row in pairs(TYPES) do
  row.name, row.struct, row.widened = name, name:upper(), row.product ~= name
end

local M = {}

--- The types that mma.sync and the conversions from fp32 take.
M.PRODUCTS = { TYPES.f16, TYPES.bf16 }

---@param name string
---@return ElementType
function M.named(name)
  return TYPES[name] or error(("tile/elements.lua has no element type '%s'"):format(name), 0)
end

--- The types that a kernel declares, each after the type of its products.
---@param spec Spec
---@return ElementType[]
function M.declared(spec)
  local types, cache = { table.unpack(M.PRODUCTS) }, M.named(spec.cache_dtype)
  if cache.widened then
    types[#types + 1] = cache
  end
  return types
end

return M
