// The sinks' gradient. A sink is a key without a value, so its dS is -P * delta. One block sums
// that over the rows of a head, always in the same order.
//% include "schedule/query_tiles.cuh"

DEVICE float warp_total(float x) {
    UNROLL for (int mask = 1; mask < 32; mask *= 2) x += as_float(shuffle_xor(as_bits(x), mask));
    return x;
}

extern "C" __global__ void __launch_bounds__($(sink_threads))
    fg_backward_sinks(const __grid_constant__ fg_params params) {
    constexpr int BLOCK = $(sink_threads);
    if (!params.d_sinks) return;
    const i64 rows = QueryTile<SLOT_ROWS>::count(params, params.batch) * SLOT_ROWS;
    ROLLED for (u32 head = blockIdx.x; head < (u32)params.queries.heads; head += gridDim.x) {
        const float sink = load_global<float>(params.sinks + 4ull * head);
        float sum = 0;
        ROLLED for (i64 i = threadIdx.x; i < rows; i += BLOCK) {
            const int row = i % SLOT_ROWS;
            const QueryTile<SLOT_ROWS> tile(params, i / SLOT_ROWS);
            if (!tile.has(row)) continue;
            const RowStats stats(params, {tile.batch, (int)head, tile.span}, tile.first + row);
            sum -= sink_probability(sink, stats.lse) * stats.correction * stats.delta;
        }
        sum = warp_total(sum);
        if (lane_id() == 0) store_shared1(shared_base() + threadIdx.x / 32 * 4, as_bits(sum));
        sync_block();
        sum = lane_id() < BLOCK / 32 ? as_float(load_shared1(shared_base() + lane_id() * 4)) : 0;
        sum = warp_total(sum);
        if (threadIdx.x == 0) store_global(params.d_sinks + 4ull * head, sum);
        sync_block();
    }
}
