-- From a problem to CUDA source and its launch descriptor.

---@class Spec what is compiled into a kernel
---@field name string
---@field arch string
---@field pass "forward"|"backward"
---@field dtype "f16"|"bf16"
---@field d_qk integer
---@field d_v integer
---@field causal boolean
---@field packed boolean
---@field deterministic boolean

---@class Shape a shape bucket: each field is the bound of its class
---@field len_q integer
---@field len_k integer
---@field rows integer queries of all heads and sequences
---@field group integer query heads per key head

---@class Layout
---@field names table what the template can see, besides spec and tiling
---@field launches table[]
---@field slots table? backward: rows and bytes of a workspace slot

local json = require("json")
local space = require("space")
local template = require("template")

local M = {}

--- A view of `fields` in which a misspelt name is an error.
---@param what string
---@param fields table
---@return table
local function strict(what, fields)
  return setmetatable({}, {
    __index = function(_, key)
      if fields[key] == nil then
        error(("%s has no field '%s'"):format(what, key), 2)
      end
      return fields[key]
    end,
  })
end

--- The family's best tiling that agrees with `text`, and its layout; else nil and the reason.
---@param family table
---@param spec Spec
---@param shape Shape
---@param text string
---@return table?
---@return Layout|string
local function choose_tiling(family, spec, shape, text)
  local chosen, why = space.parse(family.knobs, text)
  if not chosen then
    return nil, why
  end
  for _, preferred in ipairs(family.preferences(spec, shape)) do
    local tiling = space.over(preferred, { chosen })[1]
    local layout, reason = family.layout(spec, tiling)
    if layout then
      tiling.name = space.format(family.knobs, tiling)
      return tiling, layout
    end
    why = reason
  end
  return nil, ("it does not fit %s: %s"):format(spec.name, why)
end

--- Returns the source and its descriptor, or nil and what is wrong with the tiling.
---@param spec Spec
---@param shape Shape
---@param tiling_text string
---@return string?
---@return string
function M.kernel(spec, shape, tiling_text)
  local family = require("sm90/" .. spec.pass)
  local tiling, layout = choose_tiling(family, spec, shape, tiling_text)
  if not tiling then
    return nil, layout
  end
  local names = space.over(layout.names, { {
    spec = strict("spec", spec),
    tiling = strict("tiling", tiling),
    ipairs = ipairs,
    require = require,
  } })[1]
  return template.render(family.template, read_source, names), json({
    spec = spec.name,
    arch = spec.arch,
    tiling = tiling.name,
    launches = layout.launches,
    slots = layout.slots,
  })
end

--- The full tiling that `kernel` would take.
---@param spec Spec
---@param shape Shape
---@param tiling_text string
---@return string?
---@return string?
function M.tiling(spec, shape, tiling_text)
  local tiling, why = choose_tiling(require("sm90/" .. spec.pass), spec, shape, tiling_text)
  if not tiling then
    return nil, why
  end
  return tiling.name
end

--- That tiling, and then the others that are worth tuning and fit, a line each. What the text sets
--- stays as it is.
---@param spec Spec
---@param shape Shape
---@param tiling_text string
---@return string?
---@return string?
function M.space(spec, shape, tiling_text)
  local family = require("sm90/" .. spec.pass)
  local default, why = choose_tiling(family, spec, shape, tiling_text)
  if not default then
    return nil, why
  end
  local fixed = space.parse(family.knobs, tiling_text)
  local names = { default.name }
  space.each(family.knobs, default, function(name, tiling)
    return fixed[name] == nil and family.worth_trying(name, tiling, spec, shape) or nil
  end, function(tiling)
    local name = family.layout(spec, tiling) and space.format(family.knobs, tiling)
    if name and name ~= default.name then
      names[#names + 1] = name
    end
  end)
  return table.concat(names, "\n")
end

return M
