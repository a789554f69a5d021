-- The kernels that variants and features add to those of any family.

local MAP_THREADS, MAP_BLOCKS, SINK_THREADS = 128, 8, 1024

--- Adds them to a layout.
---@param spec Spec
---@param layout Layout
return function(spec, layout)
  local launches, names = layout.launches, layout.names
  local function add(template, position, launch)
    table.insert(layout.templates, template)
    table.insert(launches, position, launch)
  end
  names.map_threads, names.map_blocks, names.sink_threads = MAP_THREADS, MAP_BLOCKS, SINK_THREADS
  local last = launches[#launches]
  if spec.pass ~= "backward" and last.dynamic then -- backward's first kernel does this
    add("aux/reset.cu", #launches, { name = "fg_reset", grid = "one", threads = 32,
      role = "reset", early = last.early })
  end
  if spec.variant.mapped and last.grid ~= "pieces" then
    add("mask/tile_map.cu", 1, { name = "fg_tile_map", grid = "all", threads = MAP_THREADS,
      per_processor = MAP_BLOCKS, role = "map" })
  end
  if spec.pass == "backward" and spec.features.sinks then
    add("aux/sink_gradient.cu", #launches + 1, { name = "fg_backward_sinks", grid = "all",
      threads = SINK_THREADS, shared_bytes = SINK_THREADS // 8, per_processor = 1 })
  end
  if spec.variant.gradients then
    add("aux/input_gradients.cu", #launches + 1,
      { name = "fg_backward_inputs", grid = "strips", threads = names.row_threads })
  end
end
