-- From a problem's features and variant to one graph, and from that to CUDA or to JSON.

local BUILTINS = require("variant/builtins")
local derive = require("variant/derive")
local functions = require("variant/functions")
local graph = require("variant/graph")
local json = require("json")
local sandbox = require("variant/sandbox")

local MOST_NODES = 5000 -- with the derivatives

---@class Formula
---@field graph Graph
---@field inputs Input[]
---@field score Node? nil if scores stay as they are
---@field slope Node? its derivative by the score
---@field gradients { read: Node, derivative: Node }[] and by the elements that want one
---@field mask Node?
---@field mapped boolean

local M = {}

---@param mask Node
---@return boolean
local function needs_map(mask)
  for _, node in ipairs(graph.needed({ mask })) do
    if node.op == "read" and node.uses & graph.POSITION ~= 0 then
      return true
    end
  end
  return false
end

---@param spec Spec
---@return table[]
local function sources_of(spec)
  local sources = {}
  for _, builtin in ipairs(BUILTINS) do
    sources[#sources + 1] = spec.features[builtin.feature] and { text = builtin.text,
      name = builtin.feature, prefix = ".", names = { spec = spec }, unmapped = builtin.unmapped }
      or nil
  end
  sources[#sources + 1] = spec.variant_text
    and { text = spec.variant_text, name = spec.variant_name, prefix = "" }
  return sources
end

--- Adds the derivatives, unless they are too large.
---@param formula Formula
---@param spec Spec
---@return boolean
local function differentiate(formula, spec)
  local g = formula.graph
  formula.slope = derive(g, formula.score, g:variable("score")) or g:const(0.0)
  for _, node in ipairs(graph.needed({ formula.score })) do
    local derivative = node.op == "read" and node.input.gradient and derive(g, formula.score, node)
    if derivative and spec.pass == "backward" then
      table.insert(formula.gradients, { read = node, derivative = derivative })
    end
    if #g.nodes > MOST_NODES then
      return false
    end
  end
  return true
end

---@param spec Spec
---@return Formula?
---@return string?
local function formula_of(spec)
  local g = graph.new()
  local formula = { graph = g, inputs = {}, gradients = {}, mapped = false }
  local score = g:variable("score")
  for _, source in ipairs(sources_of(spec)) do
    local traced, why = sandbox(g, formula.inputs, source, score)
    if not traced then
      return nil, why
    end
    score = traced.score or score
    if traced.mask then
      formula.mask = formula.mask and g:make("and", "bool", formula.mask, traced.mask)
        or traced.mask
      formula.mapped = formula.mapped or not source.unmapped and needs_map(traced.mask)
    end
  end
  formula.score = score.op ~= "score" and score or nil
  if formula.score and not differentiate(formula, spec) then
    return nil, ("%s: the derivatives have more than %d operations; read fewer elements that have "
      .. "a gradient"):format(spec.variant_name, MOST_NODES)
  end
  return formula
end

---@param spec Spec
---@return Variant?
---@return string? what is wrong with it
function M.compile(spec)
  local formula, why = formula_of(spec)
  if not formula then
    return nil, why
  end
  local uses = formula.mask and formula.mask.uses or 0
  return {
    scored = formula.score ~= nil,
    sloped = formula.score ~= nil and formula.slope ~= formula.graph:const(1.0),
    masked = formula.mask ~= nil,
    mapped = formula.mapped,
    by_batch = uses & graph.BATCH ~= 0,
    by_head = uses & graph.HEAD ~= 0,
    gradients = formula.gradients[1] ~= nil,
    inputs = formula.inputs[1] and formula.inputs,
    code = functions(formula),
  }
end

--- The graph as autotune/formula.c reads it. The mask's nodes come first.
---@param spec Spec
---@return string?
---@return string? what is wrong with it
function M.formula(spec)
  local formula, why = formula_of(spec)
  if not formula then
    return nil, why
  end
  local g = formula.graph
  local roots = { formula.mask or g:const(true), formula.score or g:variable("score"),
    formula.slope or g:const(1.0) }
  for _, gradient in ipairs(formula.gradients) do
    table.move({ gradient.read, gradient.derivative }, 1, 2, #roots + 1, roots)
  end
  local nodes, places = {}, {}
  local function places_of(list)
    local result = {}
    for i, node in ipairs(list) do
      result[i] = places[node]
    end
    return result[1] and result
  end
  for i, input in ipairs(formula.inputs) do
    places[input] = i - 1
  end
  for i, node in ipairs(graph.needed(roots)) do
    local value = node.value
    places[node] = i - 1
    nodes[i] = { op = node.op, real = node.type == "float", operands = places_of(node),
      input = places[node.input], -- a constant goes as its bits
      bits = math.type(value) == "float" and string.unpack("j", string.pack("d", value))
        or value == true and 1 or value or 0 }
  end
  return json({ nodes = nodes, roots = places_of(roots) })
end

return M
