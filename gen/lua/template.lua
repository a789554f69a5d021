-- Turns templates into CUDA source. A template is CUDA text with two constructs:
--
--   //% code     a line of Lua; `include "name"` renders another template, once
--   $(value)     a Lua expression: a string, an integer or a boolean
--
-- Each line of a template becomes one line of a Lua chunk, so errors cite the template's lines.
-- The source holds only the functions and structs that it uses; see prune.lua.

local prune = require("prune")

local M = {}

---@param text string
---@return fun(): string?
local function lines_of(text)
  text = text:find("\r", 1, true) and text:gsub("\r\n", "\n") or text
  return (text:sub(-1) == "\n" and text or text .. "\n"):gmatch("([^\n]*)\n")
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
  if not line:find("$(", 1, true) then
    return ("__line(%q, %d, %q);"):format(name, number, line)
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

--- Joins lines, with a #line mark wherever the compiler would lose track of where they come from.
---@param lines Line[]
---@return string
local function with_marks(lines)
  local out, file_due, line_due = {}, nil, nil
  for _, line in ipairs(lines) do
    if line.file ~= file_due or line.number ~= line_due then
      out[#out + 1] = ('#line %d "%s"'):format(line.number, line.file)
    end
    out[#out + 1] = line.text
    file_due, line_due = line.file, not line.text:find("\n", 1, true) and line.number + 1
  end
  return table.concat(out, "\n") .. "\n"
end

--- Renders templates in turn. `read` gives a template's text, and `names` is all that templates
--- can see: any other name is an error.
---@param files string[]
---@param read fun(name: string): string
---@param names table
---@return string
function M.render(files, read, names)
  local lines, included, env = {}, {}, {}

  function env.__line(file, number, text)
    lines[#lines + 1] = { file = file, number = number, text = text }
  end

  function env.__emit(file, number, ...)
    local parts = table.pack(...)
    for i = 1, parts.n do
      parts[i] = spell(parts[i]) or error(("%s:%d: $(...) gave %s, not a string, an integer or a "
        .. "boolean"):format(file, number, tostring(parts[i])), 0)
    end
    env.__line(file, number, table.concat(parts))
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
  return with_marks(prune(lines))
end

return M
