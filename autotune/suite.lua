-- What `flashgen tune` tunes when it is given nothing, the most used problems first.
for _, d in ipairs { 128, 64, 256 } do
  kernels { pass = { "forward", "backward" }, d = d, causal = { true, false },
    n = { 4096, 1024, 16384 } }
end
