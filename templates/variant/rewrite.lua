-- Rewrites the Lua that metamethods cannot trace into calls of hooks.lua's functions, leaving every
-- token on its line:
--
--   a < b       __.lt(a, b)                       if a then     if __.test(a) then
--   a and b     __.both(a, function() return b end)             (likewise or, while, until)
--   not a       __.negate(a)                      for i = a, b  for i = __.limit(a), __.limit(b)
--   t[i]        __.get(t, i)                      t[i] = x      __.write() t[__.key(i)] = x
--
-- Tail calls are undone too, since they would lose the line of an error, and each function goes to
-- __.takes with the names of its parameters.

local tokens_of = require("variant/tokens")

-- Lua's priorities, on the left and on the right.
local BINARY = {
  ["or"] = { 1, 1, hook = "either", lazy = true },
  ["and"] = { 2, 2, hook = "both", lazy = true },
  ["<"] = { 3, 3, hook = "lt" }, ["<="] = { 3, 3, hook = "le" }, ["=="] = { 3, 3, hook = "eq" },
  [">"] = { 3, 3, hook = "gt" }, [">="] = { 3, 3, hook = "ge" }, ["~="] = { 3, 3, hook = "ne" },
  ["|"] = { 4, 4 }, ["~"] = { 5, 5 }, ["&"] = { 6, 6 }, ["<<"] = { 7, 7 }, [">>"] = { 7, 7 },
  [".."] = { 9, 8, hook = "join" }, ["+"] = { 10, 10 }, ["-"] = { 10, 10 },
  ["*"] = { 11, 11 }, ["/"] = { 11, 11 }, ["//"] = { 11, 11 }, ["%"] = { 11, 11 },
  ["^"] = { 14, 13 },
}
local UNARY, UNARY_PRIORITY = { ["not"] = true, ["-"] = true, ["~"] = true, ["#"] = true }, 12
local ENDS_BLOCK = { eof = true, ["end"] = true, ["else"] = true, ["elseif"] = true,
  ["until"] = true }

---@class Scope
---@field outer Scope? within the same function
---@field names table<string, boolean>
---@field vararg boolean

---@class Parser
---@field tokens Token[]
---@field at integer
---@field scope Scope
---@field top Scope around the whole text
---@field name string
local P = {}
P.__index = P

function P:kind(ahead)
  return self.tokens[self.at + (ahead or 0)].kind
end

function P:refuse(token, why)
  error(("%s:%d: %s"):format(self.name, token.line, why), 0)
end

function P:take()
  local token = self.tokens[self.at]
  if token.kind == "name" and (token.text:find("^__") or token.text == "_ENV") then
    self:refuse(token, ("the name '%.40s' is reserved; choose another"):format(token.text))
  end
  self.at = self.at + 1
  return token
end

function P:accept(kind)
  return self:kind() == kind and self:take()
end

--- Puts text around the tokens from `first` to the last that was taken.
function P:wrap(first, before, after)
  local opening, closing = self.tokens[first], self.tokens[self.at - 1]
  opening.text = " " .. before .. opening.text
  closing.text = closing.text .. after .. " "
end

function P:is_local(name)
  local scope = self.scope
  while scope and not scope.names[name] do
    scope = scope.outer
  end
  return scope ~= nil
end

function P:hooked(hook)
  local first = self.at
  self:expression()
  self:wrap(first, "__." .. hook .. "((", "))")
end

function P:list()
  repeat
    self:expression()
  until not self:accept(",")
end

function P:constructor()
  while not self:accept("}") do
    if self:accept("[") then
      self:hooked("key")
      self.at = self.at + 2
    elseif self:kind(1) == "=" then
      self.at = self.at + 2
    end
    self:expression()
    local _ = self:accept(",") or self:accept(";")
  end
end

