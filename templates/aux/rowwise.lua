-- Passes in which a warp takes one head of one query at a time.

local space = require("space")

---@param name string
---@param template string
---@return Family
return function(name, template)
  return {
    knobs = { space.choice("m", { 2, 4, 8 }), space.choice("n", { 1 }) }, -- m: warps in a block
    preferences = function() return { { m = 8, n = 1 } } end,
    worth_trying = function(knob) return knob == "m" and { 2, 4, 8 } or nil end,
    layout = function(_, t)
      return {
        templates = { template },
        names = {},
        launches = { { name = "fg_" .. name, threads = 32 * t.m,
          blocks = ("at_most(32 * processors, cdiv(tiles(len_q, 1) * heads, %d))"):format(t.m) } },
      }
    end,
  }
end
