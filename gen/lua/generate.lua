-- From a problem to CUDA source and its launch descriptor.

---@class Spec what is compiled into a kernel; see runtime/problem/schema.c
---@field name string
---@field arch string
---@field family string the folder of the target's kernels, or of those that the problem names
---@field capability integer 10 * major + minor, of the instructions that may be used
---@field shared_limit integer bytes for a block
---@field pass "forward"|"backward"|"decode"|"append"|"merge"
---@field dtype "f16"|"bf16"
---@field d_qk integer
---@field d_v integer
---@field causal boolean
---@field packed boolean
---@field deterministic boolean
---@field cached boolean keys and values are in a KV cache
---@field q_dtype string
---@field cache_dtype string K's element type, in a cache or not
---@field v_dtype string
---@field scale_block integer
---@field quantize boolean
---@field block_q integer 0 unless it is block-sparse
---@field block_k integer
---@field invariant boolean
---@field features table<string, boolean> by their names in the command's --features
---@field bias_dtype string
---@field variant_text string?
---@field variant_name string
---@field variant Variant that text and the features, compiled

---@class Variant
---@field scored boolean it changes scores
---@field sloped boolean and the derivative of that is not 1
---@field masked boolean it hides scores
---@field mapped boolean and bounds cannot tell which, so it needs a tile map
---@field by_batch boolean the mask reads the batch, or anything else that differs between sequences
---@field by_head boolean
---@field gradients boolean some of its tensors have one
---@field inputs table[]? as runtime/problem/inputs.c reads them
---@field code string CUDA; see variant/variant.cuh

---@class Shape a shape bucket: each field is the bound of its class
---@field len_q integer
---@field len_k integer
---@field rows integer queries of all heads and sequences
---@field group integer query heads per key head

---@class Layout
---@field templates string[] rendered one after another
---@field names table what they can see, besides spec and tiling
---@field in_rounds boolean? backward: it can save dS
---@field launches Launch[] the rest makes the launch program; see launch/program.lua
---@field buffers Buffer[]?
---@field values table<string, Expression>? by name, with any parameters
---@field set table<string, Expression|TensorMap>? fields of fg_params, for all launches
---@field fields string? declarations to add to fg_params
---@field without_tile_map boolean? its kernels read none, whatever the mask
---@field tile_map_when Expression? the calls that read one; by default all
---@field tile_map_bytes Expression?
---@field schedule_bytes Expression? what fg_schedule_size answers

local add_companions = require("aux/companions")
local families = require("families")
local json = require("json")
local params_with = require("launch/params")
local space = require("space")
local template = require("template")
local write_program = require("launch/program")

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

--- The compiled variant, or nil and what is wrong with it.
---@param spec Spec
---@return Variant?
---@return string?
local function variant_of(spec)
  local any = spec.variant_text or spec.block_q > 0
  for _, builtin in ipairs(require("variant/builtins")) do
    any = any or spec.features[builtin.feature]
  end
  if any then
    return require("variant/compile").compile(spec)
  end
  return { scored = false, sloped = false, masked = false, mapped = false, by_batch = false,
    by_head = false, gradients = false, code = "" }
end

--- The family's best tiling that agrees with `text`, and its layout; else nil and the reason.
---@param family Family
---@param spec Spec
---@param shape Shape
---@param text string
---@return table?
---@return Layout|string
local function choose_tiling(family, spec, shape, text)
  local chosen, why = space.parse(family.knobs, text)
  for _, preferred in ipairs(chosen and family.preferences(spec, shape) or {}) do
    local tiling = space.over(preferred, { chosen })[1]
    local layout, reason = family.layout(spec, tiling)
    if layout then
      tiling.name = space.format(family.knobs, tiling)
      return tiling, layout
    end
    why = reason
  end
  if text == "" then
    return nil, ("%s has no tiling that fits: %s"):format(spec.name, why)
  end
  why = chosen and ("it does not fit %s: %s"):format(spec.name, why) or why
  return nil, ("tiling is '%s': %s"):format(text, why)
end

---@class Choice
---@field spec Spec
---@field shape Shape
---@field text string the part of the tiling that the caller has set
---@field family Family
---@field tiling table
---@field layout Layout

--- A function for C, which gives what `use` does, or nil and what is wrong with the problem, or
--- false and why no kernel can serve it.
---@param use fun(choice: Choice): string, string?
---@return fun(spec: Spec, shape: Shape, text: string): string|false|nil, string?
local function with_choice(use)
  return function(spec, shape, text)
    local why
    spec.variant, why = variant_of(spec)
    if not spec.variant then
      return nil, why
    end
    local family, refusal = families.choose(spec, shape, text)
    if not family then
      return false, ("%s is not served: %s"):format(spec.name, refusal)
    end
    local tiling, layout = choose_tiling(family, spec, shape, text)
    if not tiling and text ~= "" and family.other then
      local its_tiling, its_layout = choose_tiling(family.other, spec, shape, text)
      if its_tiling then
        family, tiling, layout = family.other, its_tiling, its_layout
      end
    end
    if not tiling and text == "" then
      return false, layout
    elseif not tiling then
      return nil, layout
    end
    return use({ spec = spec, shape = shape, text = text, family = family, tiling = tiling,
      layout = layout })
  end
end

--- The source and its descriptor.
M.kernel = with_choice(function(c)
  local spec, layout = c.spec, c.layout
  add_companions(spec, layout)
  local params = params_with(layout.fields)
  local names = space.over(layout.names, { {
    spec = strict("spec", spec),
    tiling = strict("tiling", c.tiling),
    variant = strict("variant", spec.variant),
    params = params,
    in_rounds = layout.in_rounds or false,
    ipairs = ipairs,
    require = require,
  } })[1]
  return template.render(layout.templates, read_source, names), json({
    spec = spec.name,
    arch = spec.arch,
    tiling = c.tiling.name,
    program = write_program(spec, layout, params),
    scored = spec.variant.scored,
    inputs = spec.variant.inputs,
  })
end)

--- The full tiling that `kernel` would take.
M.tiling = with_choice(function(c) return c.tiling.name end)

--- That tiling, and then the others that are worth tuning and fit, a line each. What the text sets
--- stays as it is, and a batch-invariant kernel is not tuned at all.
M.space = with_choice(function(c)
  local family, spec = c.family, c.spec
  local fixed = space.parse(family.knobs, c.text)
  local names = { c.tiling.name }
  space.each(family.knobs, c.tiling, function(name, tiling)
    return not spec.invariant and fixed[name] == nil
      and family.worth_trying(name, tiling, spec, c.shape) or nil
  end, function(tiling)
    local name = family.layout(spec, tiling) and space.format(family.knobs, tiling)
    if name and name ~= names[1] then
      names[#names + 1] = name
    end
  end)
  return table.concat(names, "\n")
end)

return M
