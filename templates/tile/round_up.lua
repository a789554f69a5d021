--- The least multiple of `step` that is at least `x`.
---@param x integer
---@param step integer
---@return integer
return function(x, step)
  return (x + step - 1) // step * step
end
