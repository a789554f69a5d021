-- The kernels and buffers that dynamic scheduling, variants and features add to any family's.

local space = require("space")

local MAP_THREADS, MAP_BLOCKS, SINK_THREADS = 128, 4, 1024

---@param layout Layout
---@param template string
---@param position integer
---@param launch Launch
local function add(layout, template, position, launch)
  table.insert(layout.templates, template)
  table.insert(layout.launches, position, launch)
end

--- The tile map is built first, unless the caller has one. fg_tile_map_build launches nothing else.
---@param spec Spec
---@param layout Layout
local function add_tile_map(spec, layout)
  for _, launch in ipairs(layout.launches) do
    launch.when = ("!building && (%s)"):format(launch.when or 1)
  end
  local builder = spec.block_q > 0 and "mask/block_lists.cu" or "mask/tile_map.cu"
  add(layout, builder, 1, { name = "fg_tile_map", threads = MAP_THREADS,
    blocks = MAP_BLOCKS .. " * processors",
    when = ("building || !has_tile_map && (%s)"):format(layout.tile_map_when or "len_q") })
  local by_batch = spec.variant.by_batch or spec.packed or spec.cached
  layout.tile_map_bytes = ("%s(len_q, FG_MAP_CELL) * %s * cdiv(len_k, FG_MAP_CELL)"):format(
    by_batch and "tiles" or "cdiv", spec.variant.by_head and "heads" or 1)
  table.insert(layout.buffers,
    { name = "own_tile_map", bytes = "!has_tile_map && " .. layout.tile_map_bytes })
  layout.set.tile_map = "tile_map || own_tile_map"
  layout.set.map_pitch = "cdiv(len_k, FG_MAP_CELL)"
end

--- fg_schedule_build launches nothing but the planner.
---@param layout Layout
local function guard_scheduling(layout)
  for _, launch in ipairs(layout.launches) do
    local form = launch.schedules and "!has_schedule && (%s) || scheduling" or "!scheduling && (%s)"
    launch.when = form:format(launch.when or 1)
  end
end

--- Every workspace begins with the counters, one for each launch. Forward can do without them, and
--- they deal nothing unless every processor has a block. Backward keeps a flag there too.
---@param spec Spec
---@param layout Layout
local function add_counters(spec, layout)
  local wanted = "0"
  for i, launch in ipairs(layout.launches) do
    if launch.dynamic then
      launch.set.counter_index = ("workspace ? %d : -1"):format(i - 1)
      wanted = ("%s || %s >= processors"):format(wanted, launch.blocks)
    end
  end
  table.insert(layout.buffers, 1, { name = "counters", bytes = "8 * FG_COUNTERS",
    wanted = spec.pass ~= "backward" and wanted or nil })
end

--- Adds them to a layout, and fills in the parts that it has left out.
---@param spec Spec
---@param layout Layout
return function(spec, layout)
  local launches, names = layout.launches, layout.names
  layout.values, layout.buffers = layout.values or {}, layout.buffers or {}
  layout.set = space.over(layout.set or {}, { {} })[1]
  names.map_threads, names.map_blocks, names.sink_threads = MAP_THREADS, MAP_BLOCKS, SINK_THREADS
  names.packs_heads = names.packs_heads or false
  for _, name in ipairs({ "splits_keys", "splits_queries", "skips_short", "ordered" }) do
    names[name] = names[name] or false
  end
  local at = #launches - (names.splits_keys and 1 or 0)
  local main = launches[at]
  if spec.pass ~= "backward" and main.dynamic then -- backward's first kernel does this
    add(layout, "aux/reset.cu", at, { name = "fg_reset", blocks = 1, threads = 32,
      when = ("workspace && (%s)"):format(main.when or 1), programmatic = main.programmatic })
  end
  if spec.pass == "backward" and spec.features.sinks then
    add(layout, "aux/sink_gradient.cu", #launches + 1, { name = "fg_backward_sinks",
      blocks = "processors", threads = SINK_THREADS, shared_bytes = SINK_THREADS // 8 })
  end
  if spec.variant.gradients then
    add(layout, "aux/input_gradients.cu", #launches + 1,
      { name = "fg_backward_inputs", blocks = "strip_blocks", threads = names.row_threads })
  end
  if spec.block_q > 0 then
    layout.fields = (layout.fields or "") .. " fg_block_lists block_lists;"
    table.insert(launches, { name = "fg_spoil_blocks", threads = MAP_THREADS,
      blocks = MAP_BLOCKS .. " * processors" })
  end
  if spec.variant.mapped and not layout.without_tile_map then
    add_tile_map(spec, layout)
  end
  if layout.schedule_bytes then
    guard_scheduling(layout)
  end
  add_counters(spec, layout)
end
