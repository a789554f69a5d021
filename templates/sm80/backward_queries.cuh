// dQ in a kernel of its own, with Q and dO resident while values and keys stream past. It computes
// S and dP a second time, and in return needs no atomic additions and no fp32 copy of dQ.
//% include "sm80/query_loop.cuh"

struct QueryGradients
    : QueryLoop<$(tiling.dq_m), $(tiling.dq_n), $(tiling.dq_warps), 1, true, $(queries.work)> {
    $(queries.constants)
    static constexpr int BN = $(tiling.dq_n), SCORES = BN / 2;
    using QTile = Tile<ROWS, D_QK>;
    using DoTile = Tile<ROWS, D_V>;
    using KTile = Tile<BN, D_QK>;
    using VTile = Tile<BN, D_V>;

    DEVICE void locate(Work &w) const {
        w.streamed[0] = w.key_slice().address(params.v, 0);
        w.streamed[1] = w.key_slice().address(params.k, 0);
    }

    // The statistics of a thread's rows.
    struct Rows {
        float lse[WARP_STRIPS][2], delta[WARP_STRIPS][2];
        bool large;

        DEVICE Rows(const fg_params &params, const Work &w) {
            large = !is_finite(params.scale_log2);
            UNROLL for (int i = 0; i < 2 * WARP_STRIPS; i++) {
                const RowStats row(params, w.query_slice(), first_row(w, i / 2) + own_row(i % 2));
                lse[i / 2][i % 2] = row.lse, delta[i / 2][i % 2] = row.delta;
                large |= is_large(row.lse);
            }
            large = vote_any(large);
        }
    };

    // Turns dP into dS.
    DEVICE void compute_ds(float (&dp)[WARP_STRIPS][SCORES], float (&s)[WARP_STRIPS][SCORES],
                           const Rows &rows, Step step) const {
        if constexpr (REWEIGHED) {
            const Work w = work();
            UNROLL for (int strip = 0; strip < WARP_STRIPS; strip++) {
                Weights<false, SCORES> weights(params, site(w, strip, step.tile * BN), rows.large);
                u32 unused[SCORES / 2] = {};
                UNROLL for (int i = 0; i < SCORES; i++) {
                    weights.take(s[strip], unused, i, rows.lse[strip][row_of(i)]);
                }
                if (!step.unmasked) weights.hide(s[strip], unused);
                UNROLL for (int i = 0; i < SCORES; i++) {
                    dp[strip][i] =
                        weights.gradient(s[strip], i, dp[strip][i], rows.delta[strip][row_of(i)]);
                }
            }
            return;
        }
        if (__builtin_expect(rows.large, 0)) {
            for_each(s, [&](float &x, int strip, int i) {
                x = large_exponent(params, x, rows.lse[strip][row_of(i)]);
            });
        } else {
            for_each(s, [&](float &x, int strip, int i) {
                x = exponent(params, x, rows.lse[strip][row_of(i)] * LOG2_E);
            });
        }
        hide(s, step);
        for_each(dp, [&](float &x, int strip, int i) {
            x = fast_exp2(s[strip][i]) * (x - rows.delta[strip][row_of(i)]);
        });
    }

    DEVICE void accumulate() const {
        const QTile q = {Q_TILE, own};
        const DoTile d_o = {DO_TILE, own};
        Work w = work();
        load_resident(w, q, params.q);
        load_resident(w, d_o, params.d_o);
        const Rows rows(params, w);
        float dp[WARP_STRIPS][SCORES], dq[WARP_STRIPS][D_QK / 2] = {};

        auto find_dp = [&](VTile v, const auto &side_work) {
            set_zero(dp);
            multiply<VTile::STEPS>(dp, d_o.left(warp_row(own.warp())), v.along(0), side_work);
        };
        auto add_up = [&](KTile k, const auto &side_work, Step step) {
            float s[WARP_STRIPS][SCORES] = {};
            multiply<KTile::STEPS>(s, q.left(warp_row(own.warp())), k.along(0), side_work);
            compute_ds(dp, s, rows, step);
            RegisterOperand<WARP_STRIPS, SCORES / 2> ds;
            ds.pack(dp);
            multiply<BN / 16>(dq, ds, k.down(0));
        };
        auto from = [&](int keys) { return source(keys, keys ? params.k : params.v); };
        run(
            VTile{V_TILE, own}, KTile{K_TILE, own}, from, [] {}, find_dp, add_up);

        w = work();
        UNROLL for (int i = 0; i < WARP_STRIPS; i++) {
            float factor[2];
            dq_factors(params, w.query_slice(), first_row(w, i), rows.large, factor);
            check_gradient(params, dq[i]);
            store_rows(params.dq, w.query_slice(), first_row(w, i), dq[i], factor);
        }
    }
};
