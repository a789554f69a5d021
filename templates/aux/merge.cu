//% include "tile/prelude.cuh"
//% include "aux/rowwise.cuh"

// Combines two results, each weighted by its share of the sum of exponentials.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    fg_merge(const __grid_constant__ fg_params params) {
    constexpr int CHUNKS = (D_V + 255) / 256; // of 8 columns, for each lane
    for_each_row(params, [&](Slice slice, int row) {
        auto column = [](int c) { return 256 * c + 8 * lane_id(); };
        float lse[2], weight[2];
        Words4 o[2][CHUNKS] = {};
        UNROLL for (int i = 0; i < 2; i++) {
            lse[i] = load_global<float>(slice.address(params.lse_part[i], row));
            if (lse[i] == INF) lse[i] = -INF;
            UNROLL for (int c = 0; c < CHUNKS; c++) {
                if (column(c) < D_V && lse[i] != -INF)
                    o[i][c] =
                        load_global<Words4>(slice.address(params.o_part[i], row) + 2 * column(c));
            }
        }
        const float top = fmaxf(lse[0], lse[1]);
        UNROLL for (int i = 0; i < 2; i++) weight[i] =
            lse[i] == top ? 1 : fast_exp2((lse[i] - top) * LOG2_E);
        const float total = weight[0] + weight[1], a = weight[0] / total, b = weight[1] / total;

        Words4 sum[CHUNKS];
        UNROLL for (int w = 0; w < 4 * CHUNKS; w++) {
            const u32 x = o[0][w / 4].word[w % 4], y = o[1][w / 4].word[w % 4];
            sum[w / 4].word[w % 4] =
                pack_pair(a * widen(x) + b * widen(y), a * widen(x >> 16) + b * widen(y >> 16));
        }
        sync_warp(); // the result may take the place of either part
        UNROLL for (int c = 0; c < CHUNKS; c++) {
            if (column(c) < D_V) store_global(slice.address(params.o, row) + 2 * column(c), sum[c]);
        }
        if (lane_id() == 0 && params.lse.address) {
            store_global(slice.address(params.lse, row), fmaf(fast_log2(total), LN_2, top));
        }
    });
}
