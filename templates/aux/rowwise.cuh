// Kernels in which a warp takes one head of one query at a time.
//% include "tile/fragment.cuh"
//% include "schedule/sequence.cuh"

constexpr int WARPS = $(tiling.m);

// Calls visit(slice, row) for this warp's share. A packed tensor counts as one sequence.
template <class Visit> DEVICE void for_each_row(const fg_params &params, Visit visit) {
    const fg_side &side = params.queries;
    const u64 count = (u64)(PACKED ? 1 : params.batch) * side.rows * side.heads;
    ROLLED for (u64 i = (u64)blockIdx.x * WARPS + threadIdx.x / 32; i < count;
                i += (u64)gridDim.x * WARPS) {
        const u64 token = i / side.heads;
        const int batch = PACKED ? 0 : token / side.rows;
        visit(Slice{batch, (int)(i - token * side.heads), {0, side.rows}},
              (int)(token - (u64)batch * side.rows));
    }
}
