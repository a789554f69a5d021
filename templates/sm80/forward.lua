-- The mma.sync forward kernel's tiling space, defaults and layout.

local block = require("sm80/block")
local space = require("space")

local M = {}

M.knobs = {
  space.choice("m", { 32, 64, 128, 192, 256 }), -- queries per tile
  space.range("n", 16, 128, 16), -- keys per tile
  space.choice("warps", { 2, 4, 8 }),
  space.range("blocks", 1, 4, 1), -- that share a processor's registers
  space.range("stages", 1, 2, 1), -- buffers each for K and V
  space.switch("q_regs"),
  space.switch("spread"), -- copies are issued between the steps of a product
  space.switch("imax"),
}

--- Tilings in order of preference. The first that fits, with the caller's choices laid over it,
--- is taken.
---@param spec Spec
---@param shape Shape
---@return table[]
function M.preferences(spec, shape)
  local base = { m = 128, n = 64, warps = 4, blocks = 1, stages = 1, q_regs = false, spread = true,
    imax = false }
  local wanted
  if shape.len_q <= 64 then
    wanted = { { m = 64 } }
  elseif spec.d_v <= 64 and spec.d_qk <= 64 then
    wanted = { { q_regs = true, stages = 2 } }
  elseif spec.d_v <= 128 then
    wanted = { {} }
  else
    wanted = { { warps = 8 } }
  end
  wanted[#wanted + 1] = { warps = 8, n = 32 }
  wanted[#wanted + 1] = { m = 64, n = 32 }
  wanted[#wanted + 1] = { m = 32, n = 16, warps = 2 }
  return space.over(base, wanted)
end

--- The values of a knob that the tuner tries, given the knobs before it; nil keeps the default.
---@param name string
---@param t table
---@param spec Spec
---@param shape Shape
---@return (integer|boolean)[]?
function M.worth_trying(name, t, spec, shape)
  local both = { false, true }
  local small = shape.len_q <= 512 or shape.rows <= 32768
  return ({
    m = small and { 64, 128 } or { 64, 128, 256 },
    n = spec.d_v <= 64 and { 64, 96, 128 } or { 32, 48, 64, 96 },
    warps = t.m == 64 and { 4 } or { 4, 8 },
    stages = { 1, 2 },
    q_regs = both,
  })[name]
end

--- The template's names and the launches for one tiling, or nil and why it is impossible.
---@param spec Spec
---@param t table
---@return Layout?
---@return string?
function M.layout(spec, t)
  if t.m % (16 * t.warps) ~= 0 then
    return nil, "each warp needs a multiple of 16 queries"
  end
  local held_q = t.q_regs and block.round_up(spec.d_qk, 16) // 4 or 0
  local forward, why = block.new(spec, { warps = t.warps, blocks = t.blocks,
    live = t.m // (16 * t.warps) * (spec.d_v // 2 + t.n // 2 + held_q), regions = {
    { "Q_TILE", block.tile(t.m, spec.d_qk) },
    { "K_TILES", t.stages * block.tile(t.n, spec.d_qk) },
    { "V_TILES", t.stages * block.tile(t.n, spec.d_v) },
  } })
  if not forward then
    return nil, why
  end
  return {
    templates = { "sm80/forward.cu" },
    names = { forward = forward },
    launches = {
      { name = "fg_forward", grid = "queries", threads = forward.threads,
        shared_bytes = forward.shared_bytes, tile_rows = t.m, per_processor = 0 },
    },
  }
end

return M
