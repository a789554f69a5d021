-- The kernels that variants and features add to those of any family.

local THREADS = 128

--- Adds them to a layout.
---@param spec Spec
---@param layout Layout
return function(spec, layout)
  local function add(template, position, name, per_processor, role)
    table.insert(layout.templates, template)
    table.insert(layout.launches, position, { name = name, grid = "all", threads = THREADS,
      per_processor = per_processor, role = role })
  end
  layout.names.companion_threads = THREADS
  if spec.variant.mapped and layout.launches[#layout.launches].grid ~= "pieces" then
    add("common/tile_map.cu", 1, "fg_tile_map", 8, "map")
  end
  if spec.pass == "backward" and spec.features.sinks then
    add("common/sink_gradient.cu", #layout.launches + 1, "fg_backward_sinks", 1)
  end
  if spec.pass == "backward" and spec.variant.gradients then
    add("common/input_gradients.cu", #layout.launches + 1, "fg_backward_inputs", 4)
  end
end
