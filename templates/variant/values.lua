-- Traced values, and their arithmetic. A variant holds them as empty tables, so it cannot see or
-- change a node. Whatever has no traced operand is computed by Lua, at once.
--
-- This runs while strings have no methods; see sandbox.lua.

local format = string.format

---@class Meaning what a traced value stands for: one of
---@field node Node? a number or a boolean
---@field given Node? with `node`: the result of `given and node`, which only `or` can take
---@field input Input? a tensor, with the `indices` that it has been given so far
---@field indices Node[]?
---@field boolean boolean? of a tensor: its elements are

---@class Values
---@field graph Graph
---@field fail fun(message: string) raises an error at the variant's current line
---@field meanings table<table, Meaning>
---@field metatable table
local V = {}
V.__index = V

local OPERATORS = { "add", "sub", "mul", "div", "pow", "idiv", "mod", "band", "bor", "bxor", "shl",
  "shr" }
local BITWISE = { band = true, bor = true, bxor = true, shl = true, shr = true }

---@param meaning Meaning
---@return table
function V:wrap(meaning)
  local value = setmetatable({}, self.metatable)
  self.meanings[value] = meaning
  return value
end

---@param node Node
---@return table
function V:of(node)
  return self:wrap({ node = node })
end

---@param x any
---@return boolean
function V:is_traced(x)
  return self.meanings[x] ~= nil
end

