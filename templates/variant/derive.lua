-- Derivatives, by the chain rule from the leaves up.

local graph = require("variant/graph")

---@class Derivative
---@field value Node
---@field live Node? where this is false it is zero, whatever `value` has become; nil: nowhere

--- The derivative of `root` by the node `by`, or nil if that is zero.
---@param g Graph
---@param root Node
---@param by Node
---@return Node?
return function(g, root, by)
  local zero, one = g:const(0.0), g:const(1.0)
  local function f(op, ...) return g:make(op, "float", ...) end
  local function test(op, ...) return g:make(op, "bool", ...) end
  local function below(a, b) return test("lt", a, b) end

  -- These take Derivatives. A choice's zero is applied last, so no infinite factor makes it NaN.
  local function settled(d) return d.live and f("where", d.live, d.value, zero) or d.value end
  local function like(d, value) return { value = value, live = d.live } end
  local function minus(d) return d and like(d, f("neg", d.value)) end
  local function times(d, x) return d and like(d, d.value == one and x or f("mul", d.value, x)) end
  local function over(d, x) return d and like(d, f("div", d.value, x)) end
  local function plus(a, b)
    if not a or not b then
      return a or b
    elseif a.live == b.live then
      return like(a, f("add", a.value, b.value))
    end
    return { value = f("add", settled(a), settled(b)),
      live = a.live and b.live and test("or", a.live, b.live) }
  end
  local function choose(condition, a, b)
    if not a or not b then
      local d, taken = a or b, a and condition or test("not", condition)
      return d and { value = d.value, live = d.live and test("and", taken, d.live) or taken }
    end
    local always = g:const(true)
    return { value = a.value == b.value and a.value or f("where", condition, a.value, b.value),
      live = (a.live or b.live) and test("where", condition, a.live or always, b.live or always) }
  end

  -- Each takes the node, its operands a and b, and their derivatives, of which one is not nil.
  local rules = {
    add = function(_, _, _, da, db) return plus(da, db) end,
    sub = function(_, _, _, da, db) return plus(da, minus(db)) end,
    mul = function(_, a, b, da, db) return plus(times(da, b), times(db, a)) end,
    div = function(x, _, b, da, db) return over(plus(da, minus(times(db, x))), b) end,
    neg = function(_, _, _, da) return minus(da) end,
    min = function(_, a, b, da, db) return choose(below(b, a), db, da) end,
    max = function(_, a, b, da, db) return choose(below(a, b), db, da) end,
    exp = function(x, _, _, da) return times(da, x) end,
    log = function(_, a, _, da) return over(da, a) end,
    exp2 = function(x, _, _, da) return times(da, f("mul", x, g:const(math.log(2)))) end,
    log2 = function(_, a, _, da) return over(da, f("mul", a, g:const(math.log(2)))) end,
    log1p = function(_, a, _, da) return over(da, f("add", one, a)) end,
    sigmoid = function(x, _, _, da) return times(da, f("mul", x, f("sub", one, x))) end,
    softplus = function(_, a, _, da) return times(da, f("sigmoid", a)) end,
    atan = function(_, a, _, da) return over(da, f("add", one, f("mul", a, a))) end,
    sqrt = function(x, _, _, da) return over(times(da, g:const(0.5)), x) end,
    tanh = function(x, _, _, da) return times(da, f("sub", one, f("mul", x, x))) end,
    sin = function(_, a, _, da) return times(da, f("cos", a)) end,
    cos = function(_, a, _, da) return minus(times(da, f("sin", a))) end,
  }
  function rules.where(x, a, b, da, db)
    local hidden = x == root and g:const(-math.huge) -- which has no weight, so any slope will do
    return a == hidden and db or b == hidden and da or choose(x[1], da, db)
  end
  function rules.abs(_, a, _, da)
    return choose(below(a, zero), minus(da), choose(below(zero, a), da, nil))
  end
  function rules.erf(_, a, _, da)
    return times(times(da, f("exp", f("neg", f("mul", a, a)))), g:const(2 / math.sqrt(math.pi)))
  end
  function rules.pow(x, a, b, da, db)
    local flat = test("eq", x, zero) -- where log(a) may be infinite
    return plus(da and times(da, f("mul", b, f("pow", a, f("sub", b, one)))),
      db and times(db, f("where", flat, zero, f("mul", x, f("log", a)))))
  end

  local derivative
  derivative = graph.memoised(function(node)
    if node == by then
      return { value = one }
    elseif node.type ~= "float" or not rules[node.op] then
      return nil
    end
    local a, b = node[node.op == "where" and 2 or 1], node[node.op == "where" and 3 or 2]
    local da, db = derivative(a), b and derivative(b)
    if not da and not db then
      return nil
    end
    return rules[node.op](node, a, b, da, db)
  end)
  return derivative(root) and settled(derivative(root))
end
