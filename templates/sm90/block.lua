-- The shape of one Hopper thread block: its warpgroups, registers and shared memory.

local M = {}

local SHARED_LIMIT = 227 * 1024
local WORK_QUEUE_BYTES = 208

-- Registers per thread for the producer and the consumers, by the number of consumers.
-- The split must not exceed what the block starts with.
local REGISTERS = { { 255, 255 }, { 40, 232 }, { 32, 160 } }

---@param x integer
---@param step integer
---@return integer
function M.round_up(x, step)
  return (x + step - 1) // step * step
end

--- Bytes of a tile with 16-bit elements, padded to whole boxes of 64 columns.
---@param rows integer
---@param width integer
---@return integer
function M.tile(rows, width)
  return rows * M.round_up(width, 64) * 2
end

--- Bytes of the barriers of a ring.
---@param stages integer
---@return integer
function M.ring(stages)
  return 16 * stages
end

--- Lays a block out. `regions` lists { NAME, bytes }, tiles first since they need 1024-byte
--- alignment. `live` counts the registers that a consumer needs for fragments alone.
--- Returns nil and the reason if that cannot fit.
---@param groups integer
---@param live integer
---@param regions table[]
---@return {threads: integer, shared_bytes: integer, constants: string}?
---@return string?
function M.new(groups, live, regions)
  local producer, consumer = table.unpack(REGISTERS[groups])
  if live + 16 > consumer then
    return nil, ("its fragments need %d of a thread's %d registers"):format(live, consumer)
  end
  local lines = {
    ("static constexpr int PRODUCER_REGISTERS = %d, CONSUMER_REGISTERS = %d;"):format(producer,
      consumer),
    "// Offsets in shared memory.",
  }
  local offset = 0
  regions[#regions + 1] = { "WORK_QUEUE", WORK_QUEUE_BYTES }
  for _, region in ipairs(regions) do
    lines[#lines + 1] = ("static constexpr u32 %s = %d;"):format(region[1], offset)
    offset = offset + M.round_up(region[2], 16)
  end
  if offset > SHARED_LIMIT then
    return nil, ("it needs %d bytes of shared memory, and a block has %d"):format(offset,
      SHARED_LIMIT)
  end
  return {
    threads = 128 * (groups + 1),
    shared_bytes = offset,
    constants = table.concat(lines, "\n    "),
  }
end

return M
