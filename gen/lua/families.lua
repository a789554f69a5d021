-- Which kernel family serves a problem. runtime/problem/target.c has each target's.

---@class Family
---@field knobs Knob[]
---@field preferences fun(spec: Spec, shape: Shape): table[]
---@field worth_trying fun(name: string, t: table, spec: Spec, shape: Shape): (integer|boolean)[]?
---@field layout fun(spec: Spec, t: table): Layout?, string?

local M = {}

---@param spec Spec
---@return Family
function M.choose(spec)
  local folder = spec.family .. "/"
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
