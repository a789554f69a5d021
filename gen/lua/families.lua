-- Which kernel family serves a problem, and what its target offers.

---@class Family
---@field knobs Knob[]
---@field preferences fun(spec: Spec, shape: Shape): table[]
---@field worth_trying fun(name: string, t: table, spec: Spec, shape: Shape): (integer|boolean)[]?
---@field layout fun(spec: Spec, t: table): Layout?, string?

local M = {}

-- KiB of shared memory for a block, by compute capability. Any other GPU has at least 99.
local SHARED_KIB = { [80] = 163, [87] = 163, [90] = 227, [100] = 227, [103] = 227, [110] = 227 }

--- Fills in what the target decides, and returns the family.
---@param spec Spec
---@return Family
function M.choose(spec)
  local most = 1024 * (SHARED_KIB[spec.capability] or 99)
  spec.shared_limit = spec.shared_limit > 0 and math.min(spec.shared_limit, most) or most
  if spec.force_sm80 then
    spec.capability = 80
  end
  local folder = spec.capability == 90 and "sm90/" or "sm80/"
  if not spec.cached and spec.pass ~= "merge" then
    return require(folder .. spec.pass)
  elseif spec.pass == "append" then
    return require("aux/rowwise")("append", "kv/append.cu")
  elseif spec.pass == "merge" then
    return require("aux/rowwise")("merge", "aux/merge.cu")
  elseif spec.pass == "decode" or require("tile/elements").named(spec.cache_dtype).widened then
    return require("decode/decode") -- no other kernel can widen a cache
  end
  return require("decode/mixed")(folder .. "forward")
end

return M
