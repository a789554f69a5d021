-- The Hopper forward kernel's tiling space, defaults and layout.

local block = require("sm90/block")
local elements = require("tile/elements")
local input_tiles = require("sm90/input_tiles")
local maps = require("sm90/maps")
local packing = require("schedule/packing")
local planned = require("schedule/planned")
local space = require("space")
local tiled = require("schedule/tiled")

local M = { widens = true }

M.knobs = {
  space.choice("m", { 64, 128, 192, 256 }), -- queries per tile
  space.range("n", 16, 256, 16), -- keys per tile
  space.range("stages", 2, 4, 1), -- buffers each for K and V
  space.switch("spare_k"), -- and one more for K
  space.range("q_stages", 1, 2, 1),
  space.switch("q_regs"),
  space.switch("pingpong"),
  space.switch("chain"),
  space.range("split", 1, 4, 1), -- quarters of a tile that are exponentiated while PV runs
  space.switch("staged"), -- results leave through shared memory, if there is room
  space.switch("hope"), -- speculative softmax: look for no maximum, and check the sums afterwards
  space.switch("relent"), -- and stop where that keeps failing
  space.switch("imax"), -- without speculation, bound it by integer comparisons
  space.switch("dynamic"), -- deal tiles from a counter, if the caller gives a workspace
  space.switch("early"), -- programmatic dependent launch
  space.switch("pack"), -- the query heads of a group share a tile's rows
  space.range("stream", 0, 2, 1), -- dense inputs, such as a bias, come as tiles
}

--- Whether a score has the same bits in a speculative step as in any other. If not, it must not
--- depend on earlier work tiles which it gets. See FOLDS_KEY_SCALE.
---@param spec Spec
---@return boolean
local function can_relent(spec)
  return not elements.factored(spec) or spec.invariant or spec.variant.mapped
    or spec.variant.scored
end

