-- Which kernels serve attention from a KV cache.

local copy = require("kv/copy")
local decode = require("decode/decode")
local elements = require("tile/elements")
local mixed = require("decode/mixed")
local space = require("space")

---@param spec Spec
---@return Family?
---@return string?
return function(spec)
  local forward = require(spec.family .. "/forward")
  if elements.copied(spec) then
    if spec.shared_prefix then
      return nil, "shared_prefix needs K and V of one type, which is f16, bf16 or e4m3"
    elseif spec.pass == "decode" or spec.invariant then
      return decode
    end
    forward = copy(forward)
  elseif elements.streamed(spec).widened and not forward.widens then
    if spec.shared_prefix then
      return nil, ("shared_prefix needs a 16-bit cache in the %s family"):format(spec.family)
    end
    return decode
  elseif spec.pass == "decode" and not (spec.invariant or spec.shared_prefix) then
    return decode
  end
  -- The decode kernel can serve the call alone too, and a tiling of its own asks for that.
  return space.over(mixed(forward), { { other = not spec.shared_prefix and decode or nil } })[1]
end
