// Backward attention where all the keys fit one tile, in one kernel. A step has two halves:
//
//   1. Each warp has 16 queries, and computes P, dS and all of dQ for them.
//   2. Each warp has 16 keys, and adds the team's P' dO to dV and dS' Q to dK.
//
// P and dS pass through shared memory. With whole rows at hand, delta is rowsum(P * dP), so O is
// not read.
//% include "short/strips.cuh"

namespace short_keys {

// 16 queries by 16 keys of P or dS, as four 8 x 8 matrices in a fragment's order.
struct Square {
    static constexpr u32 BYTES = 512;
    u32 address;

    DEVICE void store(Words4 x) const {
        //% if spec.capability >= 90 then
        store_matrices(address + 16 * lane_id(), x);
        //% else
        UNROLL for (int i = 0; i < 4; i++) store_shared1(own_pair(i), x.word[i]);
        //% end
    }
    DEVICE u32 own_pair(int i) const { return address + 128 * i + 4 * lane_id(); }

    // As a left operand whose rows are the keys.
    DEVICE Words4 transposed() const {
        const Words4 x = load_matrices_transposed(address + 16 * lane_id());
        return {{x.word[0], x.word[2], x.word[1], x.word[3]}};
    }
};

// With LOOPS, a block takes several steps, and dK and dV stay in registers meanwhile.
template <bool LOOPS, int STAGES> struct Backward {
    static constexpr u32 SQUARES = Team::KEY_BYTES;
    static constexpr u32 QUERIES = SQUARES + 2 * WARPS * WARPS * Square::BYTES;
    static constexpr bool CROWDED = LOOPS && 16 * WARPS + (D_QK + D_V) / 2 > 160;
    const fg_params &params;
    const Team team{params};
    int stage = 0;

    // Those of the team's warp of this rank. A stage is as large as the keys.
    DEVICE Rows<D_QK> q(int rank, int of) const {
        return {team.k(rank).address + QUERIES + of * Team::KEY_BYTES};
    }
    DEVICE Rows<D_V> d_o(int rank, int of) const {
        return {team.v(rank).address + QUERIES + of * Team::KEY_BYTES};
    }
    DEVICE Square p(int rank, int keys) const {
        return {shared_base() + SQUARES +
                2 * ((team.first_warp + rank) * WARPS + keys) * Square::BYTES};
    }
    DEVICE Square ds(int rank, int keys) const { return {p(rank, keys).address + Square::BYTES}; }

    DEVICE void load_queries(int step, int to, float (&lse)[2]) const {
        const QueryStrip strip = team.strip(params, step);
        if (!strip.exists) return;
        q(team.rank, to).fill(params.q, strip.slice, strip.row);
        d_o(team.rank, to).fill(params.d_o, strip.slice, strip.row);
        UNROLL for (int r = 0; r < 2; r++) {
            const u64 at = strip.slice.find(params.lse, strip.row + own_row(r));
            lse[r] = at ? load_global<float>(at) : -INF;
        }
    }

    // rowsum(dO * O) for one of this thread's rows.
    DEVICE float row_dot(const QueryStrip &strip, int r) const {
        const int row = strip.row + own_row(r);
        float sum = 0;
        ROLLED for (int column = first_column(); strip.slice.has(row) && column < D_V;
                    column += 8) {
            const u32 a = load_global<u32>(strip.slice.address(params.o, row) + 2 * column);
            const u32 b = load_global<u32>(strip.slice.address(params.d_o, row) + 2 * column);
            sum = fmaf(widen(a), widen(b), fmaf(widen(a >> 16), widen(b >> 16), sum));
        }
        return row_sum(sum);
    }

    // Row r's statistics, from this lane's sums of P and of P * dP.
    DEVICE RowStats finish_row(const QueryStrip &strip, int r, float lse, float total,
                               float sum) const {
        const float sink = SINKS ? load_global<float>(params.sinks + 4ull * strip.slice.head) : 0;
        total = row_sum(total) + (SINKS ? sink_probability(sink, lse) : 0);
        // What LSE's rounding cannot explain is the weight of other keys, as in ring attention.
        const bool complete =
            fast_log2(total) * LN_2 >= -0x1p-16f - 0x1p-22f * fabsf(lse) && total > 0;
        const bool empty = lse == -INF;
        RowStats stats;
        stats.lse = empty ? INF : lse;
        stats.correction = complete && is_large(lse) ? fast_reciprocal(total) : 1;
        stats.delta = row_sum(sum) * fast_reciprocal(total);
        const bool needs_o = !empty && !(complete && is_finite(stats.delta));
        if (__builtin_expect(vote_any(needs_o), 0)) {
            const float dot = row_dot(strip, r);
            if (needs_o) stats.delta = dot;
        }
        if (params.d_lse.address && !empty)
            stats.delta -=
                load_global<float>(strip.slice.address(params.d_lse, strip.row + own_row(r)));
        if (empty) stats.delta = 0;
        return stats;
    }

    // For the slow path, and the gradients of sinks and of a variant's tensors.
    DEVICE void save(const QueryStrip &strip, const RowStats (&rows)[2]) const {
        const int r = lane_id() % 4;
        const RowStats own = r ? rows[1] : rows[0];
        const u64 at = params.row_stats +
                       slot_of(params, strip.slice, (u32)strip.row / SLOT_ROWS) * Stats::BYTES +
                       Stats::place((u32)strip.row % SLOT_ROWS + own_row(r));
        if (r >= 2) return;
        store_global(at + Stats::OFFSET, Stats::in_offset(own.correction));
        store_global(at + Stats::DELTA, own.delta);
        store_global(at + Stats::LSE, own.lse);
    }

    // s becomes P times the scores' slopes, and dp is dropped as P was. Writes P for dV.
    DEVICE void weigh(const Site<false> &site, bool masked, const float (&lse)[2], Square out,
                      float (&s)[8], float (&dp)[8], float (&total)[2], float (&sum)[2]) const {
        float weight[8], slope[8], kept[8];
        UNROLL for (int e = 0; e < 8; e++) {
            const float own = lse[row_of(e)];
            weight[e] =
                probability_of(site.score(params, e, s[e], slope[e]), own == -INF ? INF : own);
            kept[e] = DROPOUT ? params.dropout.factor : 1;
        }
        if (SCORED || MASKED || masked) {
            site.look<0, 8>(params, [&](int e, bool seen) {
                seen &= !SCORED || lse[row_of(e)] != -INF;
                weight[e] = seen ? weight[e] : 0;
                if ($(variant.sloped)) slope[e] = seen ? slope[e] : 0;
            });
        }
        site.drop(params, kept);
        UNROLL for (int e = 0; e < 8; e++) {
            if (DROPOUT) dp[e] = kept[e] != 0 ? rounded_product(dp[e], kept[e]) : 0;
            total[row_of(e)] += weight[e];
            sum[row_of(e)] = fmaf(weight[e], dp[e], sum[row_of(e)]);
            s[e] = $(variant.sloped) ? weight[e] * slope[e] : weight[e];
            weight[e] *= kept[e];
        }
        out.store(packed_square(weight));
    }

    // Applies Stats::correction to what `weigh` has given.
    DEVICE static void correct(float (&s)[8], Square square, const RowStats (&rows)[2]) {
        UNROLL for (int i = 0; i < 4; i++) {
            const float factor = rows[i % 2].correction;
            const u32 pair = load_shared1(square.own_pair(i));
            store_shared1(square.own_pair(i),
                          pack_pair(widen(pair) * factor, widen(pair >> 16) * factor));
            s[2 * i] *= factor, s[2 * i + 1] *= factor;
        }
    }

    template <class Visit> DEVICE void for_each_key_strip(Visit visit) const {
        UNROLL for (int i = 0; i < WARPS; i++) {
            if (i > 0 && i >= team.key_strips) break;
            visit(i);
        }
    }

    DEVICE void take_queries(const QueryStrip &strip, const float (&lse)[2]) const {
        const Place place = team.place(params, strip);
        const int unmasked = team.mask(params).key_end(strip.row);
        float s[WARPS][8], dp[WARPS][8], total[2] = {}, sum[2] = {};
        const Held<D_QK> own_q(q(team.rank, stage));
        for_each_key_strip([&](int i) { own_q.multiply(s[i], team.k(i)); });
        const Held<D_V, !CROWDED> own_d_o(d_o(team.rank, stage));
        for_each_key_strip([&](int i) {
            own_d_o.multiply(dp[i], team.v(i));
            weigh(Site<false>::at(place, strip.row, 16 * i), 16 * i + 16 > unmasked, lse,
                  p(team.rank, i), s[i], dp[i], total, sum);
        });

        RowStats rows[2];
        UNROLL for (int r = 0; r < 2; r++) rows[r] = finish_row(strip, r, lse[r], total[r], sum[r]);
        if (__builtin_expect(vote_any(rows[0].correction != 1 || rows[1].correction != 1), 0)) {
            sync_warp();
            for_each_key_strip([&](int i) { correct(s[i], p(team.rank, i), rows); });
        }
        Words4 gradients[WARPS];
        for_each_key_strip([&](int i) {
            UNROLL for (int e = 0; e < 8; e++) s[i][e] *= dp[i][e] - rows[row_of(e)].delta;
            gradients[i] = packed_square(s[i]);
            ds(team.rank, i).store(gradients[i]);
        });
        save(strip, rows);

        write_dq<0>(strip, gradients);
    }

    // The columns from FIRST on, 64 at a time.
    template <int FIRST>
    DEVICE void write_dq(const QueryStrip &strip, const Words4 (&gradients)[WARPS]) const {
        float dq[(D_QK - FIRST < 64 ? D_QK - FIRST : 64) / 2] = {};
        for_each_key_strip([&](int i) { add_product(dq, gradients[i], team.k(i), FIRST); });
        check_gradient(params, dq);
        fg_view view = params.dq;
        view.address += 2 * FIRST;
        store_rows(view, strip.slice, strip.row, dq, {params.scale, params.scale});
        if constexpr (FIRST + 64 < D_QK) write_dq<FIRST + 64>(strip, gradients);
    }

    // Adds a step's part of dV, or of dK.
    template <bool VALUES, int N> DEVICE void take_keys(int step, float (&x)[N]) const {
        ROLLED for (int rank = 0, end = team.busy_warps(params, step); rank < end; rank++) {
            if constexpr (VALUES) {
                add_product(x, p(rank, team.rank).transposed(), d_o(rank, stage));
            } else {
                add_product(x, ds(rank, team.rank).transposed(), q(rank, stage));
            }
        }
    }

    // Where blocks split the steps, each leaves its sums to aux/backward_combine.cu.
    template <bool VALUES, int N> DEVICE void store(const float (&x)[N]) const {
        const int row = 16 * team.rank, splits = LOOPS && !PACKED ? params.short_splits : 1;
        const float factor = VALUES ? 1 : params.scale;
        check_gradient(params, x);
        if (splits == 1)
            return store_rows(VALUES ? params.dv : params.dk, team.keys, row, x, {factor, factor});
        const Slice sums = {team.keys.batch, team.keys.head * splits + team.split, team.keys.span};
        store_key_sums<VALUES>(params, sums, row, x);
    }

    DEVICE void run() {
        if (team.block_is_idle(params)) return;
        float lse[2] = {}, dk[D_QK / 2] = {}, dv[D_V / 2] = {};
        load_queries(team.first_step, 0, lse);
        team.load_keys(params);
        ROLLED for (int step = team.first_step;; step++) {
            const float own_lse[2] = {lse[0], lse[1]};
            await_copies();
            sync_block();
            if (STAGES > 1) load_queries(step + 1, stage ^ 1, lse);
            const QueryStrip strip = team.strip(params, step);
            if (strip.exists) take_queries(strip, own_lse);
            sync_block();
            if (team.has_keys()) {
                take_keys<true>(step, dv);
                if (!LOOPS) store<true>(dv);
                take_keys<false>(step, dk);
                if (!LOOPS) store<false>(dk);
            }
            if (!LOOPS || step + 1 >= team.end_step) break;
            if (STAGES > 1) {
                stage ^= 1;
            } else {
                sync_block();
                load_queries(step + 1, 0, lse);
            }
        }
        if (LOOPS && team.has_keys()) store<true>(dv), store<false>(dk);
    }
};

} // namespace short_keys

extern "C" __global__ void __launch_bounds__(32 * short_keys::WARPS, $(short.step.resident))
    fg_backward_short(const __grid_constant__ fg_params params) {
    short_keys::Backward<false, 1>{params}.run();
}

extern "C" __global__ void __launch_bounds__(32 * short_keys::WARPS, $(short.loop.resident))
    fg_backward_short_loop(const __grid_constant__ fg_params params) {
    short_keys::Backward<true, $(short.loop.stages)>{params}.run();
}