--- Tilings that stream a variant's dense inputs, which take the room of further stages.
---@param spec Spec
---@param base table
---@param few_rows boolean
---@return table[]
local function streaming(spec, base, few_rows)
  local speculative = (spec.variant.gentle or not spec.variant.scored) and not spec.features.dropout
  base = space.over(base, { { stream = 1, stages = 2, spare_k = false, hope = speculative,
    split = speculative and 3 or 2 } })[1]
  local width, wanted = math.max(spec.d_qk, spec.d_v), {}
  if few_rows then
    wanted = { { m = 64, q_stages = 2 }, { m = 64, n = 64 } }
  elseif width <= 64 and speculative and not spec.cached then
    wanted = { { n = 64, stages = 3, pingpong = false, split = 4 } }
  elseif width <= 128 then
    local spills = spec.cached or spec.packed and spec.variant.scored
    wanted = { { m = 128, q_stages = 1, q_regs = not spills, chain = true } }
  end
  wanted[#wanted + 1] = { m = 128, n = 64, q_stages = 1, chain = false }
  return space.over(base, wanted)
end

--- Tilings in order of preference. The first that fits, with the caller's choices laid over it,
--- is taken. A batch-invariant one has the same `n` with a KV cache as without, for the same bits.
---@param spec Spec
---@param shape Shape
---@return table[]
function M.preferences(spec, shape)
  local plain_scores = not (spec.variant.scored or spec.features.dropout)
  local speculative = plain_scores or not (spec.invariant or spec.variant.streams)
    and (spec.variant.gentle or not spec.variant.scored)
  local base = { m = 128, n = 128, stages = 2, q_stages = 1, q_regs = false, pingpong = true,
    chain = false, split = speculative and 3 or 2, staged = true, hope = speculative,
    relent = spec.dtype == "f16" and can_relent(spec), stream = 0,
    imax = not (speculative or spec.variant.scored),
    dynamic = spec.packed or spec.causal or spec.variant.masked or spec.cached, early = true,
    pack = packing.pays(spec, shape) }
  local width = math.max(spec.d_qk, spec.d_v)
  -- A tile of pages takes longer to arrive. Short work tiles gain more from room to stage O.
  local deeper = spec.cached and width <= 128
  local few_keys = width > 64 and shape.len_k <= (shape.len_q > 2048 and 2048 or 512)
  base.stages, base.spare_k = deeper and not few_keys and 3 or 2, deeper and few_keys
  local wanted
  local few_rows = shape.len_q * (base.pack and shape.group or 1) <= 64
  if few_rows then
    wanted = { { m = 64, q_stages = 2 }, { m = 64, n = 64 } }
  elseif width <= 64 and shape.rows <= 32768 and not spec.cached
    and shape.len_k <= ((spec.causal or shape.len_q <= 512) and 2048 or 512) then
    wanted = { { q_stages = 2 } } -- taller tiles would leave processors idle
  elseif width <= 64 then
    -- Exponentials take as long as the products here, so more warpgroups pay. Their tiles rarely
    -- divide a sequence, so they differ in cost. Narrow ones waste less of a short sequence.
    base.m, base.q_stages, base.dynamic = 192, 2, true
    local plain = speculative and not (spec.variant.masked or spec.cached)
    local spills = spec.packed and spec.causal and spec.d_qk < 64 or not plain_scores -- at m=256
    local m = (shape.len_q <= 512 or spills) and 192 or 256
    wanted = plain and shape.len_k <= 2048
      and { { m = m, n = 64, stages = 4, pingpong = false, split = 4 } }
      or spec.cached and { spec.invariant and { m = 128 } or { n = 96 } } or {}
  elseif spec.d_v <= 96 and spec.d_qk <= 128 then
    wanted = { { m = 192, n = 96, dynamic = true } }
  elseif width <= 128 then
    wanted = { { q_regs = not spec.variant.dense_mask, chain = true } } -- which needs the registers
    -- More rows share the work of filling a tile. That pays where they are so many that their last
    -- tile hardly counts.
    local plain = plain_scores and not (spec.variant.masked or spec.invariant or spec.shared_prefix)
    if spec.cached and plain and shape.len_q > 8192 then
      local widened = elements.streamed(spec).widened
      local staged = spec.packed and not widened -- the others would spill with three stages
      table.insert(wanted, 1, { m = 192, n = widened and 64 or 80, q_stages = widened and 2 or 1,
        stages = staged and 3 or 4, spare_k = staged })
    end
  elseif spec.d_v <= 128 then
    wanted = { { chain = true }, { n = 64, chain = true } }
  else
    base.chain = not (spec.causal or spec.variant.masked) -- which could not skip tiles then
    wanted = { { n = 96 }, { n = 64 } }
  end
  wanted[#wanted + 1] = {}
  wanted[#wanted + 1] = { m = 128, q_stages = 1, stages = 2, spare_k = false }
  local streams = spec.variant.streams
  local all = streams and not spec.invariant and streaming(spec, base, few_rows) or {}
  for _, t in ipairs(space.over(base, wanted)) do
    if streams and spec.invariant then
      all[#all + 1] = space.over(t, { { stream = 1, stages = 2, spare_k = false } })[1]
    end
    all[#all + 1] = t
  end
  return all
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
  local narrow = spec.d_v <= 64
  return ({
    m = small and { 64, 128, 192 } or narrow and { 192, 256 } or { 128, 192 },
    n = narrow and { 64, 96, 128 } or spec.d_v <= 128 and { 64, 80, 96, 128 } or { 64, 80, 96 },
    stages = { 2, narrow and t.n == 64 and 4 or 3 },
    spare_k = spec.cached and both or nil,
    q_stages = { 1, 2 },
    q_regs = t.q_stages == 1 and both or { false }, -- either one frees Q's buffer in time
    pingpong = t.m ~= 64 and both or nil,
    chain = both,
    split = t.hope and { t.n == 64 and narrow and 4 or 3 } or nil,
    dynamic = not spec.packed and not spec.causal and both or nil, -- the others always gain
    pack = not spec.cached and shape.group > 1 and both or nil,
  })[name]
end

--- The template's names and the launches for one tiling, or nil and why it is impossible.
---@param spec Spec
---@param t table
---@return Layout?
---@return string?
function M.layout(spec, t)
  local streams = t.stream > 0 and spec.variant.streams
  if streams == nil then
    return nil, "stream=1 needs a bias, a mask or another tensor that is indexed by query and key"
  end
  if t.hope and t.relent and not can_relent(spec) then
    return nil, "relent=1 would make the bits vary, with an e4m3 cache or fp32 queries"
  end
  if t.split == 4 and not t.hope then
    return nil, "split=4 needs hope=1; hope=0 allows 1 to 3"
  end
  if spec.cached and not t.pack then
    return nil, "a KV cache needs pack=1"
  end
  local depth = block.round_up(spec.d_qk, 16)
  local k_stages = t.stages + (t.spare_k and 1 or 0)
  local live = spec.d_v // 2 + t.n * 3 // 4 + (t.q_regs and depth // 4 or 0)
  local forward, why = block.new(spec, { groups = t.m // 64, live = live, paged = spec.cached,
    widest = math.max(spec.d_v, t.n),
    output = { 0, t.staged and spec.q_dtype ~= "f32" and block.boxes(spec.d_v) or 0 }, regions = {
    { "Q_TILES", t.q_stages * block.tile(t.m, spec.d_qk) },
    { "K_TILES", k_stages * block.tile(t.n, spec.d_qk) },
    { "V_TILES", t.stages * block.tile(t.n, spec.d_v) },
    { "INPUT_TILES", streams and k_stages * input_tiles.bytes(streams, t.m, t.n) or 0 },
    { "KEY_SCALES", elements.factored(spec) and 4 * t.m or 0 },
    { "Q_BARRIERS", block.pipeline(t.q_stages * t.m // 64) },
    { "K_BARRIERS", block.pipeline(k_stages) },
    { "V_BARRIERS", block.pipeline(t.stages) },
    { "INPUT_BARRIERS", streams and block.pipeline(k_stages) or 0 },
  } })
  if not forward then
    return nil, why
  end
  local launch = { name = "fg_forward", threads = forward.threads,
    shared_bytes = forward.shared_bytes, programmatic = t.early,
    set = space.over(maps.keys(spec, t.n), { maps.queries(spec, t.pack) })[1] }
  local layout = {
    templates = { "sm90/forward.cu" },
    names = {
      forward = forward,
      packs_heads = t.pack,
      products = {
        { form = t.q_regs and "registers" or "shared", n = t.n, k = depth },
        { form = "accumulate", n = spec.d_v, k = t.n },
      },
    },
    launches = { launch },
  }
  if streams then
    layout.fields = input_tiles.FIELDS
    input_tiles.set(launch.set, streams, t.m, t.pack)
  end
  if spec.cached then
    launch.blocks = "processors"
    return planned(spec, { m = t.m, n = t.n, workers = "processors" }, layout)
  end
  launch.dynamic = t.dynamic
  tiled({ tiles = packing.tiles(t), persistent = true }, launch)
  return layout
end

return M
