-- A prefix language model: each sequence has a prefix that all its queries see, and is causal after.
local prefix = tensor("prefix", "int32", 1) -- [batch]: its length

function mask(b, h, q, k)
  return k < prefix[b] or k <= q + offset
end
