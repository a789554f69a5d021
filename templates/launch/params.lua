-- Where the fields of the kernels' argument lie, from the declarations in launch/params.cuh.

---@class CType
---@field bytes integer
---@field alignment integer
---@field fields table<string, {at: integer, type: CType}>? by name, such as "o_part[1]"

---@class Params
---@field bytes integer
---@field own string|false the declarations that the layout adds
---@field numbers table<string, integer> the macros
---@field find fun(path: string): integer?, integer? the offset and size of "cache.pages", say

local round_up = require("tile/round_up")

local SCALAR_BYTES = { int = 4, ["unsigned int"] = 4, u32 = 4, float = 4, i64 = 8, u64 = 8,
  ["long long"] = 8, ["unsigned long long"] = 8 }

---@param body string declarations such as "int a, b[2];"
---@param alignment integer the least
---@param types table<string, CType>
---@param numbers table<string, integer>
---@return CType
local function lay_out(body, alignment, types, numbers)
  local fields, at = {}, 0
  for declaration in body:gmatch("%s*([^;]+);") do
    local type_name, names = declaration:match("^([%w_ ]-) +([%w_]+%f[[,%z].*)$")
    local type = types[type_name] or error(("cannot read the field '%s'"):format(declaration), 0)
    at, alignment = round_up(at, type.alignment), math.max(alignment, type.alignment)
    for name, length in names:gmatch("([%w_]+)%[?([%w_]*)") do
      for i = 0, (numbers[length] or tonumber(length) or 1) - 1 do
        fields[length == "" and name or ("%s[%d]"):format(name, i)] = { at = at, type = type }
        at = at + type.bytes
      end
    end
  end
  return { bytes = round_up(at, alignment), alignment = alignment, fields = fields }
end

---@param own string? further declarations, which go at the end
---@return Params
return function(own)
  local text = (read_source("kernel_params.h") .. read_source("launch/params.cuh"))
    :gsub("//[^\n]*", ""):gsub("%$%(params%.own%)", function() return own or "" end)
  local numbers, types = {}, {}
  for name, value in text:gmatch("#define ([%w_]+) (%d+)") do
    numbers[name] = tonumber(value)
  end
  for name, bytes in pairs(SCALAR_BYTES) do
    types[name] = { bytes = bytes, alignment = bytes }
  end
  for head, body in text:gmatch("struct ([^{;\n]+) {(.-)}") do
    types[head:match("[%w_]+$")] = lay_out(body, tonumber(head:match("%((%d+)%)")) or 1, types,
      numbers)
  end

  local function find(path)
    local at, type = 0, types.fg_params
    for name in path:gmatch("[^.]+") do
      local field = type.fields and type.fields[name]
      if not field then
        return nil
      end
      at, type = at + field.at, field.type
    end
    return at, type.bytes
  end
  return { bytes = types.fg_params.bytes, own = own or false, numbers = numbers, find = find }
end
