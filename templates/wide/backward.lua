-- The tiling space, defaults and layout of Hopper's backward kernels for head dims above 256.

local block = require("sm90/block")
local maps = require("sm90/maps")
local roles = require("wide/roles")
local row_kernels = require("aux/backward_rows")
local space = require("space")
local tiled = require("schedule/tiled")

local M = {}

local PRODUCER_REGISTERS = 40

M.knobs = {
  space.choice("m", { 32 }), -- rows of a streamed tile
  space.choice("n", { 64, 128 }), -- resident rows; 128 take a cluster of two blocks
  space.range("stages", 2, 3, 1), -- dK and dQ: buffers for the streamed Q or K
  space.range("dp_stages", 1, 3, 1), -- and for the streamed dO or V
  space.range("held", 1, 6, 1), -- so many times 64 resident columns stay in registers
  space.switch("lag"), -- dK and dQ: their product waits for the next tile's S and dP
  space.choice("fused", { false }), -- as in the other families: dQ has a loop of its own
  space.switch("share"), -- where key tiles are few, a group's query heads are split among blocks
}

--- Tilings in order of preference. The first that fits, with the caller's choices laid over it,
--- is taken.
---@param spec Spec
---@param shape Shape
---@return table[]
function M.preferences(spec, shape)
  local busy = spec.variant.scored or spec.variant.masked or spec.features.dropout
  return space.over({ m = 32, n = math.min(shape.len_q, shape.len_k) > 64 and 128 or 64,
    held = busy and 2 or 5, lag = false, fused = false,
    share = shape.group > 1 and not spec.invariant }, {
    { stages = 3, dp_stages = 2 }, { stages = 2, dp_stages = 2 }, { stages = 2, dp_stages = 1 },
  })
end

--- The values of a knob that the tuner tries, given the knobs before it; nil keeps the default.
---@param name string
---@param t table
---@return (integer|boolean)[]?
function M.worth_trying(name, t)
  return ({ n = { 64, 128 }, stages = { 2, 3 }, dp_stages = { 1, 2 },
    lag = t.stages == 3 and { false, true } or { false } })[name]
end

--- One gradient's loop, or nil and why it cannot fit.
---@param spec Spec
---@param t table
---@param name "dv"|"dk"|"dq"
---@return {struct: string, kernel: string, constants: string, shared_bytes: integer}?
---@return string?
local function loop_of(spec, t, name)
  local for_values = name == "dv"
  local boxes = block.boxes(spec.d_qk) + (for_values and 0 or block.boxes(spec.d_v))
  local held = math.min(t.held, boxes)
  local first, second = t.stages, t.dp_stages
  if for_values then -- which has no second resident tensor, and so room for more
    first, second = 2, 3
  end
  local offsets, shared_bytes = roles.place(spec, {
    { "RESIDENT_TILES", (boxes - held) * block.tile(64, 64) },
    { "FIRST_TILES", first * block.tile(t.m, block.round_up(spec.d_qk, 128)) },
    { "SECOND_TILES", second * block.tile(t.m, block.round_up(spec.d_v, 128)) },
    { "WEIGHT_BOX", block.tile(64, 64) },
    { "STEP_NOTES", 16 },
    { "FIRST_BARRIERS", block.pipeline(first) },
    { "SECOND_BARRIERS", block.pipeline(second) },
    { "WEIGHT_BARRIERS", block.pipeline(2) },
  })
  if not offsets then
    return nil, shared_bytes
  end
  return { struct = name:upper() .. "Layout", kernel = "fg_backward_" .. name,
    shared_bytes = shared_bytes, constants = table.concat({
      ("static constexpr bool OVER_KEYS = %s, FOR_VALUES = %s, LAG = %s;"):format(name ~= "dq",
        for_values, for_values or t.lag),
      ("static constexpr int HELD = %d, FIRST_STAGES = %d, SECOND_STAGES = %d;"):format(held, first,
        second),
      table.unpack(offsets) }, "\n    ") }
end

--- The template's names and the launches for one tiling, or nil and why it is impossible.
---@param spec Spec
---@param t table
---@return Layout?
---@return string?
function M.layout(spec, t)
  if t.share and spec.invariant then
    return nil, "share=1 depends on the batch"
  end
  local products = {}
  for _, form in ipairs({ "registers", "accumulate", "shared", "accumulate_shared" }) do
    products[#products + 1] = { form = form, n = t.m, k = 64 }
  end
  for _, width in ipairs({ spec.d_qk, spec.d_v }) do
    products[#products + 1] = roles.half_product(block.round_up(width, 128) // 2, t.m)
  end
  local wide = roles.names(block.round_up(math.max(spec.d_qk, spec.d_v), 128) // 2,
    PRODUCER_REGISTERS)
  local launches = {}
  wide.loops = {}
  for i, name in ipairs({ "dv", "dk", "dq" }) do
    local loop, why = loop_of(spec, t, name)
    if not loop then
      return nil, why
    end
    local set = name == "dq" and maps.keys(spec, t.m)
      or { map_q = maps.of(spec, "q", t.m), map_d_o = maps.of(spec, "d_o", t.m) }
    local tiles = name == "dq" and ("tiles(len_q, %d) * heads"):format(t.n)
      or "key_tiles * gqa_splits"
    wide.loops[i] = loop
    launches[i] = roles.launch(tiles, t.n // 64,
      tiled({ tiles = tiles }, { name = loop.kernel, shared_bytes = loop.shared_bytes, set = set }))
  end
  return row_kernels.around({ templates = { "wide/backward.cu" }, launches = launches, names = {
    wide = wide, products = products, slots = row_kernels.slots(spec, t),
    row_threads = row_kernels.THREADS } }, t)
end

return M
