-- Forward from a KV cache: decode for the requests with few queries, and a family's forward kernel
-- for the others. Decode's knobs have "decode_" before their names.

local decode = require("decode/decode")
local space = require("space")

local PREFIX = "decode_"

---@param t table
---@return table
local function decode_part(t)
  local part = {}
  for _, knob in ipairs(decode.knobs) do
    part[knob.name] = t[PREFIX .. knob.name]
  end
  return part
end

---@param name string the forward kernel's module
---@return Family
return function(name)
  local forward = require(name)
  local M = { knobs = { table.unpack(forward.knobs) } }
  for _, knob in ipairs(decode.knobs) do
    M.knobs[#M.knobs + 1] = space.choice(PREFIX .. knob.name, knob.values)
  end

  -- Where the typical request is a long one, the short ones are taken for single queries.
  function M.preferences(spec, shape)
    local short = space.over(shape, { { len_q = shape.len_q <= 64 and shape.len_q or 16 } })[1]
    local long = space.over(shape, { { len_q = math.max(shape.len_q, 2048) } })[1]
    local all = {}
    for _, tiling in ipairs(decode.preferences(spec, short)) do
      local part = {}
      for key, value in pairs(tiling) do
        part[PREFIX .. key] = value
      end
      if decode.layout(spec, tiling) then
        local some = space.over(part, forward.preferences(spec, long))
        table.move(some, 1, #some, #all + 1, all)
      end
    end
    return all
  end

  -- Only the kernel that serves the typical request can be timed.
  function M.worth_trying(knob, t, spec, shape)
    local own = knob:match("^" .. PREFIX .. "(.*)")
    if shape.len_q <= 64 then
      return own and decode.worth_trying(own, decode_part(t))
    end
    return not own and forward.worth_trying(knob, t, spec, shape) or nil
  end

  function M.layout(spec, t)
    local long, why = forward.layout(spec, t)
    local short, why_short = decode.layout(spec, decode_part(t))
    if not long or not short then
      return nil, why or why_short
    end
    -- Up to here, decode passes over the keys no more often than forward would.
    local limit = short.names.decode.m
    short.names.decode.mixed, short.names.short_queries = true, limit
    for _, launch in ipairs(short.launches) do
      launch.when = "packed || len_q <= " .. limit
    end
    long.launches[1].when = "len_q > " .. limit
    return {
      templates = { long.templates[1], short.templates[1] },
      names = space.over(long.names, { short.names })[1],
      values = short.values,
      buffers = short.buffers,
      set = short.set,
      launches = { short.launches[1], short.launches[2], long.launches[1] },
    }
  end

  return M
end
