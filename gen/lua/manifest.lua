-- Reads manifests: Lua texts that call kernels { key = value, ... }. A value may be a list, and the
-- call then stands for every combination. The keys are the command's flags. A usage log also
-- calls planned { ... }, which takes the same.

-- luacheck: read globals escape
local json = require("json")

local M = {}

local MOST_PROBLEMS = 100000

---@class Key a field of runtime/problem/schema.c
---@field name string
---@field kind string one of READERS
---@field allowed string completes a message
---@field members table<any, string>? what `member` has given for each value

-- What M.read is given. NAMES is in the order of expansion: the last varies fastest.
local KEYS, NAMES = {}, {} ---@type table<string, Key>, string[]
local read_word ---@type fun(name: string, word: string): integer?

---@param value any
---@return string
local function trim(value) return (tostring(value):match("^%s*(.-)%s*$")) end

--- For each kind of key, what turns a value into what C reads, or gives nil.
---@type table<string, fun(value: any, name: string): (integer|string)?>
local READERS = {}

function READERS.switch(value) return ({ ["false"] = 0, ["true"] = 1 })[trim(value):lower()] end

function READERS.size(value)
  local number = math.tointeger(tonumber(value))
  return number and number > 0 and number < 1 << 31 and number or nil
end

function READERS.word(value, name) return (read_word(name, trim(value))) end

function READERS.words(value, name)
  local bits = 0
  for word in tostring(value):gmatch("[^+%s]+") do
    local bit = read_word(name, word)
    if not bit then
      return nil
    end
    bits = bits | bit
  end
  return bits
end

function READERS.label(value) return type(value) == "string" and value or nil end

function READERS.text(value)
  return type(value) == "string" and not value:find("[^ -~]")
    and (value:match("[^ ].*[^ ]") or value) or nil
end

function READERS.variant(value)
  return type(value) == "string" and not value:find("^%S+%.lua$") and value or nil
end

--- A value for a message, with all that is not printable ASCII written as \u{1B}.
---@param value any
---@return string
local function show(value)
  return escape((tostring(value):sub(1, 200):gsub("\0", "\\u{0}")))
end

--- The line that sets `key`, from the line of its call on.
---@param text string
---@param first integer
---@param key string
---@return integer
local function line_of(text, first, key)
  local number, pattern = 0, "%f[%w_]" .. key:gsub("%p", "%%%0") .. "%s*="
  for line in text:gmatch("([^\n]*)\n?") do
    number = number + 1
    if number >= first and line:gsub("%-%-.*", ""):find(pattern) then
      return number
    end
  end
  return first
end

--- A key and its value as JSON, or nil if the value is not allowed. Manifests repeat their values,
--- so these are kept.
---@param name string
---@param value any
---@return string?
local function member(name, value)
  local known = KEYS[name].members
  if not known[value] then
    local meaning = READERS[KEYS[name].kind](value, name)
    if meaning == nil then
      return nil
    end
    known[value] = ('"%s":%s'):format(name, json(meaning))
  end
  return known[value]
end

--- Whether ipairs would reach all of a table's values.
---@param values table
---@return boolean
local function is_list(values)
  local count = 0
  for _ in pairs(values) do
    count = count + 1
    if values[count] == nil then
      return false
    end
  end
  return true
end

