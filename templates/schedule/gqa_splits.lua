-- Among how many blocks backward splits the query heads of a group. Few key tiles leave processors
-- idle, and more splits cost a trip through memory each.

--- Values for a launch program. They need `key_tiles`, `key_rows`, `slots` and `fewest_splits`.
---@type table<string, Expression>
return {
  -- Times are counted in steps of the loop over keys, each of one query tile and one head.
  SETTING_UP = 2,
  THROUGH_MEMORY = 3,
  -- Of tiles that each take `fixed` and up to `most` more; causal ones half of that on average.
  ["loop_time(count, most, fixed)"] = [[causal
    ? max(most + fixed, (most / 2 + fixed) * (1.0 * count / processors + 0.25))
    : (most + fixed) * cdiv(count, processors)]],

  most_split_tiles = "5 * processors",
  steps = "1.0 * cdiv(slots, batch)",
  ["split_time(n)"] = [[n > 1
    ? THROUGH_MEMORY + loop_time(n * key_tiles, cdiv(group, n) * steps, SETTING_UP + THROUGH_MEMORY)
    : loop_time(key_tiles, group * steps, SETTING_UP)]],
  best_splits = [[max(fewest_splits,
    argmin(n, 1, key_tiles && batch && min(group, most_split_tiles / key_tiles), 0.97,
      split_time(n)))]],

  -- Causal tiles that take several heads drift apart, so that L2 no longer holds what they stream,
  -- and the longest ones end late. fg_backward_combine counts its chunks in 32 bits.
  LONGEST_TILE = 128,
  balanced_splits = [[key_tiles && batch && key_tiles * key_rows * (d_qk + d_v) < 17179869184
    ? cdiv(group, max(LONGEST_TILE / max(cdiv(slots, batch), 1), 1)) : 1]],
}
