// The kernels before and after backward's main ones. Each warp takes strips of the workspace.
//% include "mask/mask.cuh"
//% include "tile/row_products.cuh"
//% include "mask/visible.cuh"
//% include "schedule/query_tiles.cuh"
//% if skips_short then include "short/sequences.cuh" end

constexpr int ROW_WARPS = $(row_threads) / 32;

struct Strip {
    Slice slice;
    int row; // its first
    i64 slot;
    int index; // within the slot

    DEVICE u64 find(const fg_view &view, int r) const { return slice.find(view, row + own_row(r)); }
};

// Calls visit(strip) for each of this warp's strips. The last come first: the main kernel starts at
// the front and ends at the back, so the kernel that follows finds its data in L2.
template <class Visit> DEVICE void for_each_strip(const fg_params &params, Visit visit) {
    const i64 strips = params.batch ? params.slots * params.queries.heads * STRIPS : 0;
    const i64 stride = (i64)gridDim.x * ROW_WARPS;
    for (i64 i = strips - 1 - ((i64)blockIdx.x * ROW_WARPS + threadIdx.x / 32); i >= 0;
         i -= stride) {
        const i64 slot = (u64)i / STRIPS, number = (u64)slot / params.queries.heads;
        const QueryTile<SLOT_ROWS> tile(params, number);
        if (!tile.has(0)) continue;
        const int head = slot - number * params.queries.heads, index = i - slot * STRIPS;
        visit(Strip{{tile.batch, head, tile.span}, (int)tile.first + 16 * index, slot, index});
    }
}

// rowsum(dO * O), as the diagonal of a tensor-core product. That rounds just as dP does, so the
// two cancel exactly in a row that attends a single key. Lane 4g + g / 2 gets rows g and g + 8.
DEVICE void row_dots(const fg_params &params, const Strip &strip, float (&dot)[2]) {
    constexpr int ALL = (D_V + 31) / 32, GROUPS = ALL < 8 ? ALL : 8; // loaded at once
    float sums[2][4] = {};
    ROLLED for (int first = 0; first < ALL; first += GROUPS) {
        Words4 d_o[GROUPS][2], o[GROUPS][2];
        UNROLL for (int i = 0; i < 2 * GROUPS; i++) {
            d_o[i / 2][i % 2] = load_steps<D_V>(strip.find(params.d_o, i % 2), first + i / 2);
            o[i / 2][i % 2] = load_steps<D_V>(strip.find(params.o, i % 2), first + i / 2);
        }
        UNROLL for (int c = 0; c < GROUPS; c++) {
            UNROLL for (int r = 0; r < 2; r++) deal_steps(d_o[c][r]), deal_steps(o[c][r]);
            UNROLL for (int r = 0; r < 2; r++) multiply_steps(sums[r], d_o[c], o[c][r]);
        }
    }
    UNROLL for (int r = 0; r < 2; r++) dot[r] =
        own_row(0) % 2 ? sums[r][2 * r + 1] : sums[r][2 * r];
}

// The same sum as rowsum(P * dP). Among very few keys one often takes nearly all the weight, and
// its dP then cancels with the sum so closely that the rounding of O would show.
DEVICE void few_key_dots(const fg_params &params, const Strip &strip, Span span, float (&dot)[2]) {
    const Slice keys = {strip.slice.batch, strip.slice.head / params.group, span};
    const Mask mask(params, strip.slice.span.length, span.length);
    float s[4] = {}, dp[4] = {};
    multiply_rows<D_QK>(s, {strip.find(params.q, 0), strip.find(params.q, 1)},
                        keys.find(params.k, own_row(0)));
    multiply_rows<D_V>(dp, {strip.find(params.d_o, 0), strip.find(params.d_o, 1)},
                       keys.find(params.v, own_row(0)));
    UNROLL for (int i = 0; i < 4; i++) s[i] = params.scale < 0 ? -s[i] : s[i];
    hide_from(s, mask.key_end(strip.row + own_row(0)), mask.key_end(strip.row + own_row(1)), -INF);
    UNROLL for (int r = 0; r < 2; r++) {
        const float top = row_max(fmaxf(s[2 * r], s[2 * r + 1]));
        float total = 0, sum = 0;
        UNROLL for (int i = 2 * r; i < 2 * r + 2; i++) {
            if (s[i] == -INF) continue;
            const float weight = fast_exp2((s[i] - top) * fabsf(params.scale) * LOG2_E);
            total += weight, sum += weight * dp[i];
        }
        dot[r] = row_sum(sum) * fast_reciprocal(row_sum(total));
    }
}

