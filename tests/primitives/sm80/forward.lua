-- Takes the forward kernel's place, so that test_primitives can run portable.cu through the API.

local space = require("space")

local M = {}

M.knobs = { space.choice("m", { 64 }), space.choice("n", { 16 }) }

function M.preferences()
  return { { m = 64, n = 16 } }
end

function M.layout()
  return {
    templates = { "portable.cu" },
    names = {},
    launches = { { name = "portable", blocks = 1, threads = 128, shared_bytes = 8192 } },
  }
end

return M
