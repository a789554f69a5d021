-- Lua binds arguments by position and drops or pads the rest, so a slip in the parameters of score
-- or mask would trace another formula without a word.
--
-- This runs while strings have no methods; see sandbox.lua.

local format = string.format

local WANTED = { score = { "s", "b", "h", "q", "k" }, mask = { "b", "h", "q", "k" } }

-- The usual names of each, which may also end in _idx and the like.
local ROLES = { s = "s", score = "s", b = "b", batch = "b", h = "h", head = "h", q = "q",
  query = "q", k = "k", kv = "k", key = "k" }

---@param name string
---@return string?
local function role_of(name)
  local lower = string.lower(name)
  return ROLES[string.match(lower, "^(%a+)_i[dn]%a*$") or lower]
end

--- What is wrong with the parameters, if anything. Names are free, but the last may be left out
--- only where the others show by their names that none is missing between them.
---@param name "score"|"mask"
---@param names string of its parameters, between spaces
---@return string?
return function(name, names)
  local wanted, parameters = WANTED[name], {}
  for parameter in string.gmatch(names, "%S+") do
    parameters[#parameters + 1] = parameter
  end
  local right = #parameters <= #wanted
  for i, parameter in ipairs(parameters) do
    local role = role_of(parameter)
    local free = #parameters == #wanted or parameter == "_" or wanted[i] == "s" and #parameters == 1
    right = right and parameter ~= "..." and (role == wanted[i] or not role and free)
  end
  return not right and format("%s takes (%.99s); write `function %s(%s)`, in that order", name,
    table.concat(parameters, ", "), name, table.concat(wanted, ", ")) or nil
end
