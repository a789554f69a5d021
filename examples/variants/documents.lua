-- Several documents in each sequence, which do not see each other. Add `causal` for a decoder.
local document = tensor("document", "int32", 2) -- [batch, token]: which one it belongs to

function mask(b, h, q, k)
  return document[b][q + offset] == document[b][k]
end
