-- Which kernels serve head dims above 256, lists of keys and rows with block scales.

--- What a problem has that only these kernels could serve.
---@param spec Spec
---@return string
local function cause(spec)
  return spec.sparse and "sparse" or spec.kv_block > 0 and "kv_block"
    or math.max(spec.d_qk, spec.d_v) > 256 and "head dims above 256" or "v_in_k"
end

---@param spec Spec
---@return Family?
---@return string?
return function(spec)
  local backward = spec.pass == "backward"
  local lacking, with = nil, cause(spec)
  if backward and spec.sparse then
    lacking = not spec.v_in_k and "backward without v_in_k"
      or spec.deterministic and "deterministic backward"
      or spec.invariant and "batch-invariant backward"
  elseif backward and (spec.v_in_k or spec.d_qk > 512) then
    lacking, with = "backward without lists", spec.v_in_k and "v_in_k" or "head dims above 512"
  elseif spec.cache_dtype == "e4m3" and spec.kv_block == 0 then
    lacking = "an e4m3 cache without kv_block"
  elseif spec.kv_block == 0 and (spec.cache_dtype ~= spec.dtype or spec.v_dtype ~= spec.dtype) then
    lacking = ("a cache of %s and %s under dtype %s"):format(spec.cache_dtype, spec.v_dtype,
      spec.dtype)
  elseif spec.q_dtype == "f32" and (spec.sparse or spec.kv_block > 0) then
    lacking = "q_dtype f32"
  end
  if lacking then
    return nil, ("%s has no kernel with %s"):format(lacking, with)
  elseif backward then
    return require(spec.sparse and "wide/listed_backward"
      or spec.family == "sm90" and "wide/backward" or "wide/portable_backward")
  end
  return require(spec.family == "sm90" and "wide/forward" or "wide/portable")
end
