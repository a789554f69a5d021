-- Where the forward kernel finds Q, K, V and their scales: in the call's tensors, or in what
-- fp8/prepare.cu writes to the workspace.

local block = require("sm90/block")
local maps = require("sm90/maps")

local THREADS = 512
local AXES = { "address", "batch", "row", "head" }

local M = {}

--- Sets an fg_view.
---@param fields table<string, Expression|TensorMap>
---@param name string
---@param view Expression[] its address and strides
local function set_view(fields, name, view)
  for i, axis in ipairs(AXES) do
    fields[name .. "." .. axis] = view[i]
  end
end

--- Has a map of one of the call's tensors describe another view.
---@param map TensorMap
---@param tensor string
---@param view Expression[]
local function redirect(map, tensor, view)
  map.address = ("%s && %s"):format(map.address, view[1])
  for i, stride in ipairs(map.strides) do
    for j = 2, #AXES do
      stride = tostring(stride):gsub(tensor .. "%." .. AXES[j], "(" .. view[j] .. ")")
    end
    map.strides[i] = stride
  end
end

--- Adds a buffer [batch, head, row] to the workspace, and returns its view.
---@param layout Layout
---@param name string
---@param heads string
---@param rows string of a sequence, or of all packed ones
---@param row_bytes integer
---@return Expression[]
local function add_buffer(layout, name, heads, rows, row_bytes)
  local head = ("(%s) * %d"):format(rows, row_bytes)
  local batch = heads .. " * " .. head
  table.insert(layout.buffers, { name = name, bytes = "(packed ? 1 : batch) * " .. batch })
  return { name, batch, row_bytes, head }
end

--- The quantiser's buffers and first kernel. The main kernel takes its copies for Q and K.
---@param spec Spec
---@param n integer
---@param layout Layout
---@param fields table<string, Expression|TensorMap> the main kernel's
local function add_quantizer(spec, n, layout, fields)
  local depth = block.round_up(spec.d_qk, 32)
  local tiles = ("packed ? tiles(len_k, %d) : cdiv(len_k, %d)"):format(n, n)
  for _, its in ipairs({ { "q", "heads", "len_q" }, { "k", "heads_kv", "len_k" } }) do
    local name = its[1]
    local copy = add_buffer(layout, name .. "_s8", its[2], its[3], depth)
    set_view(layout.set, name .. "_copy", copy)
    set_view(fields, name, copy)
    redirect(fields["map_" .. name], name, copy)
    fields["map_" .. name].extents[1] = depth // 2
  end
  set_view(layout.set, "q_scale", add_buffer(layout, "q_scales", "heads", "len_q", 8))
  set_view(layout.set, "k_scale", add_buffer(layout, "k_scales", "heads_kv", tiles, 4))
  set_view(layout.set, "v_scale", add_buffer(layout, "v_scales", "heads_kv", tiles, 4))
  add_buffer(layout, "key_scales", "heads_kv", tiles, 4 * n)
  table.insert(layout.buffers, { name = "k_means", bytes = "batch * heads_kv * " .. 4 * depth })
  layout.fields = layout.fields .. " fg_view q_copy, k_copy; u64 key_scales, k_means;"
  -- A tile of K waits in shared memory for its scale; see quantize_k.
  local prepare, row_lanes = layout.launches[1], depth > 128 and 16 or depth > 64 and 8 or 4
  prepare.shared_bytes = math.max(prepare.shared_bytes,
    THREADS // 4 + 36 * block.round_up(n * row_lanes, THREADS))
  table.insert(layout.launches, 1, { name = "fg_key_means", blocks = "batch * heads_kv",
    threads = THREADS, shared_bytes = 4 * 17 * THREADS, programmatic = true })
end

--- The transposed V, and the kernel that writes it.
---@param spec Spec
---@param n integer
---@param layout Layout
---@param fields table<string, Expression|TensorMap> the main kernel's
local function add_transpose(spec, n, layout, fields)
  local width, boxes = block.round_up(spec.d_v, 16), block.boxes(n // 2)
  local bytes, tiles = block.tile(width, n // 2), ("tiles(len_k, %d)"):format(n)
  table.insert(layout.buffers, { name = "disordered", bytes = "packed && 4" })
  table.insert(layout.buffers,
    { name = "v_tiles", bytes = ("heads_kv * %s * %d"):format(tiles, bytes) })
  fields.map_v = { address = "v.address && v_tiles", element_bytes = 2, swizzle_bytes = 128,
    extents = { math.min(n // 2, 64), width, boxes, tiles, "heads_kv" },
    strides = { 128, 128 * width, bytes, tiles .. " * " .. bytes }, box = { 64, width, 1, 1, 1 } }
  local blocks = "heads_kv * " .. tiles
  table.insert(layout.templates, "fp8/prepare.cu")
  layout.names.prepare_threads = THREADS
  table.insert(layout.launches, 1, { name = "fg_prepare", threads = THREADS, programmatic = true,
    blocks = spec.quantize and ("2 * %s + heads * tiles(len_q, %d)"):format(blocks, n) or blocks,
    shared_bytes = block.tile(n, width // 2) + bytes + THREADS // 8 })
end

--- Completes a layout whose one launch is the forward kernel.
---@param spec Spec
---@param t table
---@param layout Layout
function M.add(spec, t, layout)
  local fields = layout.launches[1].set
  for _, some in ipairs({ maps.keys(spec, t.n), maps.queries(spec, t.pack) }) do
    for name, value in pairs(some) do
      fields[name] = value
    end
  end
  fields.map_q.extents[1], fields.map_k.extents[1] = spec.d_qk // 2, spec.d_qk // 2
  layout.fields = "fg_view q_scale, k_scale, v_scale; u64 v_tiles, disordered;"
  layout.buffers, layout.set = {}, {}
  for _, name in ipairs({ "q_scale", "k_scale", "v_scale" }) do
    for _, axis in ipairs(AXES) do
      layout.set[name .. "." .. axis] = name .. "." .. axis
    end
  end
  if not spec.cached then
    add_transpose(spec, t.n, layout, fields)
  end
  if spec.quantize then
    add_quantizer(spec, t.n, layout, fields)
  end
end

return M
