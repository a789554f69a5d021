-- Splits Lua text, which is known to be valid, into tokens.

---@class Token
---@field kind string "name", "literal", "eof", or else the keyword or the symbol itself
---@field text string
---@field gap string the spaces and comments before it
---@field line integer

local RESERVED = {}
for word in ([[and break do else elseif end false for function goto if in local nil not or repeat
  return then true until while ... .. :: << >> // == ~= <= >=]]):gmatch("%S+") do
  RESERVED[word] = true
end

--- The position after the long bracket that opens at `at`, if one does.
---@param text string
---@param at integer
---@return integer?
local function after_bracket(text, at)
  local level = text:match("^%[(=*)%[", at)
  return level and select(2, text:find("]" .. level .. "]", at, true)) + 1
end

---@param text string
---@param at integer
---@return integer
local function after_gap(text, at)
  at = text:match("^%s*()", at)
  if not text:find("^%-%-", at) then
    return at
  end
  return after_gap(text, after_bracket(text, at + 2) or text:match("^[^\n]*()", at))
end

--- The position after the string or the number that starts at `at`, if one does.
---@param text string
---@param at integer
---@return integer?
local function after_literal(text, at)
  local quote = text:match("^['\"]", at)
  if quote then
    repeat
      at = at + (text:sub(at, at) == "\\" and 2 or 1)
    until text:sub(at, at) == quote
    return at + 1
  elseif text:find("^%.?%d", at) then
    local signed = text:find("^0[xX]", at) and "^[pP][+-]" or "^[eE][+-]"
    while text:find("^[%w.]", at) do
      at = at + (text:find(signed, at) and 2 or 1)
    end
    return at
  end
  return after_bracket(text, at)
end

---@param text string
---@param at integer
---@return string kind
---@return integer after
local function scan(text, at)
  local word, after = text:match("^[%a_][%w_]*", at), after_literal(text, at)
  if at > #text then
    return "eof", at
  elseif word then
    return RESERVED[word] and word or "name", at + #word
  elseif after then
    return "literal", after
  end
  local symbol = text:sub(at, at + 2)
  while #symbol > 1 and not RESERVED[symbol] do
    symbol = symbol:sub(1, -2)
  end
  return symbol, at + #symbol
end

---@param text string whose lines end in "\n"
---@return Token[]
return function(text)
  local tokens, at, line = {}, 1, 1
  repeat
    local first = after_gap(text, at)
    local kind, after = scan(text, first)
    local token = { kind = kind, gap = text:sub(at, first - 1), text = text:sub(first, after - 1) }
    token.line = line + select(2, token.gap:gsub("\n", ""))
    at, line = after, token.line + select(2, token.text:gsub("\n", ""))
    tokens[#tokens + 1] = token
  until kind == "eof"
  return tokens
end
