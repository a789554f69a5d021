// Adds up the GQA splits of dK and dV in order, unless they have added to one sum, and rounds them.
// A thread takes eight columns at a time, and there are fewer than 2^32 such chunks.
extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS, 8)
    fg_backward_combine(const __grid_constant__ fg_params params) {
    constexpr u32 THREADS = 32 * ROW_WARPS, CHUNKS = (D_QK + D_V) / 8;
    const u32 heads = params.keys.heads, rows = params.keys.rows;
    const int splits = ADDS_SPLITS ? 1 : params.gqa_splits;
    const u32 count = (PACKED ? 1 : params.batch) * rows * heads * CHUNKS;
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
        const u32 column = i % CHUNKS * 8, line = i / CHUNKS, token = line / heads;
        const u64 from =
            params.key_sums.address + (u64)line * splits * params.key_sums.head + 4 * column;
        float sum[8] = {};
        _Pragma("unroll 4") for (int split = 0; split < splits; split++) {
            UNROLL for (int half = 0; half < 2; half++) {
                const Words4 x =
                    load_global<Words4>(from + split * params.key_sums.head + 16 * half);
                UNROLL for (int c = 0; c < 4; c++) sum[4 * half + c] += as_float(x.word[c]);
            }
        }
        const bool of_keys = column < D_QK;
        const float factor = of_keys ? params.scale : 1;
        Words4 pairs;
        UNROLL for (int c = 0; c < 4; c++) pairs.word[c] =
            pack_pair(sum[2 * c] * factor, sum[2 * c + 1] * factor);
        const Slice slice = {(int)(token / rows), (int)(line % heads), {0, (int)rows}};
        store_global(slice.address(of_keys ? params.dk : params.dv, token % rows) +
                         2 * (of_keys ? column : column - D_QK),
                     pairs);
    }
}
