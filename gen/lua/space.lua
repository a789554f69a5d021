-- Tiling spaces: the knobs that a kernel family declares, and tilings as text.
--
-- A tiling reads "128x64,stages=2,chain=0": the tile (knobs m and n), then other knobs by name.

---@class Knob
---@field name string
---@field values (integer|boolean)[]

local M = {}

---@param name string
---@param values integer[]
---@return Knob
function M.choice(name, values)
  return { name = name, values = values }
end

---@param name string
---@param first integer
---@param last integer
---@param step integer
---@return Knob
function M.range(name, first, last, step)
  local values = {}
  for value = first, last, step do
    values[#values + 1] = value
  end
  return M.choice(name, values)
end

---@param name string
---@return Knob
function M.switch(name)
  return { name = name, values = { false, true } }
end

--- A copy of `base` for each of `changes`, with that change laid over it.
---@param base table
---@param changes table[]
---@return table[]
function M.over(base, changes)
  local tilings = {}
  for i, change in ipairs(changes) do
    tilings[i] = {}
    for _, source in ipairs({ base, change }) do
      for name, value in pairs(source) do
        tilings[i][name] = value
      end
    end
  end
  return tilings
end

--- Calls `visit` with every combination of values. `values(name, tiling)` lists those of one knob,
--- given the knobs before it; nil keeps the default's.
---@param knobs Knob[]
---@param default table
---@param values fun(name: string, tiling: table): (integer|boolean)[]?
---@param visit fun(tiling: table)
function M.each(knobs, default, values, visit)
  local tiling = {}
  local function from(i)
    if i > #knobs then
      return visit(tiling)
    end
    local name = knobs[i].name
    for _, value in ipairs(values(name, tiling) or { default[name] }) do
      tiling[name] = value
      from(i + 1)
    end
  end
  from(1)
end

---@param value integer|boolean
---@return string
local function spell(value)
  return value == true and "1" or value == false and "0" or ("%d"):format(value)
end

---@param knobs Knob[]
---@param tiling table
---@return string
function M.format(knobs, tiling)
  local parts = { ("%dx%d"):format(tiling.m, tiling.n) }
  for _, knob in ipairs(knobs) do
    if knob.name ~= "m" and knob.name ~= "n" then
      parts[#parts + 1] = knob.name .. "=" .. spell(tiling[knob.name])
    end
  end
  return table.concat(parts, ",")
end

--- Sets one knob from its text. Returns what is wrong, if anything is.
---@param knobs Knob[]
---@param chosen table
---@param name string
---@param text string
---@return string?
local function choose(knobs, chosen, name, text)
  local names = {}
  for _, knob in ipairs(knobs) do
    names[#names + 1] = knob.name
    if knob.name == name then
      if chosen[name] ~= nil then
        return ("%s is given twice"):format(name)
      end
      local allowed = {}
      for i, value in ipairs(knob.values) do
        allowed[i] = spell(value)
        if allowed[i] == text then
          chosen[name] = value
          return nil
        end
      end
      return ("%s is %s; allowed: %s"):format(name, text, table.concat(allowed, ", "))
    end
  end
  return ("there is no knob '%s'; this kernel has: %s"):format(name, table.concat(names, ", "))
end

--- The knobs that a text sets, or nil and what is wrong with it.
---@param knobs Knob[]
---@param text string
---@return table?
---@return string?
function M.parse(knobs, text)
  local chosen = {}
  for part in text:lower():gmatch("[^,]+") do
    local m, n = part:match("^%s*(%d+)%s*x%s*(%d+)%s*$")
    local name, value = part:match("^%s*([%a_]+)%s*=%s*(%S+)%s*$")
    local why
    if m then
      why = choose(knobs, chosen, "m", m) or choose(knobs, chosen, "n", n)
    elseif name then
      why = choose(knobs, chosen, name, value)
    elseif part:find("%S") then
      why = ("'%s' is neither a tile such as 128x64 nor a knob such as stages=2"):format(part)
    end
    if why then
      return nil, why
    end
  end
  return chosen
end

return M