---@param parameters string[]? those that it has without naming them
---@return string the arguments of __.takes that follow the function
function P:function_body(parameters)
  local outer, scope = self.scope, { names = {}, vararg = false }
  parameters = parameters or {}
  repeat
    local token = self:take()
    if token.kind == "name" or token.kind == "..." then
      parameters[#parameters + 1] = token.text
    end
    scope.names[token.text], scope.vararg = true, scope.vararg or token.kind == "..."
  until token.kind == ")"
  self.scope = scope
  self:block()
  self:take()
  self.scope = outer
  return (', "%s")'):format(table.concat(parameters, " "))
end

--- A name or a bracket, with its fields and calls.
---@param starts_statement boolean? it may be assigned to
---@return boolean whether it ends in a call
function P:suffixed(starts_statement)
  local first, called = self.at, false
  if self:take().kind == "(" then
    self:expression()
    self:take()
  end
  while true do
    local kind, start = self:kind(), self.at
    if kind == "." or kind == ":" then
      self.at, called = self.at + 2, false
    elseif self:accept("[") then
      self:expression()
      if starts_statement and (self:kind(1) == "=" or self:kind(1) == ",") then
        self:wrap(start + 1, "__.key((", "))")
        self:take()
      else
        self.tokens[start].text, self:take().text = ", (", ")"
        self:wrap(first, "__.get(", ")")
      end
      called = false
    elseif kind == "(" or kind == "{" or kind == "literal"
      and self.tokens[start].text:find("^[\"'[]") then
      self:take()
      if kind == "{" then
        self:constructor()
      elseif kind == "(" and not self:accept(")") then
        self:list()
        self:take()
      end
      called = true
    else
      return called
    end
  end
end

function P:operand()
  local first, kind = self.at, self:kind()
  if kind == "name" or kind == "(" then
    return self:suffixed()
  end
  local token = self:take()
  if UNARY[kind] then
    self:expression(UNARY_PRIORITY)
    if kind == "not" then
      token.text = ""
      self:wrap(first, "__.negate((", "))")
    end
  elseif kind == "{" then
    self:constructor()
  elseif kind == "function" then
    self:wrap(first, "__.takes(", self:function_body())
  end
end

---@param limit integer? stop at an operator that binds no tighter
function P:expression(limit)
  local first = self.at
  self:operand()
  while BINARY[self:kind()] and BINARY[self:kind()][1] > (limit or 0) do
    local token = self:take()
    local operator, dots = BINARY[token.kind], self.scope.vararg and "..." or ""
    self:expression(operator[2])
    if operator.hook then
      token.text = operator.lazy and (", function(%s) return ("):format(dots) or ", ("
      self:wrap(first, "__." .. operator.hook .. "(",
        not operator.lazy and "))" or self.scope.vararg and ") end, ...)" or ") end)")
    end
  end
end

---@param names table<string, boolean>? that it declares
---@param then_test boolean? `until` and a condition follow, in the same scope
function P:block(names, then_test)
  local outer = self.scope
  self.scope = { outer = outer, names = names or {}, vararg = outer.vararg }
  while not ENDS_BLOCK[self:kind()] do
    self:statement()
  end
  if then_test then
    self:take()
    self:hooked("test")
  end
  self.scope = outer
end

function P:local_statement()
  local is_function, names = self:accept("function"), {}
  repeat
    local token = self:take()
    if self.scope.outer == self.top and (token.text == "score" or token.text == "mask") then
      self:refuse(token, ("a local '%s' would never be used; write `function %s(...)`, or choose "
        .. "another name"):format(token.text, token.text))
    end
    names[#names + 1] = token.text
    if self:accept("<") then
      self.at = self.at + 2
    end
  until not self:accept(",")
  if is_function then
    self:wrap(self.at, "", ";__.takes(" .. names[1] .. self:function_body() .. ";")
  elseif self:accept("=") then
    self:list()
  end
  for _, name in ipairs(names) do
    self.scope.names[name] = true
  end
end

function P:for_statement()
  local names = {}
  repeat
    names[self:take().text] = true
  until not self:accept(",")
  if self:take().kind == "=" then
    repeat
      self:hooked("limit")
    until not self:accept(",")
  else
    self:list()
  end
  self:take()
  self:block(names)
  self:take()
end

--- A call or an assignment. One that can outlive the function announces itself.
function P:plain_statement()
  local first, escapes = self.at, false
  repeat
    local start, name = self.at, self.tokens[self.at].text
    if self:suffixed(true) then
      return self:wrap(first, ";", "")
    end
    escapes = escapes or self.at > start + 1 or not self:is_local(name)
  until not self:accept(",")
  self:take()
  self:list()
  self:wrap(first, escapes and ";__.write();" or ";", "")
end

function P:statement()
  local first, kind = self.at, self:kind()
  if kind == "name" or kind == "(" then
    return self:plain_statement()
  end
  self:take()
  if kind == "if" or kind == "while" then
    repeat
      self:hooked("test")
      self:take()
      self:block()
    until not self:accept("elseif")
    if self:accept("else") then
      self:block()
    end
    self:take()
  elseif kind == "do" then
    self:block()
    self:take()
  elseif kind == "repeat" then
    self:block(nil, true)
  elseif kind == "for" then
    self:for_statement()
  elseif kind == "local" then
    self:local_statement()
  elseif kind == "function" then
    local name = ""
    while self:kind() ~= "(" do
      name = name .. self:take().text
    end
    local rest = self:function_body(name:find(":") and { "self" })
    self:wrap(first, ";__.write();", ";__.takes(" .. name:gsub(":", ".") .. rest .. ";")
  elseif kind == "return" and not ENDS_BLOCK[self:kind()] and self:kind() ~= ";" then
    self:list()
    self:wrap(first + 1, "__.pass(", ")")
  elseif kind == "goto" or kind == "::" then
    self.at = self.at + (kind == "goto" and 1 or 2)
  end
end

---@param text string valid Lua, whose lines end in "\n"
---@param name string what errors call it
---@return string
return function(text, name)
  local top = { names = {}, vararg = true }
  local parser = setmetatable({ tokens = tokens_of(text), at = 1, scope = top, top = top,
    name = name }, P)
  parser:block()
  local parts = {}
  for i, token in ipairs(parser.tokens) do
    parts[i] = token.gap .. token.text
  end
  return table.concat(parts)
end
