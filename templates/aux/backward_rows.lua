-- The small kernels before and after the backward sweeps of any family.

local M = { THREADS = 128 }

--- The launch bounds of the kernel that rounds dQ. Left to itself, ptxas spills a word to fit one
--- more block. Allowed all registers, it spills where a wide head is loaded word by word.
---@param spec Spec
---@return string
function M.finish_bounds(spec)
  return "32 * ROW_WARPS" .. (spec.capability ~= 90 and spec.d_qk > 128 and "" or ", 1")
end

--- All the launches of a tiling, given those of its sweeps.
---@param sweeps table[]
---@param t {fused: boolean, share: boolean}
---@return table[]
function M.around(sweeps, t)
  local function strips(name)
    return { name = name, grid = "strips", threads = M.THREADS }
  end
  local launches = { strips("fg_backward_prepare"), table.unpack(sweeps) }
  if t.fused then
    launches[#launches + 1] = strips("fg_backward_finish")
  end
  if t.share then
    launches[#launches + 1] = { name = "fg_backward_combine", grid = "all", role = "gather",
      threads = M.THREADS, per_processor = 8 }
  end
  launches[#launches + 1] = { name = "fg_backward_repair", grid = "all", threads = M.THREADS,
    per_processor = 4 }
  return launches
end

return M