--- One call's values as lists of JSON members by key, or nil, the key at fault and what is wrong.
---@param entry any
---@param ... any further arguments
---@return table?
---@return string?
---@return string?
local function read_entry(entry, ...)
  if type(entry) ~= "table" or entry[1] ~= nil or select("#", ...) > 0 then
    return nil, "kernels", "kernels takes one table of named values, as in kernels { d = 128 }"
  end
  local keys, lists = {}, {}
  for key in pairs(entry) do
    keys[#keys + 1] = tostring(key)
  end
  table.sort(keys)
  for _, key in ipairs(keys) do
    local name, value = key:lower():gsub("-", "_"), entry[key]
    if not KEYS[name] then
      return nil, key,
        ("there is no key '%s'; allowed: %s"):format(show(key), table.concat(NAMES, ", "))
    elseif lists[name] then
      return nil, key, ("%s is given twice"):format(name)
    elseif type(value) == "table" and not is_list(value) then
      return nil, key, ("the list for %s has a gap or a named value"):format(name)
    end
    lists[name] = {}
    for i, item in ipairs(type(value) == "table" and value or { value }) do
      lists[name][i] = member(name, item)
      if not lists[name][i] then
        return nil, key, ("%s is '%s'; allowed: %s"):format(name, show(item), KEYS[name].allowed)
      end
    end
    if #lists[name] == 0 then
      return nil, key, ("%s lists no values"):format(name)
    end
  end
  return lists
end

--- The members of a call without lists or oddly spelt keys, as a usage log's are; else nil. This
--- takes a tenth of read_entry's steps, so that a manifest can make as many calls as it may list
--- problems.
---@param entry table
---@return string?
local function read_plain(entry)
  local members, count = {}, 0
  for name, value in next, entry do
    local key = KEYS[name]
    local text = key and (key.members[value] or type(value) ~= "table" and member(name, value))
    if not text then
      return nil
    end
    count = count + 1
    members[count] = text
  end
  table.sort(members)
  return table.concat(members, ",")
end

--- Calls `add` with the members of each combination of the lists.
---@param lists table<string, string[]>
---@param add fun(members: string)
local function expand(lists, add)
  local given, members = {}, {}
  for _, name in ipairs(NAMES) do
    given[#given + 1] = lists[name]
  end
  local function from(i)
    if i > #given then
      return add(table.concat(members, ","))
    end
    for _, text in ipairs(given[i]) do
      members[i] = text
      from(i + 1)
    end
  end
  from(1)
end

--- The globals that a manifest sees.
---@param kernels function
---@param planned function
---@return table
local function environment(kernels, planned)
  return setmetatable({ ipairs = ipairs }, {
    __index = function(_, key)
      return key:lower() == "kernels" and kernels or key:lower() == "planned" and planned
        or error(("undefined name '%s'; entries read kernels { dtype = \"bf16\" }"):format(key), 2)
    end,
    __newindex = function(env, key, value)
      if key:lower() == "kernels" then
        error("kernels is called, not assigned; leave out the `=`", 2)
      end
      rawset(env, key, value)
    end,
  })
end

--- A failure's message, from the colon after the manifest's name.
---@param why string
---@param line integer? of the last call, where a limit is met inside this file
---@return string
local function explain(why, line)
  local place = why:match("^manifest(:%d+): ") or line and ":" .. line or ""
  if why:find("it runs for too long$") then
    return place .. ": it runs for too long; a manifest may take 50 million Lua steps and 10 s"
  elseif why == "not enough memory" then
    return place .. ": it takes too much memory; a manifest may take 64 MB"
  end
  return why:match("^manifest(:%d+: .*)") or ": " .. why
end

--- The problems as a JSON array, without repeats, or nil and a message that begins with the name
--- and the line.
---@param text string as gen/pack/manifest_text.c leaves it
---@param name string
---@param keys Key[]
---@param word_reader fun(name: string, word: string): integer? what a word means for a key
---@return string?
---@return string?
function M.read(text, name, keys, word_reader)
  read_word = word_reader
  for i, key in ipairs(keys) do
    KEYS[key.name], NAMES[i], key.members = key, key.name, {}
  end
  local problems, seen, listed, line = {}, {}, 0, nil
  local mark = "" -- what the call under way adds to its problems
  local function add(members)
    listed, members = listed + 1, mark .. (members == "" and "" or ",") .. members
    if listed > MOST_PROBLEMS then
      error(("manifest:%d: it lists more than %d problems"):format(line, MOST_PROBLEMS), 0)
    elseif not seen[members] then
      seen[members] = true
      problems[#problems + 1] = '{"line":' .. line .. members .. "}"
    end
  end

  -- A pattern can take for ever within one step, so the manifest's own code gets none.
  local strings = getmetatable("")
  local harmless = { format = string.format, lower = string.lower, upper = string.upper }
  local function call(its_mark, entry, ...)
    strings.__index, mark = string, its_mark
    local _, where = pcall(error, "", 3) -- the caller's position
    line = math.tointeger(tonumber(where:match("(%d+): $"))) or 1
    local plain = type(entry) == "table" and select("#", ...) == 0 and read_plain(entry)
    if plain then
      add(plain)
    else
      local lists, key, why = read_entry(entry, ...)
      if not lists then
        error(("manifest:%d: %s"):format(line_of(text, line, key), why), 0)
      end
      expand(lists, add)
    end
    strings.__index = harmless
  end
  -- Tail calls, so that the manifest's line stays one level above `call`.
  local function kernels(...) return call("", ...) end
  local function planned(...) return call(',"planned":true', ...) end

  local ok, result = pcall(function()
    local chunk, why = load(text, "=manifest", "t", environment(kernels, planned))
    if not chunk then
      error(why, 0)
    end
    strings.__index = harmless
    if chunk() ~= nil then
      error("what it returns would be ignored; call kernels { ... } for each entry", 0)
    elseif #problems == 0 then
      error("it lists no kernels", 0)
    end
    return "[" .. table.concat(problems, ",") .. "]"
  end)
  strings.__index = string
  if not ok then
    problems, seen = nil, nil -- room for the message
    return nil, name .. explain(tostring(result), line)
  end
  return result
end

return M
