-- The typed expression graph. Equal expressions are one node, and operands precede their users.
--
-- Integers are Lua's: they have 64 bits, wrap, and divide by flooring. Besides, x // 0 is 0 and
-- x % 0 is x. Both operands of arithmetic have the type of its result.
--
--   leaves   const param extent, and those of VARIABLES
--   int      add sub mul idiv mod min max abs band bor bxor shl shr toint
--   float    add sub mul div pow min max abs neg floor exp log sqrt tanh sin cos tofloat
--            exp2 log2 log1p erf sigmoid softplus atan rint
--   bool     lt le eq not and or
--   any      where read

local ranges = require("variant/ranges")

---@alias Type "int"|"float"|"bool"

---@class Input a parameter or a tensor, as runtime/problem/inputs.c reads it
---@field name string
---@field type string
---@field rank integer 0: a parameter
---@field slot integer
---@field gradient boolean?
---@field default number?
---@field min number?
---@field max number?
---@field covers integer[]? for each axis, BATCH, HEAD, QUERY and KEY if it must have room for all

---@class Node
---@field [integer] Node the operands
---@field id integer
---@field op string
---@field type Type
---@field input Input? of a param, an extent or a read
---@field value number|boolean|string|nil of a const; the axis of an extent
---@field uses integer what it depends on: SCORE, BATCH and so on
---@field low integer? an int's least value, whatever the inputs
---@field high integer?
---@field form Form?
---@field wraps boolean? it may overflow

local M = { SCORE = 1, BATCH = 2, HEAD = 4, QUERY = 8, KEY = 16 }
M.POSITION = M.QUERY | M.KEY

local VARIABLES = { score = M.SCORE, batch = M.BATCH, head = M.HEAD, query = M.QUERY, key = M.KEY,
  len_q = 0, len_k = 0, offset = 0, first_q = 0, first_k = 0, heads = 0, heads_kv = 0,
  block = M.BATCH | M.HEAD | M.POSITION, -- its kind: 0 unlisted, 1 partial, 2 full
  -- Only lower.lua makes these.
  dot = M.SCORE, scale = 0, base_query = M.QUERY, base_key = M.KEY, step = M.POSITION }
local REAL = { score = true, dot = true, scale = true, step = true }
local pack, concat = string.pack, table.concat

---@class Graph
---@field nodes Node[]
---@field known table<string, Node>
---@field limit number of nodes
---@field inherited integer? how many there were before the variant that is being traced
---@field too_large fun() raises an error
local Graph = {}
Graph.__index = Graph

---@return Graph
function M.new()
  return setmetatable({ nodes = {}, known = {}, limit = math.huge }, Graph)
end

--- Enters a node, or finds its equal.
---@param node table with op, type, operands and perhaps input and value
---@return Node
function Graph:enter(node)
  local value = node.value
  local parts = { node.op, node.type, node.input and node.input.name or "",
    math.type(value) == "float" and pack("d", value) or tostring(value) }
  node.uses = VARIABLES[node.op] or 0
  for i, operand in ipairs(node) do
    parts[4 + i], node.uses = operand.id, node.uses | operand.uses
  end
  local key = concat(parts, " ")
  if not self.known[key] then
    if #self.nodes >= self.limit then
      self.too_large()
    end
    node.id = #self.nodes + 1
    if node.type == "int" then
      ranges.settle(node, node.uses & M.POSITION == 0)
    end
    self.nodes[node.id], self.known[key] = node, node
  end
  return self.known[key]
end

---@param op string
---@param type Type
---@param ... Node
---@return Node
function Graph:make(op, type, ...)
  return self:enter({ op = op, type = type, ... })
end

---@param value number|boolean
---@return Node
function Graph:const(value)
  local type = ({ integer = "int", float = "float" })[type(value) == "number" and math.type(value)]
  return self:enter({ op = "const", type = type or "bool", value = value })
end

---@param name string
---@param value string? tells steps apart
---@return Node
function Graph:variable(name, value)
  return self:enter({ op = name, type = REAL[name] and "float" or "int", value = value })
end

--- A node like this one, with other operands.
---@param node Node
---@param change fun(operand: Node, i: integer): Node
---@return Node
function Graph:remake(node, change)
  local copy = { op = node.op, type = node.type, input = node.input, value = node.value }
  for i, operand in ipairs(node) do
    copy[i] = change(operand, i)
  end
  return self:enter(copy)
end

--- The nodes that the roots need, operands first.
---@param roots Node[]
---@return Node[]
function M.needed(roots)
  local list, seen = {}, {}
  local function visit(node)
    if not seen[node] then
      seen[node] = true
      for _, operand in ipairs(node) do
        visit(operand)
      end
      list[#list + 1] = node
    end
  end
  for _, root in ipairs(roots) do
    visit(root)
  end
  return list
end

--- `compute`, which is called once for each node.
---@generic T
---@param compute fun(node: Node): T
---@return fun(node: Node): T
function M.memoised(compute)
  local results = {}
  return function(node)
    if not results[node] then
      results[node] = { compute(node) }
    end
    return results[node][1]
  end
end

return M
