// The kernels before and after the backward sweeps. Each warp takes strips of the workspace.
//% include "ptx/mma.cuh"
//% include "common/mask.cuh"

constexpr int ROW_WARPS = $(row_threads) / 32;

struct Strip {
    Slice slice;
    int row; // its first
    i64 slot;
    int index; // within the slot
};

// Calls visit(strip) for this warp's share. The last come first: the sweep starts at the front and
// ends at the back, so both neighbours of this kernel find their data in L2.
template <class Visit> DEVICE void for_each_strip(const fg_params &params, Visit visit) {
    const i64 strips = params.batch ? params.slots * params.queries.heads * STRIPS : 0;
    const i64 stride = (i64)gridDim.x * ROW_WARPS;
    for (i64 i = strips - 1 - ((i64)blockIdx.x * ROW_WARPS + threadIdx.x / 32); i >= 0;
         i -= stride) {
        const i64 slot = (u64)i / STRIPS, tile = (u64)slot / params.queries.heads;
        int batch = 0;
        if (PACKED) {
            for (int after = params.batch; after - batch > 1;) {
                const int middle = batch + (after - batch) / 2;
                const Span span = {offset_of(params.queries, middle), 0};
                (first_slot(middle, span) <= tile ? batch : after) = middle;
            }
        } else {
            batch = (u64)tile / first_slot(1, span_of(params.queries, 0));
        }
        const Span span = span_of(params.queries, batch);
        const i64 first = (tile - first_slot(batch, span)) * SLOT_ROWS;
        if (first < 0 || first >= span.length) continue;
        const int head = slot - tile * params.queries.heads, index = i - slot * STRIPS;
        visit(Strip{{batch, head, span}, (int)first + 16 * index, slot, index});
    }
}

// Columns 32c to 32c + 31 of a row, dealt to its quad as two steps of a product.
DEVICE Words4 load_steps(const fg_view &view, Slice slice, int row, int c, int width = D_V) {
    const int column = 32 * c + lane_id() % 4 * 8;
    if (!slice.has(row) || column >= width) return {};
    return load_global<Words4>(slice.address(view, row) + 2 * column);
}

DEVICE void deal_steps(Words4 &x) {
    const bool second = lane_id() & 2;
    UNROLL for (int i = 0; i < 2; i++) {
        const u32 got = shuffle_xor(second ? x.word[i] : x.word[2 + i], 2);
        x.word[i] = second ? got : x.word[i];
        x.word[2 + i] = second ? x.word[2 + i] : got;
    }
}

// rowsum(dO * O), as the diagonal of a tensor-core product. That rounds just as dP does, so the
// two cancel exactly in a row that attends a single key. Lane 4g + g / 2 gets rows g and g + 8.
DEVICE void row_dots(const fg_params &params, const Strip &strip, float (&dot)[2]) {
    constexpr int GROUPS = (D_V + 31) / 32;
    Words4 d_o[GROUPS][2], o[GROUPS][2];
    UNROLL for (int i = 0; i < 2 * GROUPS; i++) {
        const int row = strip.row + own_row(i % 2);
        d_o[i / 2][i % 2] = load_steps(params.d_o, strip.slice, row, i / 2);
        o[i / 2][i % 2] = load_steps(params.o, strip.slice, row, i / 2);
    }
    float sums[2][4] = {};
    UNROLL for (int c = 0; c < GROUPS; c++) {
        UNROLL for (int r = 0; r < 2; r++) deal_steps(d_o[c][r]), deal_steps(o[c][r]);
        UNROLL for (int w = 0; w < 4; w += 2) {
            const u32 a[4] = {d_o[c][0].word[w], d_o[c][1].word[w], d_o[c][0].word[w + 1],
                              d_o[c][1].word[w + 1]};
            UNROLL for (int r = 0; r < 2; r++) {
                const u32 b[2] = {o[c][r].word[w], o[c][r].word[w + 1]};
                mma_sync(sums[r], a, b);
            }
        }
    }
    UNROLL for (int r = 0; r < 2; r++) dot[r] =
        own_row(0) % 2 ? sums[r][2 * r + 1] : sums[r][2 * r];
}

