-- Spells nodes as CUDA, in terms of values.cuh and intervals.cuh.

local graph = require("variant/graph")
local ranges = require("variant/ranges")

local LEAVES = { batch = "place.batch", head = "place.head", query = "q", key = "k",
  len_q = "place.len_q", len_k = "place.len_k", offset = "place.shift", first_q = "place.first_q",
  first_k = "place.first_k", heads = "params.queries.heads", heads_kv = "params.keys.heads",
  score = "rounded_product(dot, params.scale)", dot = "dot", scale = "params.scale",
  base_query = "base_q", base_key = "base_k", block = "block_kind(params, place, q, k)" }

-- $1 to $3 are the operands, and $T is the type in which an integer operation is done.
local COMMON = { lt = "$1 < $2", le = "$1 <= $2", eq = "$1 == $2", ["not"] = "!$1",
  ["and"] = "$1 & $2", ["or"] = "$1 | $2", where = "$1 ? $2 : $3" }
local VALUES = {
  bool = {},
  int = { add = "plus<$T>($1, $2)", sub = "minus<$T>($1, $2)", mul = "times<$T>($1, $2)",
    idiv = "quotient<$T, $N>($1, $2)", mod = "modulo<$T, $N>($1, $2)", min = "min(($T)$1, ($T)$2)",
    max = "max(($T)$1, ($T)$2)", abs = "magnitude<$T>($1)", band = "$1 & $2", bor = "$1 | $2",
    bxor = "$1 ^ $2", shl = "shifted($1, $2)", shr = "shifted($1, minus<i64>(0, $2))",
    toint = "to_int($1)" },
  float = { add = "$1 + $2", sub = "$1 - $2", mul = "rounded_product($1, $2)", div = "$1 / $2",
    fma = "fmaf($1, $2, $3)", reciprocal = "fast_reciprocal($1)", neg = "-$1", abs = "fabsf($1)",
    min = "fminf($1, $2)", max = "fmaxf($1, $2)", floor = "floorf($1)", sqrt = "sqrtf($1)",
    exp = "exponential($1)", log = "logarithm($1)", tanh = "fast_tanh($1)",
    sin = "__sinf(angle($1))", cos = "__cosf(angle($1))", root = "root($1)",
    exp2 = "fast_exp2($1)", log2 = "fast_log2($1)", log1p = "log_1_plus($1)",
    erf = "error_function($1)", sigmoid = "sigmoid($1)", softplus = "softplus($1)",
    atan = "arctangent($1)", rint = "rintf($1)", pow = "power($1, $2)", tofloat = "$1" },
}
local ELEMENTS = { int32 = "load_global<int>(%s)", int64 = "load_global<i64>(%s)",
  uint8 = "load_global<unsigned char>(%s)", float32 = "load_global<float>(%s)",
  float16 = "widen<F16>(load_global<unsigned short>(%s))",
  bfloat16 = "widen<BF16>(load_global<unsigned short>(%s))" }

local M = {}

---@param node Node
---@return string
function M.type_of(node)
  return node.type ~= "int" and node.type or ranges.is_narrow(node) and "int" or "i64"
end

--- The type that holds a node, if it is a number, and all its operands that are.
---@param node Node
---@return string
function M.working_type(node)
  local widest = node.type ~= "bool" and M.type_of(node) or nil
  for _, operand in ipairs(node) do
    if operand.type ~= "bool" and widest ~= "i64" then
      widest = M.type_of(operand)
    end
  end
  return widest or "bool"
end

---@param value number|boolean
---@return string
function M.literal(value)
  local text = tostring(value)
  if value == math.mininteger and math.type(value) == "integer" then
    text = "-9223372036854775807ll - 1"
  elseif math.type(value) == "integer" and math.abs(value) >= 1 << 31 then
    text = text .. "ll"
  elseif math.type(value) == "float" then
    local size = math.abs(value)
    local digits = ("%.9g"):format(size < 1e-45 and 0 or size)
    text = (("%g"):format(value):match("^%-") or "") .. (size >= 0x1.ffffffp127 and "INF"
      or digits .. (digits:find("[.e]") and "f" or ".0f"))
  end
  return text:find("^%-") and "(" .. text .. ")" or text
