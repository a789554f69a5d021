-- Gives every problem probe.cu for its kernel, so that test_functions can run it through the API.

local space = require("space")

local family = { knobs = { space.choice("m", { 64 }), space.choice("n", { 64 }) } }

function family.preferences()
  return { { m = 64, n = 64 } }
end

function family.layout()
  return { templates = { "probe.cu" }, names = {},
    launches = { { name = "probe", blocks = 1, threads = 64 } } }
end

return { choose = function() return family end }
