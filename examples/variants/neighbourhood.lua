-- Tokens are an image's pixels, row by row, and each sees the square around it. At the border the
-- square moves inwards, so every query sees as many keys.
local width = int("width", { default = 16, min = 1, max = 65536 })
local radius = int("radius", { default = 3, min = 0, max = 256 })

local function near(query, key, length)
  local centre = clamp(query, radius, length - 1 - radius)
  return abs(key - centre) <= radius
end

function mask(b, h, q, k)
  return near(q // width, k // width, len_k // width) and near(q % width, k % width, width)
end
