-- A prefix language model: all queries see their sequence's prefix, and the rest is causal.
local prefix = tensor("prefix", "int32", 1) -- [batch]: its length

function mask(b, h, q, k)
  return k < prefix[b] or k <= q + offset
end
