// The gradients of a variant's tensors. A warp keeps a strip of Q and of dO, and works out S and dP
// again for each key that it may see, straight from global memory.
//% include "common/visible.cuh"

// A strip's rows, as the left operand of products with keys or values.
template <int WIDTH> struct StripRows {
    static constexpr int GROUPS = (WIDTH + 31) / 32;
    Words4 steps[GROUPS][2];

    DEVICE StripRows(const fg_view &view, const Strip &strip) {
        UNROLL for (int i = 0; i < 2 * GROUPS; i++) {
            Words4 &x = steps[i / 2][i % 2];
            x = load_steps(view, strip.slice, strip.row + own_row(i % 2), i / 2, WIDTH);
            deal_steps(x);
        }
    }

    // Adds the products with the 8 rows from `first` on.
    DEVICE void multiply(float (&sums)[4], const fg_view &view, Slice keys, int first) const {
        Words4 y[GROUPS];
        UNROLL for (int c = 0; c < GROUPS; c++) y[c] =
            load_steps(view, keys, first + own_row(0), c, WIDTH);
        UNROLL for (int c = 0; c < GROUPS; c++) {
            const Words4(&x)[2] = steps[c];
            deal_steps(y[c]);
            UNROLL for (int w = 0; w < 4; w += 2) {
                mma_sync(sums, {x[0].word[w], x[1].word[w], x[0].word[w + 1], x[1].word[w + 1]},
                         {y[c].word[w], y[c].word[w + 1]});
            }
        }
    }
};

DEVICE void add_strip_gradients(const fg_params &params, const Strip &strip) {
    const Slice keys = {strip.slice.batch, strip.slice.head / params.group,
                        key_span(params, strip.slice.batch)};
    const Place place = place_of(params, keys.batch, strip.slice.head, strip.slice.span, keys.span);
    const StripRows<D_QK> q(params.q, strip);
    const StripRows<D_V> d_o(params.d_o, strip);
    const Dice dice(params, place);
    float lse[2], delta[2];
    UNROLL for (int r = 0; r < 2; r++) {
        const u64 at = params.row_stats + strip.slot * Stats::BYTES +
                       Stats::place(16 * strip.index + own_row(r));
        lse[r] = load_global<float>(at + Stats::LSE);
        delta[r] = load_global<float>(at + Stats::DELTA);
    }

    // Calls visit(site, i, product, P, dP) for each of this lane's scores that has any weight.
    auto for_each_score = [&](auto visit) {
        const Passing<false, 16, FG_MAP_CELL> tiles = {place, strip.row};
        TileWalk walk = {tiles.tiles()};
        int tile;
        for (bool open; walk.next(params, tiles, tile, open);) {
            const int end = min((tile + 1) * FG_MAP_CELL, place.len_k);
            ROLLED for (int first = tile * FG_MAP_CELL; first < end; first += 8) {
                float s[4] = {}, dp[4] = {}, slope;
                q.multiply(s, params.k, keys, first);
                d_o.multiply(dp, params.v, keys, first);
                const Site<false> site = Site<false>::at(place, strip.row, first);
                UNROLL for (int i = 0; i < 4; i++) {
                    const float own = lse[row_of(i)];
                    const float p = fast_exp2((site.score(params, i, s[i], slope) - own) * LOG2_E);
                    if (own == INF || p == 0 || !(open || site.sees(params, i))) continue;
                    if (DROPOUT && !dice.keeps(params, site.query(i), site.key(i))) dp[i] = 0;
                    visit(site, i, s[i], p, DROPOUT ? dp[i] * params.dropout.factor : dp[i]);
                }
            }
        }
    };

    // The stored delta has O's rounding in it. That error is the same for a whole row, so it adds
    // up where keys share an element. There, delta is moved until the row's dS sum to dLSE.
    if (keys_share_gradients(params, place)) {
        float sums[2] = {};
        for_each_score([&](const Site<false> &, int i, float, float p, float dp) {
            sums[row_of(i)] += p * (dp - delta[row_of(i)]);
        });
        const float sink = SINKS ? load_global<float>(params.sinks + 4ull * place.head) : -INF;
        UNROLL for (int r = 0; r < 2; r++) {
            const int row = strip.row + own_row(r);
            delta[r] += row_sum(sums[r]) - fast_exp2((sink - lse[r]) * LOG2_E) * delta[r];
            if (params.d_lse.address && strip.slice.has(row)) {
                delta[r] -= load_global<float>(strip.slice.address(params.d_lse, row));
            }
        }
    }

    traced::Owed owed[2][GRADIENT_READS];
    for_each_score([&](const Site<false> &site, int i, float dot, float p, float dp) {
        const int r = row_of(i);
        variant_gradients(params, place, site.row[r], site.column, 0, column_of(i), dot,
                          p * (dp - delta[r]), owed[r]);
    });
    UNROLL for (int i = 0; i < 2 * GRADIENT_READS; i++) owed[i % 2][i / 2].pay();
}

extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS)
    fg_backward_inputs(const __grid_constant__ fg_params params) {
    bool wanted = false;
    UNROLL for (const fg_input_tensor &tensor : params.inputs.tensor) wanted |=
        tensor.gradient != 0;
    if (!wanted) return;
    for_each_strip(params, [&](const Strip &strip) {
        if (strip.slice.has(strip.row)) add_strip_gradients(params, strip);
    });
}
