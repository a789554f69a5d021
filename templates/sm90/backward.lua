-- The Hopper backward kernels' tiling space, defaults and layouts.

local block = require("sm90/block")
local input_tiles = require("sm90/input_tiles")
local maps = require("sm90/maps")
local rounds = require("sm90/rounds")
local row_kernels = require("aux/backward_rows")
local space = require("space")
local tiled = require("schedule/tiled")

local M = {}

local SAVED_ROWS = 128

M.knobs = {
  space.range("m", 16, 128, 16), -- queries per streamed tile of the key loop
  space.choice("n", { 64, 128, 192 }), -- its resident keys
  space.range("stages", 2, 4, 1), -- buffers for Q and dO
  space.range("kv_stages", 1, 2, 1),
  space.switch("fused"), -- the key loop adds up dQ too
  space.switch("paired"), -- two warpgroups share 64 keys
  space.switch("saved"), -- the key loop saves dS for dQ, where the workspace has room
  space.switch("late_fence"), -- fused: hand dS and dQ on while the next S runs
  space.switch("staged"), -- results leave through shared memory, if there is room
  space.switch("pingpong"),
  space.switch("dynamic"), -- deal tiles from a counter
  space.choice("dq_m", { 64, 128, 192 }), -- the query loop, which runs unless fused
  space.range("dq_n", 16, 128, 16),
  space.range("dq_q_stages", 1, 2, 1),
  space.range("dq_v_stages", 1, 2, 1),
  space.switch("share"), -- where key tiles are few, a group's query heads are split among blocks
  space.range("stream", 0, 2, 1), -- dense inputs, such as a bias, come as tiles
  space.range("input_stages", 1, 2, 1), -- the key loop's buffers for those
}

--- The host divides the work into rounds, so it must know which scores there are.
---@param spec Spec
---@return boolean
local function can_save(spec)
  return not (spec.packed or spec.variant.masked or spec.invariant)
end

