-- Which kernel family serves a problem. runtime/problem/target.c has each target's.

---@class Family
---@field knobs Knob[]
---@field preferences fun(spec: Spec, shape: Shape): table[]
---@field worth_trying fun(name: string, t: table, spec: Spec, shape: Shape): (integer|boolean)[]?
---@field layout fun(spec: Spec, t: table): Layout?, string?

local M = {}

---@param spec Spec
---@param shape Shape
---@param text string of the tiling
---@return Family?
---@return string? why none can serve it
function M.choose(spec, shape, text)
  if spec.pass == "append" then
    return require("aux/rowwise")("append", "kv/append.cu")
  elseif spec.pass == "merge" then
    return require("aux/rowwise")("merge", "aux/merge.cu")
  elseif spec.q_dtype == "e4m3" or spec.quantize then
    return require("fp8/families")(spec)
  elseif require("wide/serves")(spec) then
    return require("wide/families")(spec)
  elseif spec.block_q > 0 then
    return require("mask/block_tilings")(require(spec.family .. "/" .. spec.pass))
  elseif not spec.cached then
    return require("schedule/extended")(require(spec.family .. "/" .. spec.pass), spec, shape, text)
  end
  return require("kv/families")(spec)
end

return M
