// Combines the splits of schedule/key_splits.cuh. A warp takes 32 columns of a row: eight lanes
// have four columns each, and four such groups take the splits side by side.
//% include "aux/combine.cuh"
//% include "schedule/query_tiles.cuh"

DEVICE void combine_columns(const fg_params &params, Slice queries, int query, int first) {
    const int member = (u32)queries.head % params.group, head = queries.head - member;
    const u32 packed_row = query * params.group + member;
    const u32 partial = PACKS_HEADS
                            ? first_partial(params, {queries.batch, head, queries.span}, packed_row)
                            : first_partial(params, queries, query);
    const u32 chunk = first / 4 + lane_id() % 8;
    CombinedRow<1> sums;
    sums.add<4>(
        params, lane_id() / 8, 4, params.key_splits,
        [&](int split) { return PartialRow::address(params, partial + split); }, PartialRow::SUMS,
        [&](int) { return min(16 * chunk, PartialRow::SUMS - 16); });
    sums.add_lane(params, 8), sums.add_lane(params, 16);

    const Row row(params, queries.batch, queries.span, head, packed_row);
    const float factor = finalize(params, row, sums.top, sums.total, first + lane_id() == 0);
    UNROLL for (int c = 0; c < 4; c += 2) {
        const int column = chunk / 4 * 16 + 4 * c + first_column();
        if (lane_id() < 8 && column < D_V)
            store_pair(row.address(params.o), column, sums.o[c] * factor, sums.o[c + 1] * factor);
    }
    if (__builtin_expect(vote_any(sums.spoilt()), 0)) {
        const Place place =
            place_of(params, queries.batch, head, queries.span, key_span(params, queries.batch));
        float o[16];
        repair_values(params, o, first, packed_site(params, place, packed_row, 0),
                      only_first_row(sums.top, factor));
    }
}

extern "C" __global__ void __launch_bounds__($(planned.combine_threads), 1)
    fg_combine_splits(const __grid_constant__ fg_params params) {
    constexpr u32 WARPS = $(planned.combine_threads) / 32, PARTS = (D_V + 31) / 32;
    let_later_kernels_start();
    wait_for_earlier_kernels();
    const u32 heads = params.queries.heads;
    const u32 count = QueryTile<1>::count(params, params.batch) * heads * PARTS;
    ROLLED for (u32 i = blockIdx.x * WARPS + threadIdx.x / 32; i < count; i += gridDim.x * WARPS) {
        const QueryTile<1> query(params, i / PARTS / heads);
        if (!query.has(0) || overruns(params, query.batch)) continue;
        combine_columns(params, {query.batch, (int)(i / PARTS % heads), query.span}, query.first,
                        i % PARTS * 32);
    }
}