--- The node of a number or a boolean, traced or not.
---@param x any
---@param wanted string for the error
---@return Node
function V:node(x, wanted)
  local meaning = self.meanings[x]
  if not meaning and (type(x) == "boolean" or type(x) == "number" and x == x) then
    return self.graph:const(x)
  elseif not meaning then
    self.fail(format("expected %s, but got %s", wanted,
      x == nil and "nil" or x ~= x and "NaN" or "a " .. type(x)))
  elseif meaning.input then
    self.fail(format("the tensor '%s' has rank %d, but is used with %d of its indices; write "
      .. "t[i][j]", meaning.input.name, meaning.input.rank, #meaning.indices))
  elseif meaning.given then
    self.fail("`c and x` has no value where c is false; write `c and x or y`, or where(c, x, y)")
  end
  return meaning.node
end

---@param x any
---@return Node
function V:number(x)
  local node = self:node(x, "a number")
  if node.type == "bool" then
    self.fail("expected a number, but got a boolean; write where(c, 1, 0)")
  end
  return node
end

---@param x any
---@param use string
---@return Node
function V:integer(x, use)
  local node = self:number(type(x) == "number" and math.tointeger(x) or x)
  if node.type ~= "int" then
    self.fail(use .. " must be an integer, and this is a float; write a // b, or floor(x)")
  end
  return node
end

---@param x any
---@return Node
function V:condition(x)
  local node = self:node(x, "a boolean")
  if node.type ~= "bool" then
    self.fail("expected a boolean, but got a number, and in Lua even 0 is true; write x ~= 0")
  end
  return node
end

---@param node Node
---@return Node
function V:real(node)
  if node.type == "float" then
    return node
  end
  return node.op == "const" and self.graph:const(node.value + 0.0)
    or self.graph:make("tofloat", "float", node)
end

--- Two numbers as one type.
---@return Node
---@return Node
function V:alike(a, b)
  if a.type == b.type then
    return a, b
  end
  return self:real(a), self:real(b)
end

---@param condition Node
---@param a Node
---@param b Node
---@return Node
function V:select(condition, a, b)
  if (a.type == "bool") ~= (b.type == "bool") then
    self.fail("one choice is a boolean and the other a number; make them both one or the other")
  end
  a, b = self:alike(a, b)
  return self.graph:make("where", a.type, condition, a, b)
end

--- The integer that a float is known to hold, if it is.
---@param node Node
---@return Node?
function V:as_integer(node)
  if node.op == "const" and math.tointeger(node.value) then
    return self.graph:const(math.tointeger(node.value))
  end
  return node.op == "tofloat" and node[1] or nil
end

--- Rounds down, or up if `sign` is -1. A quotient of integers is rounded exactly.
---@param node Node
---@param sign integer
---@return Node
function V:round(node, sign)
  local g = self.graph
  local function signed(x)
    return sign == 1 and x or self:negative(x)
  end
  if node.type == "int" then
    return node
  elseif node.op == "div" and self:as_integer(node[1]) and self:as_integer(node[2]) then
    return signed(g:make("idiv", "int", signed(self:as_integer(node[1])), self:as_integer(node[2])))
  end
  return signed(g:make("toint", "int", g:make("floor", "float", signed(node))))
end

---@param node Node
---@return Node
function V:negative(node)
  local g = self.graph
  return node.type == "int" and g:make("sub", "int", g:const(0), node)
    or g:make("neg", "float", node)
end

---@param a Node a float
---@param b Node a float
---@return Node
function V:power(a, b)
  local g, n = self.graph, b.op == "const" and b.value
  if n == 0.5 then
    return g:make("sqrt", "float", a)
  elseif n == 1 or n == 2 or n == 3 or n == 4 then
    return n == 1 and a or g:make("mul", "float", self:power(a, g:const(n - 1)), a)
  end
  return g:make("pow", "float", a, b)
end

--- Bit operations that are arithmetic in disguise become that, since it has bounds.
---@return Node
function V:bitwise(op, a, b)
  local g, n = self.graph, b.op == "const" and b.value >= 0 and b.value
  if op == "shl" and n and n < 62 then
    return g:make("mul", "int", a, g:const(1 << n))
  elseif op == "shr" and n and n < 62 and a.low >= 0 then
    return g:make("idiv", "int", a, g:const(1 << n))
  elseif op == "band" and n and n < 1 << 62 and n & n + 1 == 0 then
    return g:make("mod", "int", a, g:const(n + 1))
  end
  return g:make(op, "int", a, b)
end

---@param op string one of OPERATORS
---@return Node
function V:arithmetic(op, x, y)
  local g = self.graph
  if BITWISE[op] then
    return self:bitwise(op, self:integer(x, "an operand of a bit operation"),
      self:integer(y, "an operand of a bit operation"))
  end
  local a, b = self:alike(self:number(x), self:number(y))
  if op == "pow" then
    return self:power(self:real(a), self:real(b))
  elseif op == "div" then
    return g:make("div", "float", self:real(a), self:real(b))
  elseif a.type == "int" or op ~= "idiv" and op ~= "mod" then
    return g:make(op, a.type, a, b)
  elseif self:as_integer(a) and self:as_integer(b) then
    return self:real(g:make(op, "int", self:as_integer(a), self:as_integer(b)))
  end
  local quotient = g:make("floor", "float", g:make("div", "float", a, b))
  return op == "idiv" and quotient or g:make("sub", "float", a, g:make("mul", "float", quotient, b))
end

---@param op "lt"|"le"|"eq"
---@return Node
function V:compare(op, x, y)
  local g = self.graph
  if op == "eq" and self:node(x, "a number or a boolean").type == "bool" then
    local a, b = self:condition(x), self:condition(y)
    return g:make("where", "bool", a, b, g:make("not", "bool", b))
  end
  local a, b = self:alike(self:number(x), self:number(y))
  if a.type == "float" and self:as_integer(a) and self:as_integer(b) then
    a, b = self:as_integer(a), self:as_integer(b)
  end
  return g:make(op, "bool", a, b)
end

--- t[index], of a traced value.
---@return table
function V:index(t, index)
  local meaning = self.meanings[t]
  local input = meaning.input
  if not input then
    self.fail("only a tensor can be indexed, once for each of its axes")
  end
  local indices = { table.unpack(meaning.indices) }
  indices[#indices + 1] = self:integer(index, "an index")
  if #indices < input.rank then
    return self:wrap({ input = input, indices = indices, boolean = meaning.boolean })
  end
  local g, is_integer = self.graph, string.find(input.type, "int")
  local node = g:enter({ op = "read", type = is_integer and "int" or "float", input = input,
    table.unpack(indices) })
  return self:of(meaning.boolean and g:make("lt", "bool", g:const(0), node) or node)
end

---@param graph Graph
---@param fail fun(message: string)
---@return Values
return function(graph, fail)
  local meta = {}
  local self = setmetatable({ graph = graph, fail = fail, metatable = meta,
    meanings = setmetatable({}, { __mode = "k" }) }, V)
  for _, op in ipairs(OPERATORS) do
    meta["__" .. op] = function(x, y) return self:of(self:arithmetic(op, x, y)) end
  end
  function meta.__unm(x) return self:of(self:negative(self:number(x))) end
  function meta.__bnot(x)
    return self:of(graph:make("sub", "int", graph:const(-1), self:integer(x, "the operand of ~")))
  end
  function meta.__len(t)
    local meaning = self.meanings[t]
    if not meaning.input then
      fail("only a tensor has a length")
    end
    return self:of(graph:enter({ op = "extent", type = "int", input = meaning.input,
      value = #meaning.indices }))
  end
  function meta.__index() fail("a traced value has no fields; index a tensor as t[i][j]") end
  function meta.__call() fail("a traced value cannot be called; index a tensor as t[i][j]") end
  function meta.__newindex() fail("a traced value cannot be changed; use a new local") end
  return self
end
