-- Writes JSON.

---@param text string
---@return string
local function quote(text)
  return '"' .. text:gsub('[%c"\\]', function(c) return ("\\u%04x"):format(c:byte()) end) .. '"'
end

--- JSON with sorted keys, for tables of strings, finite numbers and booleans. An empty table is an
--- object.
---@param value any
---@return string
local function json(value)
  if type(value) == "string" then
    return quote(value)
  elseif math.type(value) == "float" then
    return ("%.17e"):format(value)
  elseif type(value) ~= "table" then
    return tostring(value)
  end
  local parts = {}
  if value[1] ~= nil then
    for i, item in ipairs(value) do
      parts[i] = json(item)
    end
    return "[" .. table.concat(parts, ",") .. "]"
  end
  for key, item in pairs(value) do
    parts[#parts + 1] = json(key) .. ":" .. json(item)
  end
  table.sort(parts)
  return "{" .. table.concat(parts, ",") .. "}"
end

return json
