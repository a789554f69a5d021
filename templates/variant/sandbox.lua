-- Runs a variant's text and traces its functions. It sees only what library.lua and
-- declarations.lua offer, which includes no pcall, no metatables and nothing for strings.

-- luacheck: read globals confine

local add_declarations = require("variant/declarations")
local explain_syntax = require("variant/syntax")
local fault_in_signature = require("variant/signatures")
local hooks_of = require("variant/hooks")
local library_of = require("variant/library")
local rewrite = require("variant/rewrite")
local values_of = require("variant/values")

local MOST_NODES = 1000
local CHUNK = "<variant>" -- Lua would shorten a long name
local find, format = string.find, string.format

--- "<variant>:12: " for the innermost call that the variant has made, if there is one.
---@return string?
local function current_line()
  for level = 2, 200 do
    local _, position = pcall(error, "", level)
    if find(position, CHUNK, 1, true) == 1 then
      return position
    end
  end
end

--- Puts the variant's line in place of the one that an error came with.
---@param message string
---@return string
local function locate(message)
  if find(message, CHUNK, 1, true) == 1 then
    return message
  end
  return (current_line() or CHUNK .. ": ") .. string.gsub(message, "^[%w/_]+%.lua:%d+: ", "")
end

--- A control character, in a form that does nothing to a terminal.
local function escaped(byte)
  return format("\\u{%X}", string.byte(byte))
end

local function fail(message)
  error(message, 0)
end

-- Lua itself would drop further arguments without a word.
local MOST_ARGUMENTS = { int = 2, float = 2, tensor = 4, where = 3, clamp = 3, log = 2,
  sigmoid = 1, logsigmoid = 1 }

---@param names table<string, any>
local function limit_arguments(names)
  for name, most in pairs(MOST_ARGUMENTS) do
    local call = names[name]
    names[name] = call and function(...)
      if select("#", ...) > most then
        fail(format("%s is given %d arguments, and takes at most %d", name, select("#", ...), most))
      end
      return call(...)
    end
  end
end

---@class Defined
---@field call function
---@field line string

---@param names table<string, any>
---@param functions table<string, Defined> gets score and mask
---@return table
local function environment(names, functions)
  local function undefined(what)
    return function(_, key)
      return what == "" and (names[key] or functions[key] and functions[key].call)
        or fail(format("'%s%.40s' is not defined; declare it with `local`, or see the list in "
          .. "docs/variants.md", what, key))
    end
  end
  setmetatable(names.math, { __index = undefined("math.") })
  return setmetatable({}, {
    __index = undefined(""),
    __newindex = function(_, key, value)
      if key ~= "score" and key ~= "mask" then
        fail(format("the only globals are the functions score and mask; write `local` before "
          .. "'%.40s'", key))
      elseif type(value) ~= "function" or functions[key] then
        fail(format("'%s' must be a function, defined once; for a value, use a local", key))
      end
      functions[key] = { call = value, line = current_line() }
    end,
  })
end

---@param text string
---@param env table
---@return function
local function load_rewritten(text, env)
  text = text:gsub("^\xef\xbb\xbf", ""):gsub("\r\n?", "\n")
  local chunk, why = load(" " .. text, "=" .. CHUNK, "t", env) -- or an escape code means bytecode
  if chunk then
    chunk, why = load(rewrite(text, CHUNK), "=" .. CHUNK, "t", env)
  end
  return chunk or fail(explain_syntax(text, why))
end

---@class Traced
---@field score Node?
---@field mask Node?

---@param v Values
---@param chunk function
---@param functions table<string, Defined>
---@param parameters table<function, string>
---@param score Node
---@return Traced
local function trace(v, chunk, functions, parameters, score)
  local g, traced = v.graph, {}
  if chunk() ~= nil or not next(functions) then
    fail("define `function score(s, b, h, q, k)`, `function mask(b, h, q, k)` or both, and return "
      .. "nothing")
  end
  local at = {}
  for i, name in ipairs { "batch", "head", "query", "key" } do
    at[i] = v:of(g:variable(name))
  end
  local function result_of(name, convert, ...)
    local fault = fault_in_signature(name, parameters[functions[name].call] or "...")
    if fault then
      fail(functions[name].line .. fault)
    end
    local results = table.pack(functions[name].call(...))
    local function complain(why)
      fail(format("%sin what %s returns: %s", functions[name].line, name, why))
    end
    if results.n ~= 1 then
      complain(format("expected one value, but got %d; end it with `return x`", results.n))
    end
    v.fail = complain
    traced[name] = convert(v, results[1])
    v.fail = fail
  end
  if functions.score then
    result_of("score", function(_, x) return v:real(v:number(x)) end, v:of(score), table.unpack(at))
  end
  if functions.mask then
    result_of("mask", v.condition, table.unpack(at))
  end
  return traced
end

--- Traces a text's functions, or gives nil and what is wrong with it.
---@param graph Graph
---@param inputs Input[] gets what it declares
---@param source Source
---@param score Node what its score function is given
---@return Traced?
---@return string?
return function(graph, inputs, source, score)
  local v, functions = values_of(graph, fail), {}
  local hooks = hooks_of(v)
  local names = library_of(v, hooks)
  add_declarations(v, inputs, source.prefix, names)
  limit_arguments(names)
  limit_arguments(names.math)
  names.__ = hooks
  for name, value in pairs(source.names or {}) do
    names[name] = value
  end
  graph.inherited = source.continues and graph.inherited or #graph.nodes
  graph.limit = graph.inherited + MOST_NODES
  function graph.too_large()
    fail(format("the expression has more than %d operations; put a long table in a tensor",
      MOST_NODES))
  end

  local strings = getmetatable("")
  local ok, result = xpcall(function()
    local chunk = load_rewritten(source.text, environment(names, functions))
    function strings.__index() fail("strings have no methods in a variant; join them with `..`") end
    confine(true)
    return trace(v, chunk, functions, hooks.parameters, score)
  end, locate)
  confine(false)
  strings.__index, graph.limit = string, math.huge
  if ok then
    return result
  end
  local message = locate(result):gsub("not enough memory", "it needs too much memory")
  message = message:gsub("\xc2([\x80-\x9f])", escaped):gsub("%c", escaped)
  return nil, source.name .. message:sub(#CHUNK + 1)
end
