-- Says what a text that Lua cannot parse may have meant.

-- luacheck: read globals name_character

-- By the token that Lua stops at.
local HINTS = { ["!"] = "write `~=` for != and `not` for !", ["&"] = "write `and` for &&",
  ["|"] = "write `or` for ||", ["*"] = "write `^` for **", ["?"] = "write where(c, x, y)" }

---@param text string whose lines end in "\n"
---@param number integer
---@return string
local function line_of(text, number)
  local at = 1
  for _ = 2, number do
    at = text:match("\n()", at) or at
  end
  return text:match("^[^\n]*", at)
end

---@param text string whose lines end in "\n"
---@param why string Lua's message
---@return string
return function(text, why)
  local place, number = why:match("^(.-:(%d+): )")
  local byte, token = why:match("near '<\\(%d+)>'$"), why:match("near '(.)'$")
  if why:find("overflow") then
    return why:gsub(" near .*", "") .. "; split the expression with `local`"
  elseif text:find("^[%w_./~-]+$") then
    return ("'%.99s' is not Lua text; give the text itself, or in Python a path that ends in .lua")
      :format(text)
  elseif byte and place then
    local line = line_of(text, math.tointeger(number))
    local at = line:find(string.char(math.tointeger(byte)), 1, true) or 1
    return ("%sthere is %s outside a string; retype it"):format(place, name_character(line:sub(at)))
  end
  return HINTS[token] and why .. "; " .. HINTS[token] or why
end
