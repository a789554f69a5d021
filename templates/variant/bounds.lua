-- Spells a mask over ranges of queries and keys, by interval arithmetic. All else, the head
-- included, has one value.

local BUDGETS = require("variant/budgets")
local costs = require("variant/costs")
local cuda = require("variant/cuda")
local graph = require("variant/graph")

-- The operations that intervals.cuh has, by the type of their result.
local RULES = {
  bool = { lt = "below", le = "at_most", eq = "equal", ["not"] = "negation", ["and"] = "both",
    ["or"] = "either", where = "choice" },
  int = { add = "sum", sub = "difference", mul = "product", min = "least", max = "greatest",
    abs = "size", where = "choice", idiv = "quotients", mod = "remainders", toint = "to_ints" },
  float = { add = "sum", sub = "difference", mul = "product", div = "ratio", min = "least",
    max = "greatest", abs = "size", neg = "opposite", where = "choice", floor = "floors",
    sqrt = "roots", exp = "rising<exponential>", log = "rising<logarithm>",
    tanh = "rising<fast_tanh>", exp2 = "rising<fast_exp2>", log2 = "rising<fast_log2>",
    log1p = "rising<log_1_plus>", erf = "rising<error_function>", sigmoid = "rising<sigmoid>",
    softplus = "rising<softplus>", atan = "rising<arctangent>", rint = "nearest",
    tofloat = "to_floats" },
}

--- A function that adds a condition's statements to `body`, and names its Verdict.
---@param body Body
---@param axes integer those that are ranges: graph.POSITION, or graph.KEY alone
---@return fun(condition: Node): string
return function(body, axes)
  local bounds

  local function varies(node)
    return node.uses & axes ~= 0
  end

  local function type_of(node)
    return node.type == "bool" and "Verdict" or ("Interval<%s>"):format(cuda.type_of(node))
  end

  -- Bounds are always inlined: the warps that judge tiles have too few registers for a call.
  -- Of a condition that is too costly, they follow a few joins, in search of cheaper parts.
  local bought, joins = {}, 0
  local function affords(condition)
    bought[#bought + 1] = condition
    if costs.of(bought) <= BUDGETS.bounds then
      return true
    end
    bought[#bought], joins = nil, joins + 1
    return joins <= BUDGETS.joins and varies(condition) and condition[1].type == "bool"
  end

  local function expression(node)
    local op, rule = node.op, RULES[node.type][node.op]
    if node.type == "bool" and not affords(node) then
      return "{true, false}"
    elseif not varies(node) then
      return ("{%s, %s}"):format(body.value(node), body.value(node))
    elseif op == "query" or op == "key" then
      return op == "query" and "{queries.low, queries.high}" or "{keys.low, keys.high}"
    elseif op == "block" then
      return "{place.least_block, place.most_block}"
    elseif not rule or node.wraps or (op == "idiv" or op == "mod") and varies(node[2]) then
      return node.type == "bool" and "{true, false}" or node.type == "float" and "unknown()"
        or ("{%s, %s}"):format(cuda.literal(node.low), cuda.literal(node.high))
    end
    local working, operands = cuda.working_type(node), {}
    for i, operand in ipairs(node) do
      local widened = operand.type == "int" and cuda.type_of(operand) ~= working
      operands[i] = (widened and "as<i64>(%s)" or "%s"):format(bounds(operand))
    end
    local call = ("%s(%s)"):format(rule, table.concat(operands, ", "))
    return node.type == "int" and working == "i64" and cuda.type_of(node) == "int"
      and ("as<int>(%s)"):format(call) or call
  end

  bounds = graph.memoised(function(node) return body:define(type_of(node), expression(node)) end)
  return bounds
end
