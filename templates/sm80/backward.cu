// Backward attention with mma.sync, in three main launches. The first prepares row statistics. The
// second keeps key tiles resident and gives dK and dV.
//
// For each query tile that streams past its keys, the second computes, all transposed:
//
//   1. S = Q K' and dP = dO V'
//   2. P = exp(scale * S - LSE) and dS = P * (dP - delta)
//   3. dV += P' dO and dK += dS' Q
//
// That is KeyGradients::run, from sm80/backward_keys.cuh.
//
//% if tiling.fused then
// The second also adds up dQ, in fp32 and in whatever order blocks arrive, and the third
// rounds that.
//% else
// The third keeps query tiles resident and gives dQ. Every sum has a fixed order.
//% end

//% include "tile/prelude.cuh"
//% include "sm80/mainloop.cuh"
//% include "softmax/weights.cuh"
//% include "aux/backward_rows.cuh"
//% include "sm80/backward_keys.cuh"

extern "C" __global__ void __launch_bounds__(KeyGradients::THREADS, $(tiling.blocks))
    fg_backward_keys(const __grid_constant__ fg_params params) {
    const KeyGradients loop = {params};
    if (threadIdx.x < 32) loop.clear_all_padding();
    if (Work::take(loop)) loop.run();
}
//% if tiling.share then include "aux/backward_combine.cu" end
//% if not tiling.fused then

//% include "sm80/backward_queries.cuh"

extern "C" __global__ void __launch_bounds__(QueryGradients::THREADS, 1)
    fg_backward_queries(const __grid_constant__ fg_params params) {
    const QueryGradients loop = {{params}};
    if (Work::take(loop)) loop.accumulate();
}
//% end

//% include "aux/backward_repair.cu"
