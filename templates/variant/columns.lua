-- Finds the parts of a mask that are worth computing once for each column of a fragment, by one
-- lane, rather than by all eight that hold the column.

local graph = require("variant/graph")
local ranges = require("variant/ranges")

local MOST_WORDS = 4
local COSTLY = { read = true, idiv = true, mod = true, div = true, pow = true, exp = true,
  log = true, sqrt = true, tanh = true, sin = true, cos = true, exp2 = true, log2 = true,
  log1p = true, erf = true, sigmoid = true, softplus = true, atan = true }

---@param node Node
---@return integer how many words of 32 bits hold it
local function words_of(node)
  return node.type == "int" and not ranges.is_narrow(node) and 2 or 1
end

--- The largest costly parts that depend on this axis, and on neither the other nor the head.
---@param mask Node
---@param axis integer graph.QUERY or graph.KEY
---@return { node: Node, words: integer }[]
return function(mask, axis)
  local is_costly
  is_costly = graph.memoised(function(node)
    local by = node[2] and node[2].op == "const" and node[2].value
    local is_shift = (node.op == "idiv" or node.op == "mod") and by and by & by - 1 == 0
    local costly = COSTLY[node.op] and not is_shift
    for _, operand in ipairs(node) do
      costly = costly or is_costly(operand)
    end
    return costly and node.uses & axis ~= 0
  end)

  local parts, words, visit = {}, 0, nil
  visit = graph.memoised(function(node)
    if node.uses & (graph.POSITION | graph.HEAD) ~= axis then
      for _, operand in ipairs(node) do
        visit(operand)
      end
    elseif is_costly(node) and words + words_of(node) <= MOST_WORDS then
      parts[#parts + 1], words = { node = node, words = words_of(node) }, words + words_of(node)
    end
  end)
  visit(mask)
  return parts
end
