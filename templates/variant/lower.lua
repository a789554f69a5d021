-- Rearranges a score's expression to cost few instructions for each element of a fragment.
--
-- Factors that are the same for all elements are multiplied first, and divisors are inverted.
-- Products fuse into sums here and nowhere else, so that all passes round alike. A position that
-- becomes a float is converted once, at the fragment's base, and then stepped by constants.
-- Conditions and indices that do not depend on the score stay as they were written, ties and all.
--
-- This adds the float operations fma, reciprocal and root, and the leaves dot, scale, base_query,
-- base_key and step.

local graph = require("variant/graph")

local VARYING = graph.SCORE | graph.POSITION

---@class Product
---@field factor Node? the same for all elements
---@field rest Node? nil stands for 1, in both
---@field base Node? with `step`: the two terms of `rest`
---@field step Node?

---@param g Graph
---@return fun(node: Node): Node
return function(g)
  local function f(op, ...) return g:make(op, "float", ...) end
  local one = g:const(1.0)

  local function times(a, b)
    if not a or not b then
      return a or b
    elseif a.op == "reciprocal" and a[1] == b or b.op == "reciprocal" and b[1] == a then
      return nil
    end
    return f("mul", a, b)
  end

  ---@param p Product
  local function value(p)
    if p.factor and p.step then
      return f("fma", p.factor, p.step, f("mul", p.factor, p.base))
    end
    return times(p.factor, p.rest) or one
  end

  local function negative(p)
    if p.factor or not p.rest or p.rest.op ~= "mul" then
      return { factor = f("neg", p.factor or one), rest = p.rest, base = p.base, step = p.step }
    end
    return { rest = f("mul", f("neg", p.rest[1]), p.rest[2]) }
  end

  local function sum(a, b)
    if b.op == "mul" and (a.op ~= "mul" or a.uses & VARYING == 0) then
      a, b = b, a
    end
    return a.op == "mul" and f("fma", a[1], a[2], b) or f("add", a, b)
  end

  local function whole(node)
    return { [node.uses & VARYING == 0 and "factor" or "rest"] = node ~= one and node or nil }
  end

  local at_base
  at_base = graph.memoised(function(node)
    if node.op == "query" or node.op == "key" then
      return g:variable("base_" .. node.op)
    end
    return node.uses & graph.POSITION == 0 and node or g:remake(node, at_base)
  end)

  local product
  local function lowered(node) return value(product(node)) end

  ---@param n Node an integer
  ---@return Product
  local function converted(n)
    if n.form.affine and (n.form.q ~= 0 or n.form.k ~= 0) then
      local base = f("tofloat", at_base(n))
      local step = g:variable("step", ("%d * dq + %d * dk"):format(n.form.q, n.form.k))
      return { rest = f("add", base, step), base = base, step = step }
    elseif n.op == "abs" and not n.wraps then
      return whole(f("abs", lowered(f("tofloat", n[1]))))
    elseif n.op == "sub" and n[1].value == 0 and n[1].op == "const" and not n.wraps then
      return negative(product(f("tofloat", n[2])))
    end
    return whole(f("tofloat", n))
  end

  local function operand(node)
    return node.type ~= "float" and node.uses & graph.SCORE == 0 and node or lowered(node)
  end

  product = graph.memoised(function(node)
    local op, a, b = node.op, node[1], node[2]
    if op == "score" then
      return { factor = g:variable("scale"), rest = g:variable("dot") }
    elseif (op == "floor" or op == "rint") and node.uses & graph.SCORE == 0 then
      return whole(node)
    elseif op == "tofloat" and node.uses & graph.SCORE == 0 then
      return converted(a)
    elseif op == "sqrt" then
      return whole(f("root", lowered(a)))
    elseif op == "neg" then
      return negative(product(a))
    elseif node.type == "float" and (op == "add" or op == "sub") then
      return whole(sum(lowered(a), value(op == "sub" and negative(product(b)) or product(b))))
    elseif node.type == "float" and (op == "mul" or op == "div") then
      local x, y = product(a), op == "mul" and product(b) or whole(f("reciprocal", lowered(b)))
      local only = not x.rest and y or not y.rest and x or {}
      return { factor = times(x.factor, y.factor), rest = times(x.rest, y.rest), base = only.base,
        step = only.step }
    end
    return whole(g:remake(node, operand))
  end)
  return lowered
end
