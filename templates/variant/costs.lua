-- Roughly how much code the nodes make. A function is inlined some hundred times, and the
-- compiler's time grows much faster than the size of a kernel.

local graph = require("variant/graph")
local ranges = require("variant/ranges")

-- An exact quotient or root branches, as a division of 64 bits does, and that costs most.
local FLOATS = { div = 20, sqrt = 20, pow = 18, sin = 6, cos = 6, exp = 3, log = 3, exp2 = 2,
  log2 = 2, log1p = 14, erf = 16, sigmoid = 6, softplus = 20, atan = 16 }

-- By what a node depends on: so many of its copies soon merge into one.
local MERGING = { [0] = 4, [graph.QUERY] = 2, [graph.KEY] = 2 }

local M = {}

---@param node Node
---@return integer
local function own_cost(node)
  local op, by = node.op, node[2]
  if not node[1] then
    return 0
  elseif op == "read" then
    return 2 + 3 * #node
  elseif node.type ~= "int" then
    return FLOATS[op] or 1
  end
  local wide = not ranges.is_narrow(node) or node[1].type == "int" and not ranges.is_narrow(node[1])
  if op ~= "idiv" and op ~= "mod" then
    return (op == "shl" or op == "shr") and 8 or wide and (op == "mul" and 4 or 2) or 1
  elseif by.op == "const" then
    return by.value > 0 and by.value & by.value - 1 == 0 and 1 or wide and 12 or 6
  end
  return (wide or not ranges.is_narrow(by)) and 30 or 12
end

--- Of these nodes and all that they need.
---@param roots Node[]
---@return integer
function M.of(roots)
  local sum = 0
  for _, node in ipairs(graph.needed(roots)) do
    sum = sum + own_cost(node) / (MERGING[node.uses & (graph.SCORE | graph.POSITION)] or 1)
  end
  return math.ceil(sum)
end

return M
