// Backward attention on Hopper, in three main launches. The first prepares row statistics. The
// second keeps key tiles resident and gives dK and dV.
//
// For each query tile that streams past its keys, the second computes, all transposed:
//
//   1. S = Q K' and dP = dO V'
//   2. P = exp(scale * S - LSE) and dS = P * (dP - delta)
//   3. dV += P' dO and dK += dS' Q
//
// That is the loop in KeyGradients. A producer warp feeds it by TMA.
//
//% if tiling.fused then
// The second also adds up dQ in fp32, and the third rounds that. Blocks add as they arrive, or in
// deterministic mode in the order of their keys.
//% else
// The third keeps query tiles resident and gives dQ. Every sum has a fixed order.
//% end
//% if tiling.saved then
// Where the workspace has room for dS, the second saves it and the third only multiplies it by K.
// The two then alternate, a round of heads at a time.
//% end

//% include "tile/prelude.cuh"
//% include "sm90/pipeline.cuh"
//% include "softmax/weights.cuh"

constexpr int DEPTH_QK = round_up(D_QK, 16), DEPTH_V = round_up(D_V, 16);
constexpr bool PINGPONG = $(tiling.pingpong);
constexpr bool STREAMS = $(tiling.stream > 0); // a variant's dense inputs come as tiles
//% if tiling.stream > 0 then include "sm90/input_fragment.cuh" end

//% include "aux/backward_rows.cuh"
//% if tiling.saved then include "sm90/saved.cuh" end
//% include "sm90/key_loop.cuh"
//% include(tiling.paired and "sm90/backward_paired.cuh" or "sm90/backward_keys.cuh")

extern "C" __global__ void __launch_bounds__($(keys.threads), 1)
    fg_backward_keys(const __grid_constant__ fg_params params) {
    run_warp_specialised<KeyGradients>(params);
}
//% if tiling.share then include "aux/backward_combine.cu" end
//% if not tiling.fused then

//% include "sm90/backward_queries.cuh"

extern "C" __global__ void __launch_bounds__($(queries.threads), 1)
    fg_backward_queries(const __grid_constant__ fg_params params) {
    run_warp_specialised<QueryGradients>(params);
}
//% end
//% if tiling.saved then

//% include "sm90/backward_saved.cuh"

extern "C" __global__ void __launch_bounds__($(saved.threads), 1)
    fg_backward_saved(const __grid_constant__ fg_params params) {
    run_warp_specialised<SavedGradients>(params);
}
//% end

//% include "aux/backward_repair.cu"
