-- The first chunk of each Lua state: loads modules from the embedded sources, and nothing else.

local modules = {}

---@param name string
---@return any
function require(name)
  if modules[name] == nil then
    local file = name .. ".lua"
    local chunk, why = load(read_source(file), "=" .. file, "t")
    if not chunk then
      error(why, 0)
    end
    modules[name] = chunk()
  end
  return modules[name]
end

dofile, loadfile, print = nil, nil, nil

local generate = require("generate")

-- What C can call.
return {
  kernel = generate.kernel,
  tiling = generate.tiling,
  space = generate.space,
  formula = function(...) return require("variant/compile").formula(...) end,
  manifest = function(...) return require("manifest").read(...) end,
}
