-- A kernel family that flashgen knows nothing of. In place of attention, it adds up the bytes of
-- the first head of an 8-bit K cache, whose head dim must be 128.

local space = require("space")

local CLUSTER = 2

local family = { knobs = { space.choice("m", { 1 }), space.choice("n", { 16, 32 }) } }

function family.preferences()
  return { { m = 1, n = 16 } }
end

function family.worth_trying() end

function family.layout(_, t)
  return {
    templates = { "byte_sum.cu" },
    names = {},
    fields = "fg_tensor_map map_bytes; u64 tile_sums; int tile_count;",
    values = { tile_count = ("cdiv(len_k, %d) * %d"):format(CLUSTER * t.n, CLUSTER) },
    buffers = { { name = "tile_sums", bytes = "8 * tile_count" } },
    set = { tile_count = "tile_count" },
    launches = {
      { name = "sum_tiles", blocks = "tile_count", cluster = CLUSTER, threads = 32,
        shared_bytes = 128 * t.n + 8, set = { map_bytes = {
          address = "k_cache.address", element_bytes = 1, swizzle_bytes = 128,
          extents = { "d_qk", "len_k", 1, 1, 1 }, strides = { "k_cache.row", 0, 0, 0 },
          box = { 128, t.n, 1, 1, 1 } } } },
      { name = "sum_all", blocks = 1, threads = 32 },
    },
  }
end

return { choose = function() return family end }
