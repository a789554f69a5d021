-- Reads manifests: Lua texts that call kernels { key = value, ... }. A value may be a list, and the
-- call then stands for every combination. The keys are the command's flags.

local json = require("json")

local M = {}

local MOST_PROBLEMS = 100000

--- Each kind turns a value into what C reads, or gives nil. `allowed` completes the message.
---@class Kind
---@field allowed string
---@field read fun(value: any): (integer|string)?

---@param allowed string
---@param meanings table
---@return Kind
local function word(allowed, meanings)
  return {
    allowed = allowed,
    read = function(value)
      return meanings[type(value) == "string" and value:lower():match("^%s*(.-)%s*$") or value]
    end,
  }
end

local SWITCH = word("true, false", { [false] = 0, [true] = 1, ["false"] = 0, ["true"] = 1 })
local NAME = {
  allowed = "a string",
  read = function(value) return type(value) == "string" and value or nil end,
}
local TEXT = {
  allowed = "a string of plain ASCII",
  read = function(value)
    return type(value) == "string" and not value:find("[^ -~]")
      and (value:match("[^ ].*[^ ]") or value) or nil
  end,
}
local VARIANT = {
  allowed = "the Lua text itself, not a path",
  read = function(value)
    return type(value) == "string" and not value:find("^%S+%.lua$") and value or nil
  end,
}
local SIZE = {
  allowed = "a positive whole number below 2^31",
  read = function(value)
    local number = math.tointeger(tonumber(value))
    return number and number > 0 and number < 1 << 31 and number or nil
  end,
}

local DTYPE = word("bf16, fp16", { fp16 = 1, f16 = 1, float16 = 1, half = 1, bf16 = 2, bfloat16 = 2,
  fp32 = 3, float32 = 3, fp8 = 4, e4m3 = 4 })

local FEATURE_BITS = { softcap = 0, alibi = 1, bias = 2, window = 3, chunk = 4, mask = 5, tree = 6,
  sinks = 7, dropout = 8, bias_gradient = 9 }
local FEATURES = {
  allowed = "none, or any of softcap, alibi, bias, window, chunk, mask, tree, sinks, dropout and "
    .. "bias_gradient, joined by +",
  read = function(value)
    local bits = 0
    for name in tostring(value):lower():gsub("-", "_"):gmatch("[^+%s]+") do
      if name ~= "none" and not FEATURE_BITS[name] then
        return nil
      end
      bits = bits | (name == "none" and 0 or 1 << FEATURE_BITS[name])
    end
    return bits
  end,
}

-- In the order of expansion: the last varies fastest. The numbers are flashgen.h's.
local KEYS = {
  { "arch", TEXT },
  { "pass", word("forward, backward, decode, append, merge",
    { forward = 0, fwd = 0, backward = 1, bwd = 1, decode = 2, append = 3, merge = 4 }) },
  { "dtype", DTYPE }, { "d", SIZE }, { "dv", SIZE },
  { "causal", SWITCH }, { "top_left", SWITCH }, { "packed", SWITCH }, { "deterministic", SWITCH },
  { "kv_cache", SWITCH }, { "kv_dtype", DTYPE }, { "batch_invariant", SWITCH },
  { "features", FEATURES }, { "bias_dtype", DTYPE }, { "variant", VARIANT },
  { "variant_name", NAME },
  { "family", TEXT }, { "shared_limit", SIZE }, { "tile", TEXT },
  { "batch", SIZE }, { "heads", SIZE }, { "kv_heads", SIZE }, { "n", SIZE }, { "nk", SIZE },
}

local KINDS, NAMES = {}, {}
for i, key in ipairs(KEYS) do
  KINDS[key[1]], NAMES[i] = key[2], key[1]
end
local ALL_NAMES = table.concat(NAMES, ", ")

--- A value for a message, with all that is not printable ASCII written as \u{1B}.
---@param value any
---@return string
local function show(value)
  return (tostring(value):sub(1, 200):gsub("[^ -~][\128-\191]*", function(bytes)
    local code = bytes:byte() & (#bytes > 1 and 0x7F >> #bytes or 0xFF)
    for i = 2, #bytes do
      code = code << 6 | bytes:byte(i) & 0x3F
    end
    return ("\\u{%X}"):format(code)
  end))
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

local MEMBERS = {}
for _, name in ipairs(NAMES) do
  MEMBERS[name] = {}
end

--- A key and its value as JSON, or nil if the value is not allowed. Manifests repeat their values,
--- so these are kept.
---@param name string
---@param value any
---@return string?
local function member(name, value)
  local known = MEMBERS[name]
  if not known[value] then
    local meaning = KINDS[name].read(value)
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
    if not KINDS[name] then
      return nil, key, ("there is no key '%s'; allowed: %s"):format(show(key), ALL_NAMES)
    elseif lists[name] then
      return nil, key, ("%s is given twice"):format(name)
    elseif type(value) == "table" and not is_list(value) then
      return nil, key, ("the list for %s has a gap or a named value"):format(name)
    end
    lists[name] = {}
    for i, item in ipairs(type(value) == "table" and value or { value }) do
      lists[name][i] = member(name, item)
      if not lists[name][i] then
        return nil, key, ("%s is '%s'; allowed: %s"):format(name, show(item), KINDS[name].allowed)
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
    local known = MEMBERS[name]
    local text = known and (known[value] or type(value) ~= "table" and member(name, value))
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
---@return table
local function environment(kernels)
  return setmetatable({ ipairs = ipairs }, {
    __index = function(_, key)
      return key:lower() == "kernels" and kernels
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
---@return string?
---@return string?
function M.read(text, name)
  local problems, seen, listed, line = {}, {}, 0, nil
  local function add(members)
    listed = listed + 1
    if listed > MOST_PROBLEMS then
      error(("manifest:%d: it lists more than %d problems"):format(line, MOST_PROBLEMS), 0)
    elseif not seen[members] then
      seen[members] = true
      local comma = members == "" and "" or ","
      problems[#problems + 1] = '{"line":' .. line .. comma .. members .. "}"
    end
  end

  -- A pattern can take for ever within one step, so the manifest's own code gets none.
  local strings = getmetatable("")
  local harmless = { format = string.format, lower = string.lower, upper = string.upper }
  local function kernels(entry, ...)
    strings.__index = string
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

  local ok, result = pcall(function()
    local chunk, why = load(text, "=manifest", "t", environment(kernels))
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
