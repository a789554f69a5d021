-- Turns templates into CUDA source. A template is CUDA text with two constructs:
--
--   //% code     a line of Lua; `include "name"` renders another template, once
--   $(value)     a Lua expression: a string, an integer or a boolean
--
-- Each line of a template becomes one line of a Lua chunk, so errors cite the template's lines.

local M = {}

---@param text string
---@return fun(): string?
local function lines_of(text)
  return (text:gsub("\r\n", "\n"):gsub("([^\n])$", "%1\n")):gmatch("(.-)\n")
end

---@param name string
---@param number integer
---@param line string
---@return string
local function translate_line(name, number, line)
  local code = line:match("^%s*//%%(.*)$")
  if code then
    return code
  end
  local parts, at = {}, 1
  while true do
    local first = line:find("$(", at, true)
    parts[#parts + 1] = ("%q"):format(line:sub(at, first and first - 1))
    if not first then
      return ("__emit(%q, %d, %s);"):format(name, number, table.concat(parts, ", "))
    end
    local expression, after = line:match("^(%b())()", first + 1)
    if not expression then
      error(("%s:%d: $( is not closed"):format(name, number), 0)
    end
    parts[#parts + 1], at = expression, after
  end
end

---@param value any
---@return string?
local function spell(value)
  if type(value) == "string" or type(value) == "boolean" or math.type(value) == "integer" then
    return tostring(value)
  end
end

--- Renders templates in turn. `read` gives a template's text, and `names` is all that templates
--- can see: any other name is an error.
---@param files string[]
---@param read fun(name: string): string
---@param names table
---@return string
function M.render(files, read, names)
  local out, included = {}, {}
  local file_due, line_due -- where the compiler believes the next line comes from
  local env = {}

  function env.__emit(file, number, ...)
    local parts = table.pack(...)
    for i = 1, parts.n do
      parts[i] = spell(parts[i]) or error(("%s:%d: $(...) gave %s, not a string, an integer or a "
        .. "boolean"):format(file, number, tostring(parts[i])), 0)
    end
    if file ~= file_due or number ~= line_due then
      out[#out + 1] = ('#line %d "%s"'):format(number, file)
    end
    out[#out + 1] = table.concat(parts)
    file_due, line_due = file, number + 1 + select(2, out[#out]:gsub("\n", ""))
  end

  function env.include(file)
    if included[file] then
      return
    end
    included[file] = true
    local code = {}
    for line in lines_of(read(file)) do
      code[#code + 1] = translate_line(file, #code + 1, line)
    end
    local chunk, why = load(table.concat(code, "\n"), "=" .. file, "t", env)
    if not chunk then
      error(why, 0)
    end
    chunk()
  end

  setmetatable(env, {
    __index = function(_, key)
      if names[key] == nil then
        error(("undefined name '%s'"):format(key), 2)
      end
      return names[key]
    end,
  })
  for _, file in ipairs(files) do
    env.include(file)
  end
  return table.concat(out, "\n") .. "\n"
end

return M
