-- The decode kernel's tiling space, defaults and layout. It is the same on every GPU.

local boxes = require("decode/boxes")
local elements = require("tile/elements")
local round_up = require("tile/round_up")
local space = require("space")

local M = {}

local COMBINE_THREADS = 128
local PARTIAL_HEADER_BYTES, PARTIAL_ROW_EXTRA = 32, 16 -- as in combine.cuh

M.knobs = {
  space.choice("m", { 16, 32, 64 }), -- rows: queries times the heads of a group
  space.choice("n", { 16, 32, 64, 128 }), -- keys that a warp takes in one iteration
  space.choice("warps", { 1, 2, 4, 8 }),
  space.range("stages", 2, 6, 1),
  space.choice("blocks", { 1, 2, 3, 4 }), -- for each processor
  space.switch("once"), -- tell L2 that the cache is read only once
  space.switch("ahead"), -- plan before the kernel ahead has ended
}

--- Bytes of a row in shared memory; see stage.cuh and blocks.cuh.
---@param type ElementType
---@param width integer
---@return integer
local function staged_bytes(type, width)
  local bytes = elements.row_bytes(type, width)
  return type.block and 16 * ((30 + bytes + 15) // 16 | 1) + 16 or round_up(bytes, 128)
end

--- Bytes of a key and its value in shared memory.
---@param spec Spec
---@return integer
local function row_bytes(spec)
  local k, v = elements.stored(spec)
  return staged_bytes(k, spec.d_qk) + staged_bytes(v, spec.d_v)
end

--- Where a cache of blocks ends, if a row's copy could pass either of its ends.
---@param spec Spec
---@param layout Layout
local function add_cache_ends(spec, layout)
  local types = { elements.stored(spec) }
  for i, cache in ipairs({ "k_cache", "v_cache" }) do
    if types[i].block then
      layout.fields = "u64 cache_ends[2]; "
      layout.values[cache .. "_end"] = ([[C.address + (heads_kv - 1) * C.head
        + (block_table ? (pages - 1) * C.batch + (page_size - 1) * C.row
          : (batch - 1) * C.batch + (len_k - 1) * C.row) + ]]):gsub("C", cache)
        .. elements.row_bytes(types[i], i == 1 and spec.d_qk or spec.d_v)
      layout.set[("cache_ends[%d]"):format(i - 1)] =
        ("C.address && (C.address % 16 || C_end % 16) && C_end"):gsub("C", cache)
    end
  end
end

--- Tilings in order of preference. The first that fits, with the caller's choices laid over it,
--- is taken.
---@param spec Spec
---@param shape Shape
---@return table[]
function M.preferences(spec, shape)
  local wanted = {}
  local k, v = elements.stored(spec)
  local narrow = row_bytes(spec) <= ((k.block or v.block) and 384 or 256)
  -- A batch-invariant kernel cannot follow the shape, and most requests have few rows.
  local m = spec.invariant and 16 or math.min(shape.len_q, 64)
  if m == 16 and shape.len_k <= 2048 and spec.capability == 90 and row_bytes(spec) <= 512 then
    -- Short requests end often. Smaller blocks reduce less, and each works while another reduces.
    local widened = k.widened or v.widened
    wanted[1] = { m = m, n = narrow and 32 or 16, warps = widened and 2 or 4,
      blocks = widened and 4 or 2 }
  end
  while m >= 16 do
    -- About 8 KiB for each warp's step. More than 128 KiB under way only slows memory down.
    local n = math.min(narrow and 2 * m or m, spec.variant.mapped and 32 or 128) -- else it spills
    for _, keys in ipairs(n > m and { n, m } or { n }) do
      for _, warps in ipairs({ 8, 4, 2, 1 }) do
        wanted[#wanted + 1] = { m = m, n = keys, warps = warps }
      end
    end
    m = m // 2
  end
  wanted[#wanted + 1] = { m = 64, n = 32, warps = 4 } -- for a caller who asks for more rows
  local recent = spec.capability >= 90 -- before, the hint to L2 costs too many registers
  return space.over({ stages = 2, blocks = 1, once = recent, ahead = recent }, wanted)
end

--- The values of a knob that the tuner tries, given the knobs before it; nil keeps the default.
---@param name string
---@param t table
---@return (integer|boolean)[]?
function M.worth_trying(name, t)
  return ({
    n = t.m and { t.m, 2 * t.m },
    warps = { 2, 4, 8 },
    stages = { 2, 3 },
    blocks = t.warps and (t.warps < 8 and { 1, 8 // t.warps } or { 1 }),
    once = { false, true },
  })[name]
end

--- The template's names and the launches for one tiling, or nil and why it is impossible.
---@param spec Spec
---@param t table
---@return Layout?
---@return string?
function M.layout(spec, t)
  local warps_q, d_v = t.m // 16, (spec.d_v + 15) // 16 * 16
  local registers = math.min(255, 2048 // (t.warps * t.blocks) // 8 * 8)
  local k, v = elements.stored(spec)
  local steps = (spec.d_qk + 15) // 16
  local held = spec.d_qk + spec.d_v <= ((k.block or v.block) and registers < 255 and 128 or 256)
  local live = d_v // 2 + (held and 4 * steps or 0) + t.n // 2
  -- A stage also holds its warps' sums of values where a split ends.
  local tma = boxes.pay(spec, t.n // warps_q)
  local alignment = tma and not (k.block and v.block) and 1024 or 128 -- of a swizzled box
  local values_at = round_up(t.n * staged_bytes(k, spec.d_qk), alignment)
  local stage_bytes = round_up(math.max(values_at + t.n * staged_bytes(v, spec.d_v),
    t.m * d_v * 4), alignment)
  local sums_at = t.warps // warps_q * t.stages * stage_bytes
  local stash_at = sums_at + t.warps * 256
  local notes_at = stash_at + (held and 0 or warps_q * steps * 512)
  local barriers_at = round_up(notes_at + (spec.variant.mapped and 4 * t.warps * t.stages or 0), 8)
  local shared_bytes = barriers_at + (tma and 8 * t.warps * t.stages or 0)
  if t.warps < warps_q or t.n < 8 * warps_q or t.n > 32 * warps_q then
    return nil, "it needs a warp for every 16 rows, and 8 to 32 keys for each of those"
  elseif live + (t.m > 16 and 72 or 40) > registers then
    return nil, ("its fragments need %d of a thread's %d registers"):format(live, registers)
  elseif t.blocks * (shared_bytes + 1024) > spec.shared_limit + 1024 then
    return nil, ("it needs %d bytes of shared memory, and a processor has %d"):format(
      t.blocks * shared_bytes, spec.shared_limit)
  end
  local streams = spec.variant.streams
  local programmatic = spec.capability >= 90
  local layout = {
    templates = { "decode/decode.cu" },
    names = {
      decode = { m = t.m, n = t.n, warps = t.warps, stages = t.stages, blocks = t.blocks,
        once = t.once, ahead = t.ahead, mixed = false, stage_bytes = stage_bytes,
        sums_at = sums_at, held = held, stash_at = stash_at, notes_at = notes_at,
        skips_bias = spec.features.bias_mask and streams ~= nil and #streams == 1,
        values_at = values_at, tma = tma, barriers_at = barriers_at,
        k_pitch = boxes.pitch(k, spec.d_qk), v_pitch = boxes.pitch(v, spec.d_v),
        combine_threads = COMBINE_THREADS },
    },
    values = {
      resident = t.blocks .. " * processors",
      -- The most key heads that can go side by side while leaving hardly a processor idle.
      heads_per_range = [[argmin(n, 1, 8, 1,
        heads_kv % n || resident % n > resident / 24 ? 0 : -n)]],
      decode_blocks = "resident - resident % heads_per_range",
      partial_rows = ("min(%d, len_q * group)"):format(t.m),
    },
    buffers = { { name = "partials", bytes = ("2 * resident * (%d + partial_rows * %d)"):format(
      PARTIAL_HEADER_BYTES, 4 * spec.d_v + PARTIAL_ROW_EXTRA) } },
    set = { partial_rows = "partial_rows", decode_blocks = "decode_blocks",
      heads_per_range = "heads_per_range", head_runs = "heads_kv / heads_per_range" },
    without_tile_map = true,
    launches = {
      { name = "fg_decode", blocks = "decode_blocks", threads = 32 * t.warps,
        shared_bytes = shared_bytes, programmatic = programmatic },
      -- A warp for every row of each work tile that may have been split.
      { name = "fg_decode_combine", threads = COMBINE_THREADS, programmatic = programmatic,
        blocks = ("at_most(8 * processors, cdiv(resident * partial_rows, %d))"):format(
          COMBINE_THREADS // 32) },
    },
  }
  add_cache_ends(spec, layout)
  if tma then
    boxes.add(spec, layout)
  end
  return layout
end

return M