// Calls visit(site, first, unmasked) for each 8 keys, from `first` on, that a strip may see. If
// `unmasked`, it sees them all.
template <class Visit>
DEVICE void for_each_key_step(const fg_params &params, const Strip &strip, const Place &place,
                              Visit visit) {
    const StreamedTiles<false, 16, FG_MAP_CELL> tiles = {place, strip.row};
    VisibleTileIterator iterator = {tiles.tiles(params)};
    int tile;
    for (bool unmasked; iterator.next(params, tiles, tile, unmasked);) {
        const int end = min((tile + 1) * FG_MAP_CELL, place.len_k);
        ROLLED for (int first = tile * FG_MAP_CELL; first < end; first += 8)
            visit(Site<false>::at(place, strip.row, first), first, unmasked);
    }
}

// The factors of Stats::correction, from the sum of P over all keys.
DEVICE void find_corrections(const fg_params &params, const Strip &strip, Span span,
                             const float (&lse)[2], float (&correction)[2]) {
    const Slice keys = {strip.slice.batch, strip.slice.head / params.group, span};
    const Place place = place_of(params, keys.batch, strip.slice.head, strip.slice.span, span);
    float sums[2] = {};
    //% if spec.sparse then
    wide::add_listed_weights(params, place, keys, strip.row, lse, sums);
    //% else
    const HeldRows<D_QK> q({strip.find(params.q, 0), strip.find(params.q, 1)});
    for_each_key_step(params, strip, place, [&](const Site<false> &site, int first, bool unmasked) {
        float s[4] = {}, slope;
        q.multiply(s, keys.find(params.k, first + own_row(0)));
        UNROLL for (int i = 0; i < 4; i++) {
            const float p = probability_of(site.score(params, i, s[i], slope), lse[row_of(i)]);
            sums[row_of(i)] += unmasked || site.sees(params, i) ? p : 0;
        }
    });
    //% end
    const float sink = SINKS ? load_global<float>(params.sinks + 4ull * place.head) : -INF;
    UNROLL for (int r = 0; r < 2; r++) {
        const float total = row_sum(sums[r]) + sink_probability(sink, lse[r]);
        // What LSE's rounding cannot explain is the weight of other keys, as in ring attention.
        const bool complete = fast_log2(total) * LN_2 >= -0x1p-22f * fabsf(lse[r]) && total > 0;
        correction[r] = complete ? fast_reciprocal(total) : 1;
    }
}

// Whether all GQA splits of a key head add to the same sums of dK and dV, in no fixed order.
constexpr bool ADDS_SPLITS = $(adds_splits);

// Leaves a warp's rows of a split's dK or dV to fg_backward_combine.
template <bool VALUES, int N>
DEVICE void store_key_sums(const fg_params &params, Slice sums, int row, const float (&x)[N]) {
    UNROLL for (int r = 0; r < 2; r++) {
        const u64 at = sums.address(params.key_sums, row + own_row(r)) +
                       4 * (first_column() + (VALUES ? D_QK : 0));
        if (!sums.has(row + own_row(r))) continue;
        UNROLL for (int i = 2 * r; i < N; i += 4) {
            if (ADDS_SPLITS) add_global(at + 4 * column_of(i), Floats2{x[i], x[i + 1]});
            if (!ADDS_SPLITS) store_global(at + 4 * column_of(i), Floats2{x[i], x[i + 1]});
        }
    }
}

DEVICE void clear_key_sums(const fg_params &params) {
    const u64 bytes =
        params.gqa_splits > 1 ? (PACKED ? 1 : params.batch) * params.key_sums.batch : 0;
    constexpr u64 BLOCK_BYTES = 32 * ROW_WARPS * sizeof(Words4);
    ROLLED for (u64 at = blockIdx.x * BLOCK_BYTES + threadIdx.x * sizeof(Words4); at < bytes;
                at += gridDim.x * BLOCK_BYTES) store_global(params.key_sums.address + at, Words4{});
}

