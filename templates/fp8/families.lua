-- Which problems the kernels with FP8 products serve.

local forward = require("fp8/forward")

--- What the problem has that they cannot serve, if anything.
---@param spec Spec
---@return string|false
local function obstacle(spec)
  return math.max(spec.d_qk, spec.d_v) > 256 and "head dims over 256"
    or spec.sparse and "lists of keys (sparse)"
    or spec.v_in_k and "v_in_k"
    or spec.kv_block > 0 and "kv_block"
    or spec.features.dropout and "dropout"
    or spec.invariant and "batch_invariant"
    or spec.shared_prefix and "shared_prefix"
end

---@param spec Spec
---@return Family?
---@return string?
return function(spec)
  local what = obstacle(spec)
  if spec.family ~= "sm90" then
    return nil, ("FP8 products need Hopper's family, sm90, and this is %s on %s")
      :format(spec.family, spec.arch)
  elseif what then
    return nil, ("FP8 products do not work with %s"):format(what)
  end
  return forward
end
