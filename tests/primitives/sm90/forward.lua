-- Takes the forward kernel's place, so that test_primitives can run exercise.cu through the API.
-- With n=16 it runs portable.cu, whose primitives have other forms on Hopper than elsewhere.

local space = require("space")

local M = {}

M.knobs = { space.choice("m", { 64 }), space.choice("n", { 16, 64 }) }

function M.preferences()
  return { { m = 64, n = 64 } }
end

function M.layout(_, t)
  if t.n == 16 then
    return require("sm80/forward").layout()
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
      { name = "exercise", grid = "queries", threads = 384, shared_bytes = 65536, tile_rows = 256,
        q_box = 64, k_box = 64 },
    },
  }
end

return M
