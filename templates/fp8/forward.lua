-- The tiling space, defaults and layout of forward with FP8 products.

local block = require("sm90/block")
local operands = require("fp8/operands")
local packing = require("schedule/packing")
local planned = require("schedule/planned")
local space = require("space")
local tiled = require("schedule/tiled")

local M = {}

M.knobs = {
  space.choice("m", { 64, 128, 192, 256 }), -- queries per tile
  space.range("n", 64, 256, 64), -- keys per tile
  space.range("stages", 2, 4, 1), -- buffers each for K and V
  space.range("q_stages", 1, 2, 1),
  space.range("pingpong", 0, 2, 1), -- turns at the whole softmax, or at what follows the maximum
  space.choice("piece", { 64, 128 }), -- the most columns of V in one product
  space.range("linear", 0, 4, 1), -- quarters of the weights that take no exponential
  space.switch("staged"), -- results leave through shared memory, if there is room
  space.switch("dynamic"), -- deal tiles from a counter
  space.switch("pack"), -- the query heads of a group share a tile's rows
}

--- Tilings in order of preference.
---@param spec Spec
---@param shape Shape
---@return table[]
function M.preferences(spec, shape)
  local base = { m = 128, n = 128, stages = 3, q_stages = 2, pingpong = 1, piece = 128,
    linear = 4, staged = true, pack = packing.pays(spec, shape),
    dynamic = spec.packed or spec.causal or spec.variant.masked or spec.cached }
  local plain = not (spec.variant.scored or spec.variant.masked or spec.cached)
  local wanted = {}
  if spec.scale_block == 64 or spec.d_v > 128 and not plain then
    base.n = 64
  end
  if (spec.pass == "decode" or not spec.cached)
    and shape.len_q * (base.pack and shape.group or 1) <= 64 then
    base.m = 64
  elseif spec.d_v <= 64 and plain then
    base.pingpong, base.dynamic = 0, true
    wanted = { { m = 192, n = shape.len_k > 2048 and 192 or 128 }, { m = 192 } }
  elseif spec.d_v <= 128 and plain and shape.len_k > 1024 then
    wanted = { { n = 256, stages = 2 } }
  end
  for _, more in ipairs({ {}, { stages = 2 }, { stages = 2, q_stages = 1 } }) do
    local roomy = spec.cached or spec.d_v <= 128 -- else O is staged in the third stage's place
    wanted[#wanted + 1] = (roomy or more.stages) and more or nil
  end
  return space.over(base, wanted)
end

--- The values of a knob that the tuner tries. `linear` changes the error, so it is left alone.
---@param name string
---@param t table
---@param spec Spec
---@param shape Shape
---@return (integer|boolean)[]?
function M.worth_trying(name, t, spec, shape)
  local both = { false, true }
  return ({
    m = (shape.len_q <= 512 or shape.rows <= 32768) and { 64, 128, 192 } or { 128, 192 },
    n = spec.scale_block == 64 and { 64 } or { 128, 192, 256 },
    stages = { 2, 3 },
    pingpong = t.m ~= 64 and { 0, 1, 2 } or nil,
    piece = spec.d_v > 64 and { 64, 128 } or nil,
    pack = not spec.cached and shape.group > 1 and both or nil,
  })[name]
end

--- The products into which PV is cut. The last has eight more columns, which add up the weights.
---@param width integer
---@param t table
---@return {column: integer, n: integer}[]
local function pieces_of(width, t)
  local count, pieces = (width - 1) // t.piece + 1, {}
  local each = block.round_up((width - 1) // count + 1, 8)
  for column = 0, width - 1, each do
    pieces[#pieces + 1] = { column = column,
      n = column + each < width and each or width - column + 8 }
  end
  return pieces
end

--- The template's names and the launches for one tiling, or nil and why it is impossible.
---@param spec Spec
---@param t table
---@return Layout?
---@return string?
function M.layout(spec, t)
  if spec.scale_block % t.n ~= 0 then
    return nil, ("n must divide scale_block, which is %d"):format(spec.scale_block)
  end
  if spec.cached and not t.pack then
    return nil, "a KV cache needs pack=1"
  end
  local depth, width = block.round_up(spec.d_qk, 32), block.round_up(spec.d_v, 16)
  local pieces = pieces_of(width, t)
  local products = {
    { form = "shared", n = t.n, k = depth, bytes = spec.quantize and "s8" or "e4m3" } }
  for _, piece in ipairs(pieces) do
    products[#products + 1] = { form = "registers", n = piece.n, k = t.n, bytes = "e4m3" }
  end
  local landing = spec.cached and block.tile(t.n, width // 2) or 0
  local forward, why = block.new(spec, { groups = t.m // 64, paged = spec.cached,
    live = spec.d_v // 2 + math.max(t.n // 2 + 8, t.n // 8 + pieces[#pieces].n // 2),
    widest = math.max(t.n, pieces[#pieces].n),
    output = { 0, t.staged and block.boxes(spec.d_v) or 0 }, regions = {
    { "Q_TILES", t.q_stages * block.tile(t.m, depth // 2) },
    { "K_TILES", t.stages * block.tile(t.n, depth // 2) },
    { "V_TILES", t.stages * (block.tile(width + 8, t.n // 2) + landing) },
    { "Q_BARRIERS", block.pipeline(t.q_stages * t.m // 64) },
    { "K_BARRIERS", block.pipeline(t.stages) },
    { "V_BARRIERS", block.pipeline(t.stages) },
  } })
  if not forward then
    return nil, why
  end
  local launch = { name = "fg_forward", threads = forward.threads,
    shared_bytes = forward.shared_bytes, programmatic = true, set = {} }
  local layout = { templates = { "fp8/forward.cu" }, launches = { launch },
    names = { forward = forward, packs_heads = t.pack, products = products, pieces = pieces } }
  operands.add(spec, t, layout)
  if spec.cached then
    launch.blocks = "processors"
    return planned(spec, { m = t.m, n = t.n, workers = "processors", repair = "repair_packed_fp8" },
      layout)
  end
  launch.dynamic = t.dynamic
  tiled({ tiles = packing.tiles(t), persistent = true }, launch)
  launch.set.l2_rows = "l2_bytes / 2 / (d_qk + d_v)"
  return layout
end

return M