end

---@param input Input
---@return string
function M.tensor(input)
  return ("params.inputs.tensor[%d]"):format(input.slot)
end

---@class Body the statements of a function
---@field lines string[]
---@field uses integer the variables that they name
---@field called boolean? it is too costly to inline
---@field value fun(node: Node): string computes a node, if that is still due, and names it
local Body = {}
Body.__index = Body

--- Adds a constant, and names it.
---@return string
function Body:define(type, expression, comment)
  local name = "v" .. #self.lines
  self.lines[#self.lines + 1] = ("const %s %s = %s;%s"):format(type, name, expression,
    comment and " // " .. comment or "")
  return name
end

--- A read's indices, clamped.
---@param node Node
---@return string[]
function Body:indices(node)
  local list = {}
  for axis, index in ipairs(node) do
    list[axis] = ("%s(%s, %s.extent[%d])"):format(
      index.low >= 0 and ranges.is_narrow(index) and "capped" or "clamped", self.value(index),
      M.tensor(node.input), axis - 1)
  end
  return list
end

--- The terms that vary least come first, so that elements share their sum.
---@param node Node
---@return string
function Body:address(node)
  local tensor, indices = M.tensor(node.input), self:indices(node)
  local terms = { tensor .. ".address" }
  for _, varies in ipairs { false, true } do
    for axis, index in ipairs(node) do
      if (index.uses & graph.POSITION ~= 0) == varies then
        terms[#terms + 1] = ("%s * %s.stride[%d]"):format(indices[axis], tensor, axis - 1)
      end
    end
  end
  return self:define("u64", table.concat(terms, " +\n    "))
end

---@param node Node
---@return string
function Body:expression(node)
  local op, input, by = node.op, node.input, node[2]
  if op == "param" then
    return (node.type == "int" and "%s" or "as_float(%s)"):format(
      ("params.inputs.scalar[%d]"):format(input.slot))
  elseif op == "extent" then
    return ("%s.extent[%d]"):format(M.tensor(input), node.value)
  elseif op == "read" then
    return ELEMENTS[input.type]:format(self:address(node))
  elseif op == "step" then
    return node.value
  end
  local form = COMMON[op] or VALUES[node.type][op]
  if (op == "idiv" or op == "mod") and by.op == "const" and by.value > 0
    and by.value & by.value - 1 == 0 then
    form = op == "mod" and "$1 & ($2 - 1)"
      or ("($T)$1 >> %d"):format(math.floor(math.log(by.value, 2) + 0.5))
  elseif op == "shr" and node[1].low >= 0 and node[1].high < 1 << 32 and by.low >= 0
    and by.high < 32 then
    form = "(u32)$1 >> ($2 & 31)"
  end
  return (form:gsub("%$(.)", function(what)
    return what == "T" and M.working_type(node) or what == "N" and tostring(node[1].low >= 0)
      or self.value(node[tonumber(what)])
  end))
end

---@param given table<Node, string>? expressions for nodes that were computed elsewhere
---@return Body
function M.body(given)
  local self = setmetatable({ lines = {}, uses = 0 }, Body)
  self.value = graph.memoised(function(node)
    if node.op == "const" or LEAVES[node.op] then
      self.uses = self.uses | node.uses
      return LEAVES[node.op] or M.literal(node.value)
    elseif given and given[node] then
      return self:define(M.type_of(node), given[node])
    end
    for _, operand in ipairs(node) do
      self.value(operand)
    end
    return self:define(M.type_of(node), self:expression(node), node.input and node.input.name)
  end)
  return self
end

--- The function, which ends with these statements.
---@param signature string
---@param ... string
---@return string
function Body:close(signature, ...)
  local statements = table.concat(table.move({ ... }, 1, select("#", ...), #self.lines + 1,
    self.lines), "\n")
  signature = self.called and "__device__ __attribute__((noinline)) "
    .. signature:gsub("const Place &", "Place ") or "DEVICE " .. signature
  return ("%s {\n    using namespace traced;\n    %s\n}\n"):format(signature,
    (statements:gsub("\n", "\n    ")))
end

return M