// The products of a strip's rows with the first 8 of `keys`.
template <int WIDTH>
DEVICE void multiply_first_keys(float (&sums)[4], const fg_view &left, const Strip &strip,
                                const fg_view &right, Slice keys) {
    ROLLED for (int c = 0; c < (WIDTH + 31) / 32; c++) {
        Words4 x[3] = {load_steps(left, strip.slice, strip.row + own_row(0), c, WIDTH),
                       load_steps(left, strip.slice, strip.row + own_row(1), c, WIDTH),
                       load_steps(right, keys, own_row(0), c, WIDTH)};
        UNROLL for (int i = 0; i < 3; i++) deal_steps(x[i]);
        UNROLL for (int w = 0; w < 4; w += 2) {
            mma_sync(sums, {x[0].word[w], x[1].word[w], x[0].word[w + 1], x[1].word[w + 1]},
                     {x[2].word[w], x[2].word[w + 1]});
        }
    }
}

// The same sum as rowsum(P * dP). Among very few keys one often takes nearly all the weight, and
// its dP then cancels with the sum so closely that the rounding of O would show.
DEVICE void few_key_dots(const fg_params &params, const Strip &strip, Span span, float (&dot)[2]) {
    const Slice keys = {strip.slice.batch, strip.slice.head / params.group, span};
    const Mask mask(params, strip.slice.span.length, span.length);
    float s[4] = {}, dp[4] = {};
    multiply_first_keys<D_QK>(s, params.q, strip, params.k, keys);
    multiply_first_keys<D_V>(dp, params.d_o, strip, params.v, keys);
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

// Writes the row statistics, and zeroes the tile counters and the sums of dQ.
extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS)
    fg_backward_prepare(const __grid_constant__ fg_params params) {
    if (blockIdx.x == 0 && threadIdx.x < 2 * FG_COUNTERS) {
        store_global(params.counters + 4 * threadIdx.x, 0u);
    }
    for_each_strip(params, [&](const Strip &strip) {
        const bool owner = lane_id() % 4 == own_row(0) / 2;
        float lse[2], d_lse[2], dot[2];
        UNROLL for (int r = 0; r < 2; r++) {
            const int row = strip.row + own_row(r);
            const bool wanted = owner && strip.slice.has(row);
            lse[r] = wanted ? load_global<float>(strip.slice.address(params.lse, row)) : -INF;
            d_lse[r] = wanted && params.d_lse.address
                           ? load_global<float>(strip.slice.address(params.d_lse, row))
                           : 0;
        }
        const Span keys = span_of(params.keys, strip.slice.batch);
        if (!(SCORED || MASKED || SINKS || DROPOUT) && keys.length > 1 && keys.length <= 8) {
            few_key_dots(params, strip, keys, dot);
        } else {
            row_dots(params, strip, dot);
        }

        const u64 stats = params.row_stats + strip.slot * Stats::BYTES;
        bool large = false;
        UNROLL for (int r = 0; r < 2; r++) {
            const bool empty = lse[r] == -INF;
            const u64 at = stats + Stats::place(16 * strip.index + own_row(r));
            large |= !empty && !(fabsf(lse[r] * LOG2_E) <= FUSED_LIMIT);
            if (!owner) continue;
            store_global(at + Stats::OFFSET, empty ? INF : lse[r] * LOG2_E);
            store_global(at + Stats::DELTA, empty ? 0 : dot[r] - d_lse[r]);
            store_global(at + Stats::LSE, empty ? INF : lse[r]);
        }
        large = vote_any(large || !(fabsf(params.scale_log2) < INF));
        if (lane_id() == 0) store_global(stats + Stats::LARGE + 4 * strip.index, (u32)large);
        //% if tiling.fused then

        const u64 sums = params.dq_sums + (strip.slot * STRIPS + strip.index) * STRIP_SUM_BYTES;
        UNROLL for (int c = 0; c < D_QK / 8; c++) store_global(sums + chunk_offset(c), Words4{});
        //% end
    });
}
//% if tiling.fused then

// Scales and rounds the sums of dQ.
extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS)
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
        store_rows(params.dq, strip.slice, strip.row, dq, {params.scale, params.scale});
    });
}
//% end
