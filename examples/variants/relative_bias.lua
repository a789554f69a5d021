-- T5's learned bias, by head and by a bucket of the distance. Half the buckets are for keys after
-- the query. In each half, near distances have one each, and far ones share by their logarithm.
local BUCKETS, FARTHEST = 32, 128
local bias = tensor("table", "float32", 2, { gradient = true }) -- [head, bucket]

local function bucket(distance)
  local exact = BUCKETS // 4
  local n = min(distance, exact)
  for i = 1, exact - 1 do -- this loop runs once, when the function is traced
    local first = ceil(exact * (FARTHEST / exact) ^ (i / exact) - 1e-9)
    n = n + where(distance >= first, 1, 0)
  end
  return n
end

function score(s, b, h, q, k)
  local distance = q + offset - k
  return s + bias[h][bucket(abs(distance)) + where(distance < 0, BUCKETS // 2, 0)]
end