// Writes the row statistics, and zeroes the tile counters and the sums that the main loop adds to.
extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS, 1)
    fg_backward_prepare(const __grid_constant__ fg_params params) {
    if (blockIdx.x == 0 && threadIdx.x < 2 * FG_COUNTERS) {
        store_global(params.counters + 4 * threadIdx.x, 0u);
    }
    //% if skips_short then
    if (all_are_short(params)) return;
    //% end
    if constexpr (ADDS_SPLITS) clear_key_sums(params);
    //% if ordered then
    // All of them, since offsets that are out of order can lead the main loop to any slot.
    ROLLED for (i64 slot = (i64)blockIdx.x * 32 * ROW_WARPS + threadIdx.x;
                slot < params.slots * params.queries.heads; slot += (i64)gridDim.x * 32 * ROW_WARPS)
        store_global(dq_semaphore(params, slot), 0u);
    //% end
    for_each_strip(params, [&](const Strip &strip) {
        //% if skips_short then
        if (is_short(params, strip.slice.batch)) return;
        //% end
        const bool owner = lane_id() % 4 == own_row(0) / 2;
        float lse[2], d_lse[2], dot[2];
        UNROLL for (int r = 0; r < 2; r++) {
            const int row = strip.row + own_row(r);
            const bool wanted = strip.slice.has(row);
            lse[r] = wanted ? load_global<float>(strip.slice.address(params.lse, row)) : -INF;
            d_lse[r] = wanted && params.d_lse.address
                           ? load_global<float>(strip.slice.address(params.d_lse, row))
                           : 0;
        }
        const Span keys = span_of(params.keys, strip.slice.batch);
        constexpr bool PLAIN = !(SCORED || MASKED || SINKS || DROPOUT || $(spec.sparse));
        if (PLAIN && keys.length > 1 && keys.length <= 8) {
            few_key_dots(params, strip, keys, dot);
        } else {
            row_dots(params, strip, dot);
        }

        const u64 stats = params.row_stats + strip.slot * Stats::BYTES;
        float correction[2];
        const bool large = vote_any(is_large(lse[0]) | is_large(lse[1]));
        if (__builtin_expect(large, 0)) find_corrections(params, strip, keys, lse, correction);
        UNROLL for (int r = 0; r < 2; r++) {
            const bool empty = lse[r] == -INF;
            const u64 at = stats + Stats::place(16 * strip.index + own_row(r));
            if (!owner) continue;
            const float offset =
                is_large(lse[r]) ? Stats::in_offset(correction[r]) : lse[r] * LOG2_E;
            store_global(at + Stats::OFFSET, empty ? INF : offset);
            store_global(at + Stats::DELTA, empty ? 0 : dot[r] - d_lse[r]);
            store_global(at + Stats::LSE, empty ? INF : lse[r]);
        }
        const u32 flag = large || !is_finite(params.scale_log2);
        if (lane_id() == 0) store_global(stats + Stats::LARGE + 4 * strip.index, flag);
        //% if tiling.fused and not ordered then

        const u64 sums = params.dq_sums + (strip.slot * STRIPS + strip.index) * STRIP_SUM_BYTES;
        UNROLL for (int c = 0; c < D_QK / 8; c++) store_global(sums + chunk_offset(c), Words4{});
        //% end
    });
}
//% if tiling.fused then

// Scales and rounds the sums of dQ.
extern "C" __global__ void __launch_bounds__($(finish_bounds))
    fg_backward_finish(const __grid_constant__ fg_params params) {
    for_each_strip(params, [&](const Strip &strip) {
        const u64 sums = params.dq_sums + (strip.slot * STRIPS + strip.index) * STRIP_SUM_BYTES;
        float dq[D_QK / 2];
        UNROLL for (int c = 0; c < D_QK / 8; c++) {
            //% if spec.capability == 90 then
            const Words4 chunk = load_global<Words4>(sums + chunk_offset(c));
            UNROLL for (int i = 0; i < 4; i++) dq[4 * c + i] = as_float(chunk.word[i]);
            //% else
            UNROLL for (int i = 4 * c; i < 4 * c + 4; i++) dq[i] =
                load_global<float>(sums + word_offset(i));
            //% end
        }
        //% if ordered then
        const bool stored = load_global<u32>(dq_semaphore(params, strip.slot));
        UNROLL for (int i = 0; i < D_QK / 2; i++) dq[i] = stored ? dq[i] : 0;
        //% end
        check_gradient(params, dq);
        store_rows(params.dq, strip.slice, strip.row, dq, {params.scale, params.scale});
    });
}
//% end
