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
local TEXT = {
  allowed = "a string",
  read = function(value) return type(value) == "string" and value or nil end,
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
  { "family", TEXT }, { "shared_limit", SIZE }, { "tile", TEXT },
  { "batch", SIZE }, { "heads", SIZE }, { "kv_heads", SIZE }, { "n", SIZE }, { "nk", SIZE },
}

local KINDS, NAMES = {}, {}
for i, key in ipairs(KEYS) do
  KINDS[key[1]], NAMES[i] = key[2], key[1]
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

--- One call's values as lists by key, or nil, the key at fault and what is wrong.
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
      return nil, key, ("there is no key '%s'; allowed: %s"):format(key, table.concat(NAMES, ", "))
    elseif lists[name] then
      return nil, key, ("%s is given twice"):format(name)
    elseif type(value) == "table" and not is_list(value) then
      return nil, key, ("the list for %s has a gap or a named value"):format(name)
    end
    lists[name] = {}
    for i, item in ipairs(type(value) == "table" and value or { value }) do
      lists[name][i] = KINDS[name].read(item)
      if not lists[name][i] then
        return nil, key, ("%s is '%s'; allowed: %s"):format(name, item, KINDS[name].allowed)
      end
    end
    if #lists[name] == 0 then
      return nil, key, ("%s lists no values"):format(name)
    end
  end
  return lists
end

---@param lists table
---@param problem table
---@param i integer
---@param problems string[]
local function expand(lists, problem, i, problems)
  if i > #NAMES then
    if #problems == MOST_PROBLEMS then
      error(("it lists more than %d problems"):format(MOST_PROBLEMS), 0)
    end
    problems[#problems + 1] = json(problem)
    return
  end
  for _, value in ipairs(lists[NAMES[i]] or { false }) do
    problem[NAMES[i]] = value or nil
    expand(lists, problem, i + 1, problems)
  end
end

--- The problems as a JSON array, or nil and a message that begins with the name and the line.
---@param text string
---@param name string
---@return string?
---@return string?
function M.read(text, name)
  if text:find("\0", 1, true) then
    return nil, name .. ": it is not UTF-8 text; if it is UTF-16, save it as UTF-8"
  end
  text = text:gsub("^\239\187\191", ""):gsub("\r\n?", "\n")
  local problems = {}
  local env = { ipairs = ipairs }

  -- A pattern can take for ever within one step, so the manifest's own code gets none.
  local strings = getmetatable("")
  local harmless = { format = string.format, lower = string.lower, upper = string.upper }
  local function kernels(entry, ...)
    strings.__index = string
    local _, where = pcall(error, "", 3) -- the caller's position
    local line = math.tointeger(tonumber(where:match("(%d+): $"))) or 1
    local lists, key, why = read_entry(entry, ...)
    if not lists then
      error(("manifest:%d: %s"):format(line_of(text, line, key), why), 0)
    end
    expand(lists, { line = line }, 1, problems)
    strings.__index = harmless
  end
  setmetatable(env, {
    __index = function(_, key)
      return key:lower() == "kernels" and kernels
        or error(("undefined name '%s'; entries read kernels { dtype = \"bf16\" }"):format(key), 2)
    end,
    __newindex = function(_, key, value)
      if key:lower() == "kernels" then
        error("kernels is called, not assigned; leave out the `=`", 2)
      end
      rawset(env, key, value)
    end,
  })

  local ok, why = load(text, "=manifest", "t", env)
  if ok then
    strings.__index = harmless
    ok, why = pcall(ok)
    strings.__index = string
    if ok and why ~= nil then
      ok, why = false, "what it returns would be ignored; call kernels { ... } for each entry"
    end
  end
  if not ok then
    local rest = tostring(why):match("^manifest(:%d+: .*)")
    return nil, name .. (rest or ": " .. tostring(why))
  elseif #problems == 0 then
    return nil, name .. ": it lists no kernels"
  end
  return "[" .. table.concat(problems, ",") .. "]"
end

return M
