-- The names that a variant can use, declarations apart.

local VARIABLES = { "len_q", "len_k", "offset", "first_q", "first_k", "heads", "heads_kv" }

-- For plain numbers, what Lua's `math` lacks.
local PLAIN = {}
function PLAIN.tanh(x) return 1 - 2 / (math.exp(2 * x) + 1) end
function PLAIN.sigmoid(x) return 1 / (1 + math.exp(-x)) end
function PLAIN.exp2(x) return 2 ^ x end
function PLAIN.log2(x) return math.log(x, 2) end
function PLAIN.log1p(x) return math.abs(x) < 1e-5 and x - x * x / 2 or math.log(1 + x) end
function PLAIN.softplus(x) return math.max(x, 0) + PLAIN.log1p(math.exp(-math.abs(x))) end

function PLAIN.round(x)
  local low = math.floor(x)
  return (x - low > 0.5 or x - low == 0.5 and low % 2 == 1) and low + 1 or low
end

function PLAIN.erf(x)
  x = math.max(math.min(x, 6), -6) + 0.0
  local sum, term = 0, x
  for n = 1, 150 do
    sum, term = sum + term, term * 2 * x * x / (2 * n + 1)
  end
  return sum * math.exp(-x * x) * 2 / math.sqrt(math.pi)
end

---@param v Values
---@param hooks table<string, function>
---@return table<string, any>
return function(v, hooks)
  local g, L = v.graph, { huge = math.huge, pi = math.pi }

  local function unary(name, trace)
    L[name] = function(x, ...)
      if select("#", ...) > 0 then
        v.fail(name .. " takes one argument")
      end
      return type(x) == "number" and (PLAIN[name] or math[name])(x) or v:of(trace(v:number(x)))
    end
  end
  for _, op in ipairs { "exp", "log", "sqrt", "tanh", "sin", "cos", "exp2", "log2", "log1p", "erf",
    "sigmoid", "softplus", "atan" } do
    unary(op, function(x) return g:make(op, "float", v:real(x)) end)
  end
  unary("abs", function(x) return g:make("abs", x.type, x) end)
  unary("floor", function(x) return v:round(x, 1) end)
  unary("ceil", function(x) return v:round(x, -1) end)
  unary("round", function(x)
    return x.type == "int" and x or g:make("toint", "int", g:make("rint", "float", x))
  end)

  function L.logsigmoid(x) return -L.softplus(-x) end

  local natural_log = L.log
  function L.log(x, base)
    if math.type(x) and math.type(base) then
      return math.log(x, base)
    end
    return base == nil and natural_log(x) or natural_log(x) / natural_log(base)
  end

  for _, op in ipairs { "min", "max" } do
    L[op] = function(x, ...)
      local others = table.pack(...)
      for i = 1, math.max(others.n, 1) do
        if math.type(x) and math.type(others[i]) then
          x = math[op](x, others[i])
        else
          local a, b = v:alike(v:number(x), v:number(others[i]))
          x = v:of(g:make(op, a.type, a, b))
        end
      end
      return x
    end
  end

  local names = { math = L, inf = math.huge, ipairs = ipairs, select = select }
  for name, value in pairs(L) do
    names[name] = value
  end
  for _, name in ipairs(VARIABLES) do
    names[name] = v:of(g:variable(name))
  end

  function names.clamp(x, low, high) return names.min(names.max(x, low), high) end

  function names.where(condition, x, y)
    if type(condition) == "boolean" then
      return (select(condition and 1 or 2, x, y))
    end
    local wanted = "a number or a boolean"
    return v:of(v:select(v:condition(condition), v:node(x, wanted), v:node(y, wanted)))
  end

  function names.error(message)
    v.fail(type(message) == "string" and message or "error() was called")
  end

  function names.assert(condition, message)
    return hooks.test(condition) or names.error(message or "an assertion failed")
  end
  return names
end
