-- The small kernels before and after the backward main loops of any family, and the workspace that
-- they share.

local round_up = require("tile/round_up")
local space = require("space")

local M = { THREADS = 128 }

--- The launch bounds of the kernel that rounds dQ. Left to itself, ptxas spills a word to fit one
--- more block. Allowed all registers, it spills where a wide head is loaded word by word.
---@param spec Spec
---@return string
function M.finish_bounds(spec)
  return "32 * ROW_WARPS" .. (spec.capability ~= 90 and spec.d_qk > 128 and "" or ", 1")
end

--- The workspace holds a slot for each tile of `rows` queries of a head.
---@class Slots
---@field rows integer
---@field stats_bytes integer
---@field sum_bytes integer of dQ in fp32

---@param spec Spec
---@param t {m: integer, fused: boolean}
---@return Slots
function M.slots(spec, t)
  return { rows = t.m, stats_bytes = round_up(12 * t.m + t.m // 16 * 4, 16),
    sum_bytes = t.fused and 4 * t.m * spec.d_qk or 0 }
end

--- Adds the buffer in which each split leaves its dK and dV in fp32, for fg_backward_combine.
---@param layout Layout
---@param splits string the value that counts those which have sums of their own
---@param bytes Expression which can use `key_sum_bytes`, those of one key of one head
function M.add_key_sums(layout, splits, bytes)
  layout.values.key_sum_bytes = "4 * (d_qk + d_v)"
  table.insert(layout.buffers, { name = "key_sums", bytes = bytes })
  layout.set["key_sums.address"], layout.set["key_sums.head"] = "key_sums", "key_sum_bytes"
  layout.set["key_sums.row"] = "key_sum_bytes * heads_kv * " .. splits
  layout.set["key_sums.batch"] = layout.set["key_sums.row"] .. " * len_k"
end

--- Completes a layout whose launches are its main loops. Their blocks can use `key_tiles`, over all
--- key heads, and `gqa_splits`.
---@param layout Layout its names have the `slots`
---@param t {n: integer, fused: boolean, share: boolean}
---@param adds boolean? GQA splits add their dK and dV atomically to one sum
---@param balances boolean? and serve to shorten the longest causal tiles too
---@return Layout
function M.around(layout, t, adds, balances)
  local slots, launches = layout.names.slots, layout.launches
  layout.names.adds_splits = adds or false
  layout.values = space.over(require("schedule/gqa_splits"), { {
    key_rows = t.n,
    key_tiles = "tiles(len_k, key_rows) * heads_kv",
    gqa_splits = t.share and "best_splits" or 1,
    fewest_splits = balances and "balanced_splits" or 1,
    query_splits = 1, most_query_splits = 1, -- see schedule/query_splits.lua
    slots = ("tiles(len_q, %d)"):format(slots.rows),
    -- A warp for every 16 rows of every slot.
    strip_blocks = ("at_most(2147483647, cdiv(slots * heads * %d, %d))"):format(slots.rows // 16,
      M.THREADS // 32),
  } })[1]
  layout.buffers = {
    { name = "row_stats", bytes = "slots * heads * " .. slots.stats_bytes },
    { name = "dq_sums", bytes = "slots * heads * " .. slots.sum_bytes },
  }
  layout.set = { slots = "slots", gqa_splits = "gqa_splits" }

  local function add(position, name, blocks, when)
    table.insert(launches, position,
      { name = "fg_backward_" .. name, blocks = blocks, threads = M.THREADS, when = when })
  end
  add(1, "prepare", "strip_blocks")
  if t.fused then
    add(#launches + 1, "finish", "strip_blocks")
  end
  if t.share then
    -- It has room for the splits of any smaller shape too.
    local tiles = adds and "key_tiles"
      or "min(key_tiles * group * most_query_splits, most_split_tiles)"
    M.add_key_sums(layout, adds and "1" or "gqa_splits", tiles .. " * key_rows * key_sum_bytes")
    add(#launches + 1, "combine", "8 * processors", "gqa_splits > 1")
  end
  add(#launches + 1, "repair", "4 * processors")
  return layout
end

return M
