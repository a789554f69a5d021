-- The launch of a kernel whose blocks take their work tiles from schedule.cuh.

local space = require("space")

---@class Tiled
---@field tiles string how many work tiles a call has
---@field persistent boolean? a block on each processor loops over them; else each has its own
---@field sum_bytes integer? what a streamed row adds to in L2, besides its two tensors

--- Completes `launch`. The halves of L2 each keep their own copy of what blocks stream.
---@param work Tiled
---@param launch Launch
---@return Launch
return function(work, launch)
  launch.blocks = (work.persistent and "at_most(processors, %s)" or "max(%s, 1)"):format(work.tiles)
  launch.set = space.over(launch.set or {}, { { counter_index = -1,
    l2_rows = ("l2_bytes / 2 / (2 * (d_qk + d_v) + %d)"):format(work.sum_bytes or 0) } })[1]
  return launch
end
