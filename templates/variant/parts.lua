-- A variant's text may hold several variants, between lines of `%%`. They apply in order.

local MOST_PARTS = 8

---@class Source a text to trace
---@field text string
---@field name string what errors call it
---@field prefix string of its inputs' names
---@field names table<string, any>? what it sees besides the library
---@field continues boolean? it shares the limit on operations with the source before it

--- The parts, or nil and what is wrong.
---@param text string
---@param name string
---@return Source[]?
---@return string?
return function(text, name)
  local lines = text:gsub("^\xef\xbb\xbf", ""):gsub("\r\n?", "\n") .. "\n"
  -- Such a line is valid Lua only within a long comment or string, and divides nothing there.
  if not lines:find("\n%%\n", 1, true) or load(" " .. lines, name, "t", {}) then
    return { { text = text, name = name, prefix = "" } }
  end
  local parts = {}
  for part in (lines .. "%%\n"):gmatch("(.-\n)%%%%\n") do
    parts[#parts + 1] = { text = part, name = ("%s, part %d"):format(name, #parts + 1),
      prefix = "", continues = #parts > 0 }
  end
  if #parts > MOST_PARTS then
    return nil, ("%s has %d parts; allowed: %d"):format(name, #parts, MOST_PARTS)
  end
  return parts
end
