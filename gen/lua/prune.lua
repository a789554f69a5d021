-- Leaves out of a rendered source what it does not use:
--
-- * A statement `if constexpr (FLAG) ...;` on a line of its own, where FLAG is false at file scope.
-- * A DEVICE function, or a struct that has one, whose name occurs nowhere in the code that stays.
--   Names alone decide, so overloads and specialisations stay or go together.
--
-- Where a $(...) gives several lines, they stay or go as one. Every plan waits for this, so it
-- searches the whole code, and not line by line. There, \1 marks the start of each Line.

---@class Line
---@field file string
---@field number integer
---@field text string

---@class Definition
---@field name string? none if it stays in any case
---@field parent Definition?
---@field first integer its place in the code
---@field last integer
---@field code string[] without the definitions within it
---@field used boolean?

--- The end of the declaration or definition that starts at `at`.
---@param code string
---@param at integer
---@return integer
local function statement_end(code, at)
  local stop = code:match("^#[^\n]*()", at)
  while not stop do
    local bracket, from = code:match("^[^({;]*(.?)()", at)
    at = code:match("^%b()()", from - 1) or code:match("^%b{};?()", from - 1)
    stop = not at and from or bracket == "{" and code:find("^ *\n", at) and at
  end
  return stop - 1
end

--- Appends the definitions that lie directly in a scope, and theirs, to `found`.
---@param code string
---@param scope Definition
---@param at integer where its body starts
---@param found Definition[]
---@return boolean whether there is a function among them
local function find_definitions(code, scope, at, found)
  local has_function = false
  while true do
    local first = code:match("^[%s\1]*()", at)
    if first > scope.last or scope.parent and code:find("^}", first) then
      return has_function
    end
    local last = statement_end(code, first)
    local head = code:match("^template %b<>[%s\1]*()", first) or first
    local struct, body = code:match("^struct ([%w_]+)[^{;]*{()", head)
    local name = struct or code:match("^DEVICE [^(]-%f[%w_]([%w_]+)%(", head)
    local whole_lines = code:sub(at, first - 1):find("\1 *$") and code:find("^ *\n\1", last + 1)
    if name and whole_lines then
      local definition = { parent = scope, first = first, last = last,
        code = { code:sub(first, body and body - 1 or last) } }
      found[#found + 1] = definition
      local optional = not struct or find_definitions(code, definition, body, found)
      definition.name = optional and name or nil
      has_function = has_function or not struct
    else
      scope.code[#scope.code + 1] = code:sub(first, last)
    end
    at = last + 1
  end
end

--- Calls drop(first, last) with the place of each definition that is not used.
---@param code string
---@param drop fun(first: integer, last: integer)
local function drop_unused(code, drop)
  local definitions = { { first = 1, last = #code, code = {} } }
  find_definitions(code, definitions[1], 1, definitions)
  local mentioned = { operator = true } -- which is called without its name
  repeat
    local changed = false
    for i = #definitions, 1, -1 do -- users mostly follow what they use
      local d = definitions[i]
      if not d.used and (not d.name or mentioned[d.name]) and (not d.parent or d.parent.used) then
        d.used, changed = true, true
        for word in table.concat(d.code, " "):gmatch("[%w_]+") do
          mentioned[word] = true
        end
      end
    end
  until not changed
  for _, d in ipairs(definitions) do
    if not d.used then
      drop(d.first, d.last)
    end
  end
end

--- Calls drop(first, last) for each statement that is never reached, and blanks it out.
---@param code string
---@param drop fun(first: integer, last: integer)
---@return string
local function drop_unreached(code, drop)
  local is_false = {}
  for declaration in code:gmatch("\1constexpr bool([^;]*;)") do
    for flag in declaration:gmatch(" ([%w_]+) = false[,;]") do
      is_false[flag] = true
    end
  end
  return (code:gsub("()if constexpr %(([%w_]+)%) [^;{}\n]*;()", function(first, flag, after)
    if is_false[flag] and code:sub(math.max(first - 200, 1), first - 1):find("[;{}][%s\1]*\1 *$")
      and code:find("^ *\n\1", after) and not code:find("^[%s\1]*else", after) then
      drop(first, after - 1)
      return (" "):rep(after - first)
    end
  end))
end

--- The lines that stay. A comment goes with what it stands on, or with the last code of its file.
---@param lines Line[]
---@return Line[]
return function(lines)
  local texts, starts, dropped, loses, keeps = {}, {}, {}, {}, {}
  for i = 1, #lines do
    texts[i] = lines[i].text
  end
  local code = ("\1%s\n\1"):format(table.concat(texts, "\n\1"))
  code = code:gsub('"[^"\n]*"', ""):gsub("//[^\n]*", "")
  for at in code:gmatch("()\1[^\1]*") do
    starts[#starts + 1] = at
  end

  local function drop(first, last)
    local i, above = 1, #starts
    while above - i > 1 do
      local middle = (i + above) // 2
      if starts[middle] < first then
        i = middle
      else
        above = middle
      end
    end
    loses[lines[i].file] = true
    while i > 1 and lines[i - 1].file == lines[i].file and texts[i - 1]:find("^ *//[^\n]*$") do
      i = i - 1
    end
    while starts[i] < last do
      dropped[i], i = true, i + 1
    end
  end
  drop_unused(drop_unreached(code, drop), drop)

  for i = 1, #lines do
    local file = lines[i].file
    keeps[file] = keeps[file] or not loses[file] or not dropped[i] and texts[i]:find("^ *[^ /]")
  end
  local kept, previous = {}, nil
  for i = 1, #lines do
    if not dropped[i] and keeps[lines[i].file] and (texts[i] ~= "" or previous ~= "") then
      kept[#kept + 1], previous = lines[i], texts[i]
    end
  end
  return kept
end
