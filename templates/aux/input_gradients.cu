// The gradients of a variant's tensors. A warp keeps a strip of Q and of dO, and works out S and dP
// again for each key that it may see, straight from global memory.

DEVICE void add_strip_gradients(const fg_params &params, const Strip &strip) {
    const Slice keys = {strip.slice.batch, strip.slice.head / params.group,
                        key_span(params, strip.slice.batch)};
    const Place place = place_of(params, keys.batch, strip.slice.head, strip.slice.span, keys.span);
    const HeldRows<D_QK> q({strip.find(params.q, 0), strip.find(params.q, 1)});
    const HeldRows<D_V> d_o({strip.find(params.d_o, 0), strip.find(params.d_o, 1)});
    const DropoutMask dropout(params, place);
    RowStats rows[2];
    UNROLL for (int r = 0; r < 2; r++) rows[r] = {params, strip.slice, (u32)strip.row + own_row(r)};

    // Calls visit(site, i, product, P, dP) for each of this lane's scores that has any weight.
    auto for_each_score = [&](auto visit) {
        for_each_key_step(
            params, strip, place, [&](const Site<false> &site, int first, bool unmasked) {
                float s[4] = {}, dp[4] = {}, slope;
                q.multiply(s, keys.find(params.k, first + own_row(0)));
                d_o.multiply(dp, keys.find(params.v, first + own_row(0)));
                UNROLL for (int i = 0; i < 4; i++) {
                    const RowStats &row = rows[row_of(i)];
                    const float p = row.probability(site.score(params, i, s[i], slope));
                    if (row.lse == INF || p == 0 || !(unmasked || site.sees(params, i))) continue;
                    if (DROPOUT && !dropout.keeps(params, site.query(i), site.key(i))) dp[i] = 0;
                    visit(site, i, s[i], p, DROPOUT ? dp[i] * params.dropout.factor : dp[i]);
                }
            });
    };

    // The stored delta has O's rounding in it. That error is the same for a whole row, so it adds
    // up where keys share an element. There, delta is moved until the row's dS sum to dLSE.
    if (keys_share_gradients(params, place)) {
        float sums[2] = {};
        for_each_score([&](const Site<false> &, int i, float, float p, float dp) {
            sums[row_of(i)] += p * (dp - rows[row_of(i)].delta);
        });
        const float sink = SINKS ? load_global<float>(params.sinks + 4ull * place.head) : -INF;
        UNROLL for (int r = 0; r < 2; r++) {
            const int row = strip.row + own_row(r);
            const float of_sink = sink_probability(sink, rows[r].lse) * rows[r].correction;
            rows[r].delta += row_sum(sums[r]) - of_sink * rows[r].delta;
            if (params.d_lse.address && strip.slice.has(row)) {
                rows[r].delta -= load_global<float>(strip.slice.address(params.d_lse, row));
            }
        }
    }

    traced::Owed owed[2][GRADIENT_READS];
    for_each_score([&](const Site<false> &site, int i, float dot, float p, float dp) {
        const int r = row_of(i);
        variant_gradients(params, place, site.row[r], site.column, 0, column_of(i), dot,
                          p * (dp - rows[r].delta), owed[r]);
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
