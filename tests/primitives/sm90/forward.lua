-- Takes the forward kernel's place, so that test_primitives can run exercise.cu through the API.
-- With n=16 it runs portable.cu, whose primitives have other forms on Hopper than elsewhere,
-- with n=32 cluster.cu, and with n=48 fp8.cu.

local maps = require("sm90/maps")
local space = require("space")

local M = {}

M.knobs = { space.choice("m", { 64 }), space.choice("n", { 16, 32, 48, 64 }) }

function M.preferences()
  return { { m = 64, n = 64 } }
end

function M.layout(spec, t)
  if t.n == 16 then
    return require("sm80/forward").layout()
  elseif t.n == 48 then
    local products = { { form = "shared", n = 64, k = 32, bytes = "e4m3" },
      { form = "registers", n = 72, k = 128, bytes = "e4m3" },
      { form = "accumulate", n = 64, k = 32, bytes = "e4m3" },
      { form = "shared", n = 64, k = 128, bytes = "s8" } }
    return { templates = { "fp8.cu" }, names = { products = products },
      launches = { { name = "fp8", blocks = 1, threads = 128, shared_bytes = 32768 } } }
  end
  local fields = maps.keys(spec, 64)
  fields.map_q, fields["map_out[0]"] = maps.of(spec, "q", 64), maps.of(spec, "o", maps.OUTPUT_ROWS)
  if t.n == 32 then
    local products = { { form = "shared", n = 64, k = 64 },
      { form = "accumulate_shared", n = 64, k = 64 } }
    return { templates = { "cluster.cu" }, names = { products = products }, launches = {
      { name = "cluster", blocks = 2, cluster = 2, threads = 128, shared_bytes = 24576,
        set = fields } } }
  end
  return {
    templates = { "exercise.cu" },
    names = {
      products = {
        { form = "shared", n = 64, k = 80 },
        { form = "shared", n = 72, k = 64 },
        { form = "registers", n = 64, k = 64 },
        { form = "accumulate", n = 72, k = 64 },
      },
    },
    launches = {
      { name = "exercise", blocks = 1, threads = 384, shared_bytes = 65536, set = fields },
    },
  }
end

return M
