-- The tiling space, defaults and layout of Hopper's wide forward kernel.

local block = require("sm90/block")
local roles = require("wide/roles")
local sources = require("wide/sources")
local space = require("space")

local M = {}

local BOX_BYTES, NOTE_BYTES, TAIL_STAGES = block.tile(64, 64), 512, 2

M.knobs = {
  space.choice("m", { 64, 128 }), -- rows of a work tile; 128 take a cluster of two blocks
  space.choice("n", { 64 }),
  space.range("stages", 2, 4, 1), -- buffers for each half of the rows of K and V
  space.switch("spare"), -- and one more for the left half
  space.range("p_stages", 1, 2, 1),
  space.range("held", 1, 9, 1), -- so many times 64 columns of Q stay in registers
  space.range("lag", 0, 2, 1), -- halves of PV that wait for the next QK
  space.switch("hope"), -- speculative softmax: look for no maximum, and check the sums afterwards
  space.switch("once"), -- tell L2 that a cache is read only once
  space.switch("prefetch"), -- bring the right half of a cache's pages into L2 a tile ahead
  space.switch("early"), -- programmatic dependent launch
}

--- The boxes of 64 columns in an accumulator's half of O. Q and K may have one more than both.
---@param spec Spec
---@return integer
local function half_boxes_of(spec)
  return math.max((block.boxes(spec.d_v) + 1) // 2, block.boxes(spec.d_qk) // 2)
end

---@param spec Spec
---@return table
local function role_names(spec)
  local busy = spec.sparse and (spec.packed or not spec.v_in_k)
    or spec.cached and spec.variant.masked
  return roles.names(64 * half_boxes_of(spec), spec.kv_block > 0 and 64 or busy and 40 or 32)
end

--- How many boxes of Q the scorer can hold beside its scores, in 16 registers each.
---@param spec Spec
---@return integer
local function most_held(spec)
  local busy = spec.variant.scored or spec.variant.masked or spec.features.dropout
    or spec.q_dtype == "f32" or spec.sparse and not spec.cached -- which has max_logits
  local reads = spec.variant.scored and spec.variant.mapped -- as an additive mask does
  local spare = role_names(spec).registers.scorer - (reads and 88 or busy and 72 or 64)
  return math.min(spare // 16, block.boxes(spec.d_qk))
end

--- Tilings in order of preference. The first that fits, with the caller's choices laid over it,
--- is taken.
---@param spec Spec
---@param shape Shape
---@return table[]
function M.preferences(spec, shape)
  local gathers, few = sources.gathers(spec), shape.len_q <= 64
  local base = { m = (few or gathers) and 64 or 128, n = 64, held = most_held(spec),
    once = spec.cached and few and not gathers, early = true }
  -- With two buffers, the right half can lag only if its next tile comes from L2.
  local from_l2 = spec.v_in_k and (not spec.cached or base.m == 128)
  local wanted = {}
  for buffers = 8, 4, -1 do
    local lag = (buffers >= 6 or buffers == 5 and from_l2) and 2
      or buffers == 4 and spec.kv_block > 0 and 0 or 1
    for p_stages = 2, 1, -1 do
      wanted[#wanted + 1] = { stages = buffers // 2, spare = buffers % 2 == 1, p_stages = p_stages,
        lag = lag,
        hope = p_stages == 2 and not spec.features.dropout and (gathers or not spec.cached),
        prefetch = buffers == 5 and from_l2 and spec.cached }
    end
  end
  return space.over(base, wanted)
end

--- The values of a knob that the tuner tries, given the knobs before it; nil keeps the default.
---@param name string
---@param t table
---@param spec Spec
---@return (integer|boolean)[]?
function M.worth_trying(name, t, spec)
  local pages = spec.cached and not sources.gathers(spec)
  return ({
    m = { 64, 128 },
    stages = { 2, 3 },
    spare = { false, true },
    p_stages = { 1, 2 },
    lag = { 1, 2 },
    hope = t.p_stages == 2 and { false, true } or { false },
    prefetch = { pages and t.lag == 2 and t.stages == 2 },
  })[name]
end

--- What is wrong with this combination of knobs, if anything is.
---@param spec Spec
---@param t table
---@return string?
local function conflict(spec, t)
  if t.m > 64 and sources.gathers(spec) then
    return "m=128 shares keys by TMA, which loads neither lists nor block scales"
  elseif t.hope and t.p_stages == 1 then
    return "hope=1 needs p_stages=2"
  elseif spec.kv_block > 0 and t.lag > 0 and t.stages == 2 and not t.spare then
    return "with block scales, lag needs a third buffer for the left half"
  elseif t.held > most_held(spec) then
    return ("held can be %d at most"):format(most_held(spec))
  end
end

--- The template's names and the launches for one tiling, or nil and why it is impossible.
---@param spec Spec
---@param t table
---@return Layout?
---@return string?
function M.layout(spec, t)
  local why = conflict(spec, t)
  if why then
    return nil, why
  end
  local qk_boxes, half_boxes = block.boxes(spec.d_qk), half_boxes_of(spec)
  local halves = 2 * t.stages + (t.spare and 1 or 0)
  local tail_boxes = qk_boxes > 2 * half_boxes and TAIL_STAGES or 0
  local offsets, shared_bytes = roles.place(spec, {
    { "PART_TILES", (halves * half_boxes + tail_boxes) * BOX_BYTES },
    { "Q_TILES", (qk_boxes - t.held) * BOX_BYTES },
    { "P_TILES", t.p_stages * BOX_BYTES },
    { "P_NOTES", t.p_stages * NOTE_BYTES },
    { "CLOSING_NOTES", 2 * NOTE_BYTES },
    { "STEP_NOTES", 16 * (t.stages + 1) },
    { "PART_BARRIERS", block.pipeline(halves + TAIL_STAGES) },
    { "P_BARRIERS", block.pipeline(2 * t.p_stages) },
    { "CLOSING_BARRIERS", block.pipeline(1) },
  })
  if not offsets then
    return nil, shared_bytes
  end

  local wide = role_names(spec)
  wide.offsets, wide.gathers = table.concat(offsets, "\n"), sources.gathers(spec)
  wide.half_boxes, wide.tail_stages = half_boxes, TAIL_STAGES
  return sources.complete(spec, t, {
    templates = { "wide/forward.cu" },
    names = { wide = wide, short_queries = 0, products = {
      { form = "registers", n = t.n, k = 64 },
      { form = "accumulate", n = t.n, k = 64 },
      { form = "accumulate_shared", n = t.n, k = 64 },
      roles.half_product(64 * half_boxes, t.n),
    } },
    launches = { { name = "fg_forward", shared_bytes = shared_bytes, programmatic = t.early } },
  })
end

return M
