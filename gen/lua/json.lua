-- Writes JSON.

--- JSON with sorted keys, for tables of strings, integers and booleans.
--- What would need escaping in a string becomes a question mark.
---@param value any
---@return string
local function json(value)
  if type(value) ~= "table" then
    return type(value) == "string" and '"' .. value:gsub('[^ -~]', "?"):gsub('["\\]', "?") .. '"'
      or tostring(value)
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
