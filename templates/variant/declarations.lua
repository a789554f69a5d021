-- int, float and tensor: how a variant declares what is bound at launch.

local find, format = string.find, string.format

-- The features' own take the rest of what kernel_params.h has room for.
local MOST = { parameters = 20, tensors = 6 }
local INT = (1 << 31) - 1
local ELEMENTS = { int32 = "int32", int64 = "int64", uint8 = "uint8", bool = "uint8",
  float32 = "float32", float16 = "float16", bfloat16 = "bfloat16" }

---@param a Input
---@param b Input
---@return boolean
local function are_alike(a, b)
  return a.type == b.type and a.rank == b.rank and not a.gradient == not b.gradient
    and a.default == b.default and a.min == b.min and a.max == b.max
end

--- Adds the three functions to `names`. What they declare joins `inputs`.
---@param v Values
---@param inputs Input[]
---@param prefix string of the inputs' names
---@param names table<string, any>
return function(v, inputs, prefix, names)
  local fail, earlier = v.fail, #inputs -- those of the features, and of the parts before this one

  local function declare(name, input)
    if type(name) ~= "string" or #name > 32 or not find(name, "^[A-Za-z_][A-Za-z0-9_]*$") then
      fail("a name is a string of up to 32 letters, digits and underscores, such as \"width\"")
    end
    input.name, input.slot = prefix .. name, 0
    local count = 1
    for i, other in ipairs(inputs) do
      if other.name == input.name and i > earlier then
        fail(format("'%s' is declared twice; declare it once, outside the functions", name))
      elseif other.name == input.name then
        return are_alike(other, input) and other or fail(format("an earlier part declares '%s' "
          .. "differently; rename one of them, or declare both alike to share the input", name))
      elseif (other.rank == 0) == (input.rank == 0) then
        input.slot, count = input.slot + 1, count + (find(other.name, "^%.") and 0 or 1)
      end
    end
    local kind = input.rank == 0 and "parameters" or "tensors"
    if count > MOST[kind] then
      fail(format("a variant can have %d %s; put several in one tensor", MOST[kind], kind))
    end
    inputs[#inputs + 1] = input
    return input
  end

  --- A copy of the options, which must be of these names and of this type.
  local function options_of(given, allowed, kind, example)
    local copy, is_table = {}, given == nil or type(given) == "table" and not v:is_traced(given)
    for key, value in pairs(is_table and given or {}) do
      is_table, copy[key] = is_table and allowed[key] and type(value) == kind, value
    end
    if not is_table then
      fail("these options are not understood; write, for example, " .. example)
    end
    return copy
  end

  local function parameter(kind, name, given)
    if type(given) == "table" and rawget(given, "gradient") then
      fail('a parameter has no gradient; write tensor(name, "float32", 1, { gradient = true }), '
        .. "and read it as t[0]")
    end
    local input = options_of(math.type(given) and { default = given } or given,
      { default = true, min = true, max = true }, "number", "{ default = 8, min = 1, max = 64 }")
    for _, key in ipairs { "default", "min", "max" } do
      local value = input[key]
      if value then
        input[key] = kind == "float" and value + 0.0 or math.tointeger(value)
        if not (input[key] and math.abs(value + 0.0) <= (kind == "int" and INT or 3.4e38)) then
          fail(format("`%s` must be %s of 32 bits", key,
            kind == "int" and "an integer" or "a finite float"))
        end
      end
    end
    local low, high = input.min or -math.huge, input.max or math.huge
    if low > (input.default or high) or (input.default or low) > high then
      fail("min, default and max must be in that order")
    end
    input.type, input.rank = kind .. "32", 0
    return v:of(v.graph:enter({ op = "param", type = kind, input = declare(name, input) }))
  end

  function names.int(name, options) return parameter("int", name, options) end
  function names.float(name, options) return parameter("float", name, options) end

  function names.tensor(name, element, rank, options)
    local input = options_of(options, { gradient = true }, "boolean", "{ gradient = true }")
    input.type, input.rank = ELEMENTS[element or false], math.type(rank) and math.tointeger(rank)
    if not input.type then
      fail('write tensor(name, type, rank), where type is "int32", "int64", "uint8", "bool", '
        .. '"float32", "float16" or "bfloat16"')
    elseif not input.rank or rank < 1 or rank > 4 then
      fail("write tensor(name, type, rank), where rank is 1, 2, 3 or 4")
    elseif input.gradient and not find(element, "float") then
      fail("only a tensor of floats can have a gradient")
    end
    return v:wrap({ input = declare(name, input), indices = {}, boolean = element == "bool" })
  end
end
