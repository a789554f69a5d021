-- What rewrite.lua's text calls in place of comparisons, logic, conditions and indexing. On plain
-- values each does what Lua would. On traced ones it traces, or says what to write instead.

local LONGEST_STRING = 200

---@param v Values
---@return table<string, any>
return function(v)
  local g, fail, H = v.graph, v.fail, {}
  local undecided = 0 -- how many traced `and` and `or` are waiting for their right side

  local function ordered(op, x, y)
    if type(x) ~= "number" or type(y) ~= "number" then
      return v:of(v:compare(op, x, y))
    end
    return x < y or op == "le" and x == y
  end
  function H.lt(x, y) return ordered("lt", x, y) end
  function H.le(x, y) return ordered("le", x, y) end
  function H.gt(x, y) return ordered("lt", y, x) end
  function H.ge(x, y) return ordered("le", y, x) end

  function H.eq(x, y)
    if x == nil or y == nil or not v:is_traced(x) and not v:is_traced(y) then
      return x == y
    end
    return v:of(v:compare("eq", x, y))
  end

  function H.negate(x)
    return v:is_traced(x) and v:of(g:make("not", "bool", v:condition(x))) or not x
  end

  function H.ne(x, y) return H.negate(H.eq(x, y)) end

  --- The right side of a traced `and` or `or`: where it is neither false nor missing, and the
  --- number that it is there, unless it is a boolean.
  local function right_side(right, ...)
    undecided = undecided + 1
    local y = right(...)
    undecided = undecided - 1
    local meaning = v.meanings[y]
    if meaning and meaning.given then
      return meaning.given, meaning.node
    end
    local node = v:node(y, "a number or a boolean")
    if node.type == "bool" then
      return node, nil
    end
    return nil, node
  end

  function H.both(x, right, ...)
    if not v:is_traced(x) then
      return x and right(...)
    end
    local condition = v:condition(x)
    local given, number = right_side(right, ...)
    given = given and g:make("and", "bool", condition, given) or condition
    return number and v:wrap({ given = given, node = number }) or v:of(given)
  end

  function H.either(x, right, ...)
    local left = v.meanings[x]
    if not left or not left.given and (left.input or left.node.type ~= "bool") then
      return x or right(...)
    end
    local condition = left.given or left.node
    local given, number = right_side(right, ...)
    if (left.given == nil) ~= (number == nil) then
      fail("one side of `or` is a boolean and the other a number; write where(c, x, y), or x ~= 0")
    end
    given = given and g:make("or", "bool", condition, given)
    return number and v:wrap({ given = given, node = v:select(condition, left.node, number) })
      or v:of(given)
  end

  local function plain(advice)
    return function(x)
      if v:is_traced(x) then
        fail(advice)
      end
      return x
    end
  end
  H.test = plain("`if`, `while`, `until` and assert cannot decide on a traced value; write "
    .. "where(condition, x, y), or join conditions with `and` and `or`")
  H.limit = plain("a loop cannot run to a traced value; loop to a constant, and write "
    .. "where(i < n, x, y) inside")
  H.key = plain("a Lua table cannot be indexed by a traced value; declare a tensor, or write "
    .. "where(i == 0, x, y)")

  function H.get(t, key)
    if v:is_traced(t) then
      return v:index(t, key)
    elseif type(t) ~= "table" then
      fail("only a tensor or a table can be indexed, and this is a " .. type(t) .. " value")
    end
    return t[H.key(key)]
  end

  function H.write()
    if undecided > 0 then
      fail("this assignment would happen whatever the traced condition of `and` or `or`; move it "
        .. "before that")
    end
  end

  function H.join(x, y)
    for _, part in ipairs { x or false, y or false } do
      if math.type(part) ~= "integer" and (type(part) ~= "string" or #part > LONGEST_STRING) then
        fail("`..` joins only short strings and plain integers")
      end
    end
    return x .. y
  end

  ---@type table<function, string> the names of each function's parameters, between spaces
  H.parameters = setmetatable({}, { __mode = "k" })
  function H.takes(defined, names)
    H.parameters[defined] = names
    return defined
  end

  function H.pass(...) return ... end
  return H
end