--- Tilings in order of preference. The first that fits, with the caller's choices laid over it,
--- is taken.
---@param spec Spec
---@param shape Shape
---@return table[]
function M.preferences(spec, shape)
  local base = { m = 64, n = 128, stages = 2, kv_stages = 1, fused = false, paired = false,
    saved = false, late_fence = false, staged = true, pingpong = false, dynamic = true,
    dq_m = 128, dq_n = 64, dq_q_stages = 1, dq_v_stages = 2, stream = 0, input_stages = 1,
    share = shape.group > 1 and not spec.invariant }
  local width = math.max(spec.d_qk, spec.d_v)
  local wanted = {}
  if width <= 64 then
    local plain = not (spec.variant.scored or spec.variant.masked or spec.features.dropout)
    base.m, base.dq_n, base.dq_q_stages = plain and 128 or 64, 128, 2
  elseif width <= 128 then
    base.dq_n = 128
  else
    base.n, base.paired = 64, true
    base.dq_v_stages = spec.d_qk + spec.d_v > 384 and 1 or 2
  end
  -- Saving dS beats computing it again, unless the products are narrow. It beats adding up dQ in
  -- fp32 only where the keys are few.
  local saved = can_save(spec) and width > 64
  if saved and shape.len_k <= 512 and not spec.variant.scored then
    wanted[1] = { saved = true, stages = 3, kv_stages = 2 }
  end
  -- Short sequences would mostly add up padding, and need much workspace for it. Over many keys, a
  -- query loop would have too few tiles.
  local crowded = width <= 64 and spec.variant.sloped and spec.features.dropout -- m=128 would spill
  -- Key tiles that add in order wait for each other, which only much work makes up for.
  local waits = spec.deterministic and (spec.invariant or shape.rows <= 32768
    or saved and shape.len_k <= 2048 and shape.group == 1)
  if (shape.len_q > 128 or shape.len_k > 2048) and not crowded and not waits then
    local m = width <= 64 and 128 or 64
    local late = width <= 64 and (spec.variant.scored or not spec.features.dropout) -- or it spills
    wanted[#wanted + 1] = { m = m, fused = true, late_fence = late, stages = 3 }
    wanted[#wanted + 1] = { m = m, fused = true, late_fence = late }
  end
  if saved then
    wanted[#wanted + 1] = { saved = true, stages = 3, kv_stages = 2, pingpong = not base.paired }
    wanted[#wanted + 1] = { saved = true }
  end
  wanted[#wanted + 1] = {}
  wanted[#wanted + 1] = { dq_v_stages = 1 }
  local plain, all = space.over(base, wanted), {}
  -- Dense inputs come as tiles, if need be at the cost of a narrower query loop.
  for _, t in ipairs(spec.variant.streams and plain or {}) do
    local streaming = space.over(t, { { stream = 1, input_stages = 2 }, { stream = 1 },
      { stream = 1, dq_n = 64, input_stages = 2 }, { stream = 1, dq_n = 64 } })
    table.move(streaming, 1, #streaming, #all + 1, all)
  end
  return table.move(plain, 1, #plain, #all + 1, all)
end

--- The values of a knob that the tuner tries, given the knobs before it; nil keeps the default.
---@param name string
---@param t table
---@param spec Spec
---@return (integer|boolean)[]?
function M.worth_trying(name, t, spec)
  local both, width = { false, true }, math.max(spec.d_qk, spec.d_v)
  local again = not (t.fused or t.saved) -- the query loop computes dS again
  return ({
    m = width <= 64 and { 64, 128 } or { 48, 64 },
    n = width <= 64 and { 128, 192 } or width <= 128 and { 128 } or { 64, 128 },
    stages = { 2, 3 },
    kv_stages = { 1, 2 },
    fused = both,
    paired = { t.n == 64 },
    saved = { not t.fused and t.m == 64 and width > 64 and can_save(spec) },
    late_fence = t.fused and both or nil,
    pingpong = both,
    dq_n = again and (width <= 128 and { 64, 128 } or { 48, 64 }) or nil,
    dq_v_stages = again and width > 128 and { 1, 2 } or nil,
  })[name]
end

--- What is wrong with this combination of switches, if anything is.
---@param spec Spec
---@param t table
---@return string?
local function conflict(spec, t)
  local halves = t.m == 128 or t.m == 64 and block.boxes(spec.d_qk) == 2
  if t.paired and (t.n ~= 64 or t.fused) then
    return "paired=1 needs n=64 and fused=0"
  elseif t.stream > 0 and not spec.variant.streams then
    return "stream=1 needs a bias, a mask or another tensor that is indexed by query and key"
  elseif t.share and spec.invariant then
    return "share=1 depends on the batch"
  elseif t.fused and spec.deterministic and (spec.variant.masked or not t.dynamic) then
    return "fused=1 adds up dQ in no fixed order with dynamic=0, or any mask but the causal one"
  elseif t.saved and (t.fused or t.m ~= 64) then
    return "saved=1 needs m=64 and fused=0"
  elseif t.saved and not can_save(spec) then
    return "saved=1 needs a dense batch, no mask but the causal one, and no batch invariance"
  elseif t.fused and not (t.n == 128 and halves) then
    return "fused=1 needs the tile 128x128, or 64x128 with a head dim from 72 to 128"
  end
end

---@param spec Spec
---@param t table
---@param stats_bytes integer
---@param products table[] gains the products that this loop uses
---@return table?
---@return string?
local function key_loop(spec, t, stats_bytes, products)
  local regions = {
    { "K_TILES", t.kv_stages * block.tile(t.n, spec.d_qk) },
    { "V_TILES", t.kv_stages * block.tile(t.n, spec.d_v) },
    { "Q_TILES", t.stages * block.tile(t.m, spec.d_qk) },
    { "DO_TILES", t.stages * block.tile(t.m, spec.d_v) },
  }
  local function add(name, bytes)
    regions[#regions + 1] = { name, bytes }
  end
  for _, width in ipairs({ spec.d_qk, spec.d_v }) do
    products[#products + 1] = { form = "shared", n = t.m, k = block.round_up(width, 16) }
    products[#products + 1] = { form = "accumulate", n = width, k = t.m }
  end

  local groups, live = t.n // 64, (spec.d_qk + spec.d_v) // 2 + t.m
  local output = { 0, t.staged and block.boxes(spec.d_qk) + block.boxes(spec.d_v) or 0 }
  if t.stream > 0 then
    add("INPUT_TILES", t.input_stages * input_tiles.bytes(spec.variant.streams, t.m, t.n))
  end
  if t.fused then
    local dq_width = t.m == 128 and spec.d_qk or 64
    products[#products + 1] = { form = "shared", n = dq_width, k = t.n }
    add("DS_TILES", 2 * block.tile(t.n, t.m))
    output[1] = block.boxes(2 * dq_width) -- dQ goes out the same way, in fp32
    add("DS_BARRIERS", block.pipeline(2))
    if spec.deterministic then
      add("DQ_BARRIERS", 2 * groups * 16) -- without the notes of a mask
    end
  elseif t.paired then
    groups, live = 2, math.max(spec.d_qk, spec.d_v) // 2 + t.m * 3 // 4
    add("P_TILE", 64 * t.m * 4)
    add("P_BARRIERS", block.pipeline(1))
  end
  add("STATS", t.stages * (stats_bytes - (t.stream > 0 and spec.variant.scored and 4 * t.m or 0)))
  add("INPUT_BARRIERS", t.stream > 0 and block.pipeline(t.input_stages) or 0)
  add("KEY_BARRIERS", block.pipeline(t.kv_stages))
  add("QUERY_BARRIERS", block.pipeline(t.stages))
  return block.new(spec, { groups = groups, live = live, regions = regions, output = output,
    widest = math.max(spec.d_qk, spec.d_v, t.m) })
end

---@param spec Spec
---@param t table
---@param products table[] gains the products that this loop uses
---@return table?
---@return string?
local function query_loop(spec, t, products)
  for _, width in ipairs({ spec.d_qk, spec.d_v }) do
    products[#products + 1] = { form = "shared", n = t.dq_n, k = block.round_up(width, 16) }
  end
  products[#products + 1] = { form = "accumulate", n = spec.d_qk, k = t.dq_n }
  local inputs = t.stream > 0 and input_tiles.bytes(spec.variant.streams, t.dq_m, t.dq_n) or 0
  return block.new(spec, { groups = t.dq_m // 64, live = spec.d_qk // 2 + t.dq_n,
    widest = math.max(spec.d_qk, t.dq_n),
    output = { 0, t.staged and block.boxes(spec.d_qk) or 0 }, regions = {
    { "Q_TILES", t.dq_q_stages * block.tile(t.dq_m, spec.d_qk) },
    { "DO_TILES", t.dq_q_stages * block.tile(t.dq_m, spec.d_v) },
    { "K_TILES", 2 * block.tile(t.dq_n, spec.d_qk) },
    { "V_TILES", t.dq_v_stages * block.tile(t.dq_n, spec.d_v) },
    { "INPUT_TILES", 2 * inputs },
    { "INPUT_BARRIERS", t.stream > 0 and block.pipeline(2) or 0 },
    { "Q_BARRIERS", block.pipeline(t.dq_q_stages) },
    { "K_BARRIERS", block.pipeline(2) },
    { "V_BARRIERS", block.pipeline(t.dq_v_stages) },
  } })
end

---@param spec Spec
---@param t table
---@param products table[] gains the product that this loop uses
---@return table?
---@return string?
local function saved_loop(spec, t, products)
  products[#products + 1] = { form = "accumulate", n = spec.d_qk, k = 64 }
  local k_bytes, ds_bytes = block.tile(64, spec.d_qk), block.tile(SAVED_ROWS, 64)
  local stages = math.max(math.min((spec.shared_limit - 1024) // (k_bytes + ds_bytes), 4), 2)
  local loop, why = block.new(spec, { groups = SAVED_ROWS // 64, live = spec.d_qk // 2 + 16,
    widest = spec.d_qk,
    output = { 0, t.staged and block.boxes(spec.d_qk) or 0 }, regions = {
    { "K_TILES", stages * k_bytes },
    { "DS_BLOCKS", stages * ds_bytes },
    { "BARRIERS", block.pipeline(stages) },
  } })
  return loop and space.over(loop, { { stages = stages } })[1], why
end

--- The launches of the main loops. With saved=1 they repeat for each round.
---@param spec Spec
---@param t table
---@param names table
---@return Launch[]
local function launch_loops(spec, t, names)
  local function launch(name, work, q_box, k_box, outputs, when)
    local fields = space.over(t.saved and rounds.FIELDS or {}, { maps.keys(spec, k_box) })[1]
    fields.map_q, fields.map_d_o = maps.of(spec, "q", q_box), maps.of(spec, "d_o", q_box)
    fields["map_out[0]"], fields["map_out[1]"] = table.unpack(outputs)
    if t.stream > 0 and name ~= "saved" then
      input_tiles.set(fields, spec.variant.streams, name == "keys" and t.m or t.dq_m)
    end
    work.persistent = true
    return tiled(work, { name = "fg_backward_" .. name, threads = names[name].threads,
      shared_bytes = names[name].shared_bytes, dynamic = t.dynamic, set = fields, when = when,
      times = t.saved and "rounds" or nil })
  end
  local function output(tensor, present)
    return maps.of(spec, tensor, maps.OUTPUT_ROWS, present)
  end

  local key_tiles = t.saved and "(round_heads ? cdiv(len_k, key_rows) * heads_now : key_tiles)"
    or "key_tiles"
  local whole = "gqa_splits == 1" -- else dK and dV go to the workspace
  local launches = { launch("keys", { tiles = key_tiles .. " * gqa_splits",
    sum_bytes = names.slots.sum_bytes // t.m }, t.m, t.n,
    { output("dk", whole), output("dv", whole) }) }
  if not t.fused then
    launches[2] = launch("queries", { tiles = ("tiles(len_q, %d) * heads"):format(t.dq_m) }, 64,
      t.dq_n, { output("dq") }, t.saved and "!round_heads" or nil)
  end
  if t.saved then
    launches[3] = launch("saved", { tiles = "cdiv(len_q, saved_rows) * heads_now * group" }, 64, 64,
      { output("dq") }, "round_heads")
  end
  return launches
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
  local slots = row_kernels.slots(spec, t)
  local names = { slots = slots, products = {}, row_threads = row_kernels.THREADS,
    finish_bounds = row_kernels.finish_bounds(spec) }
  names.keys, why = key_loop(spec, t, slots.stats_bytes, names.products)
  if not why and not t.fused then
    names.queries, why = query_loop(spec, t, names.products)
  end
  if not why and t.saved then
    names.saved, why = saved_loop(spec, t, names.products)
  end
  if why then
    return nil, why
  end

  names.ordered = t.fused and spec.deterministic
  local adds = t.fused and t.share and not names.ordered
  local layout = row_kernels.around({ templates = { "sm90/backward.cu" }, names = names,
    in_rounds = t.saved, launches = launch_loops(spec, t, names) }, t, adds,
    adds and spec.causal and not spec.variant.masked)
  layout.fields = t.stream > 0 and input_tiles.FIELDS or nil
  if names.ordered then
    layout.fields = (layout.fields or "") .. " u64 dq_semaphores;"
    table.insert(layout.buffers, { name = "dq_semaphores", bytes = "slots * heads * 4" })
  elseif t.saved then
    layout.values = space.over(layout.values, { rounds.VALUES })[1]
    layout.values.saved_rows, layout.values.unsaved_rows = SAVED_ROWS, t.dq_m
    table.insert(layout.buffers, rounds.BUFFER)
  end
  return layout
end

return M
