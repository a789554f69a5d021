-- Spells out the operand lists of the wgmma functions that a kernel asks for.
--
-- A product is { form = ..., n = ..., k = ... }, where form is one of
--   shared             d = a * b, both operands in shared memory
--   registers          d = a * b, a in registers
--   accumulate         d = a * b + (keep ? d : 0), a in registers
--   accumulate_shared  the same, with both operands in shared memory
-- With bytes = "e4m3" or "s8" it multiplies those, and its name has that after wgmma. A step then
-- takes 32 elements, and no operand can be transposed. The sums of s8 are integers.
-- An operand in shared memory is a struct with the low word of its descriptor in `low`, and the
-- constants HIGH, TRANSPOSED and step(k).

---@class Product
---@field form string
---@field n integer
---@field k integer
---@field bytes "e4m3"|"s8"?

local M = {}

---@param count integer
---@param item fun(i: integer): string
---@return string[]
local function sequence(count, item)
  local items = {}
  for i = 0, count - 1 do
    items[#items + 1] = item(i)
  end
  return items
end

---@param items string[]
---@param per_line integer
---@param line_break string
---@return string
local function wrap(items, per_line, line_break)
  local lines = {}
  for first = 1, #items, per_line do
    lines[#lines + 1] = table.concat(items, ", ", first, math.min(first + per_line - 1, #items))
  end
  return table.concat(lines, "," .. line_break)
end

---@param p Product
---@return integer
local function step_length(p)
  return p.bytes and 32 or 16
end

---@param p Product
---@return string
local function signature(p)
  local accumulates = p.form:find("accumulate")
  local name = "wgmma" .. (p.bytes and "_" .. p.bytes or "") .. (accumulates and "_add" or "")
  local d = ("%s (&d)[%d]"):format(p.bytes == "s8" and "int" or "float", p.n // 2)
  local keep = accumulates and ", bool keep" or ""
  if p.form:find("shared") then
    return ("template <class A, class B> DEVICE void %s(Depth<%d>, %s, A a, B b%s)"):format(name,
      p.k, d, keep)
  end
  return ("template <class B> DEVICE void %s(%s, const u32 (&a)[%d], B b%s)"):format(name, d,
    4 * p.k // step_length(p), keep)
end

---@param dtype string
---@param p Product
---@return string
local function product(dtype, p)
  local form, n, integers = p.form, p.n, p.bytes == "s8"
  local inputs, numbers = {}, {}
  local accumulates, shared = form:find("accumulate"), form:find("shared")
  local function input(constraint, value)
    if not numbers[value] then
      numbers[value] = "%" .. n // 2 + #inputs
      inputs[#inputs + 1] = ('"%s"(%s)'):format(constraint, value)
    end
    return numbers[value]
  end
  local function descriptor(name, step)
    local type = name:upper()
    return ("add.u32 low, %s, %s; mov.b64 %s, {low, %s};"):format(input("r", name .. ".low"),
      input("n", ("%s::step(%d)"):format(type, step)), name, input("n", type .. "::HIGH"))
  end

  local lines = { "{ .reg .b32 low; .reg .b64 a, b; .reg .pred keep;" }
  local d = wrap(sequence(n // 2, function(i) return "%" .. i end), 16, '"\n        " ')
  for step = 0, p.k // step_length(p) - 1 do
    local a, transposed = "a", p.bytes and "" or ", " .. input("n", "B::TRANSPOSED")
    if step <= 1 then
      local keep = step == 1 and "1" or accumulates and input("r", "(int)keep") or "0"
      lines[#lines + 1] = ("setp.ne.b32 keep, %s, 0;"):format(keep)
    end
    if shared then
      lines[#lines + 1] = descriptor("a", step)
      transposed = p.bytes and "" or ", " .. input("n", "A::TRANSPOSED") .. transposed
    else
      local words = sequence(4, function(i) return input("r", ("a[%d]"):format(4 * step + i)) end)
      a = "{" .. table.concat(words, ", ") .. "}"
    end
    lines[#lines + 1] = descriptor("b", step)
    lines[#lines + 1] = ('wgmma.mma_async.sync.aligned.m64n%dk%d.%s.%s.%s "\n        "{%s},"\n'
      .. '        " %s, b, keep%s%s;'):format(n, step_length(p), integers and "s32" or "f32", dtype,
      dtype, d, a, integers and "" or ", 1, 1", transposed)
  end

  local access = (accumulates and "+" or "=") .. (integers and "r" or "f")
  local outputs = sequence(n // 2, function(i) return ('"%s"(d[%d])'):format(access, i) end)
  return ('%s {\n    asm volatile(\n        "%s }"\n        : %s\n        : %s);\n}\n'):format(
    signature(p), table.concat(lines, '\\n"\n        "'),
    wrap(outputs, 6, "\n          "), wrap(inputs, 5, "\n          "))
end

---@param dtype string
---@param products Product[]
---@return string
function M.functions(dtype, products)
  local seen, texts = {}, {}
  for _, p in ipairs(products) do
    local name = signature(p)
    if not seen[name] then
      seen[name] = true
      texts[#texts + 1] = product(p.bytes or dtype, p)
    end
  end
  return table.concat(texts, "\n")
end

return M
