-- The tensor maps through which decode loads K and V on Hopper; see boxes.cuh.

local elements = require("tile/elements")

local M = { ROWS = 16 }

--- Whether a kernel loads by TMA where it can. cp.async is slow on rows that are not aligned.
---@param spec Spec
---@param warp_keys integer those that each warp loads in an iteration
---@return boolean
function M.pay(spec, warp_keys)
  local k, v = elements.stored(spec)
  return spec.family == "sm90" and warp_keys >= M.ROWS and (k.block or v.block) ~= nil
end

--- What a row of blocks starts at a multiple of, if rows lie side by side.
---@param bytes integer of the row
---@return integer
local function alignment_of(bytes)
  return math.min(bytes & -bytes, 16)
end

--- Bytes from one row to the next in a box. For blocks, that is an odd number of 16-byte chunks,
--- which hold a row wherever it starts in the first.
---@param type ElementType
---@param width integer
---@return integer
function M.pitch(type, width)
  local bytes = elements.row_bytes(type, width)
  return type.block and 16 * ((bytes + 31 - alignment_of(bytes)) // 16 | 1) or 128
end

--- Its elements are taken for 16-bit ones. TMA steps in multiples of 16 bytes, so the heads of a
--- cache of blocks are columns of one long row.
---@param cache string
---@param type ElementType
---@param width integer
---@return TensorMap
---@return Expression whether the cache can have this map
local function map_of(cache, type, width)
  local bytes = elements.row_bytes(type, width)
  local map = { address = ("has_boxes && %s.address"):format(cache), element_bytes = 2,
    swizzle_bytes = 128, box = { 64, M.ROWS, 1, 1, 1 },
    extents = { bytes // 2, "block_table ? page_size : len_k", "heads_kv",
      "block_table ? pages : batch", 1 },
    strides = { cache .. ".row", cache .. ".head", cache .. ".batch", 0 } }
  if not type.block then
    return map, 1
  end
  map.extents[1] = ("((heads_kv - 1) * %s.head + %d) / 2"):format(cache, bytes)
  map.extents[3], map.strides[2] = 1, 0
  map.swizzle_bytes, map.box[1] = 0, M.pitch(type, width) // 2
  return map, ("!(C.address %% 16 || C.row %% 16 || C.batch %% 16 || C.head %% %d) && %s < %d")
    :format(alignment_of(bytes), map.extents[1], 1 << 30):gsub("C", cache)
end

--- Gives the decode kernel's launch its maps, in the calls whose pages and strides allow them.
---@param spec Spec
---@param layout Layout
function M.add(spec, layout)
  local k, v = elements.stored(spec)
  local map_k, k_allows = map_of("k_cache", k, spec.d_qk)
  local map_v, v_allows = map_of("v_cache", v, spec.d_v)
  layout.values.has_boxes = ("!(block_table && page_size %% %d) && %s && %s"):format(M.ROWS,
    k_allows, v_allows)
  layout.fields = (layout.fields or "") .. "int has_boxes; "
  layout.launches[1].set = { map_k = map_k, map_v = map_v, has_boxes = "has_boxes" }
end

return M
