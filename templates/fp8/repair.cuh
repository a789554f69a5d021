// The slow path of FP8 products; see aux/slow_path.cuh. It computes the same scores as the main
// loop, but in fp32, and does not round the weights. The quantiser's V is taken as it was given.
//% include "aux/forward_repair.cuh"
//% include "fp8/scales.cuh"
//% include "fp8/tiles.cuh"
//% include "tile/stored.cuh"

struct S8 {
    static constexpr int BITS = 8;
};

// Half of the bytes in a word of Q or K, as an fp16 pair.
template <int HALF> DEVICE u32 widen_half(u32 word) {
    constexpr u32 ONES = 0x3c003c00;
    return QUANTIZED ? widen_quants<S8>(word >> 8 * HALF, ONES)
                     : widen_fp8<E4M3, 2 * HALF, 2 * HALF + 1>(word);
}

// Adds the products of a lane's two rows with 8 others, of which it gives the own_row(0)-th.
DEVICE void multiply_byte_rows(float (&sums)[4], const u64 (&own)[2], u64 other) {
    ROLLED for (int step = 0; step < (QUANTIZED ? DEPTH : D_QK); step += 16) {
        const int column = step + lane_id() % 4 * 4;
        auto load = [&](u64 row) { return row ? load_global<u32>(row + column) : 0; };
        const u32 a[2] = {load(own[0]), load(own[1])}, b = load(other);
        mma_sync<F16>(
            sums,
            {widen_half<0>(a[0]), widen_half<0>(a[1]), widen_half<1>(a[0]), widen_half<1>(a[1])},
            {widen_half<0>(b), widen_half<1>(b)});
    }
}

// As repair_values.
template <int N>
DEVICE void repair_fp8(const fg_params &params, float (&o)[N], int first, const Site<false> &site,
                       ClosedRows rows) {
    using Value = $(spec.quantize and "Element" or "E4M3");
    auto own = [&](const fg_view &view, int r) { return find_row(view, site, r); };
    UNROLL for (int r = 0; r < 2; r++) rows.spoilt[r] =
        (row_max(rows.spoilt[r]) != 0) & is_finite(rows.factor[r]) & (own(params.q, r) != 0);
    if (!vote_any(rows.spoilt[0] | rows.spoilt[1])) return;

    const Slice keys = keys_of(params, site.place[0]);
    const QueryScales queries(params, site);
    float totals[2] = {};
    UNROLL for (int i = 0; i < N; i++) o[i] = 0;
    auto weigh = [&](const Site<false> &at, int key, float(&s)[4]) {
        multiply_byte_rows(s, {own(params.q, 0), own(params.q, 1)},
                           find_key(params, false, keys, key + own_row(0)));
        //% if spec.quantize then
        const u64 of_keys = key_scales_of(params, scale_address(params.k_scale, keys, key));
        const Floats2 both = load_global<Floats2>(of_keys + 4 * (key % BN + first_column()));
        const float k_scales[2] = {both.x, both.y};
        //% else
        const float k_scale = load_scale(params.k_scale, keys, key),
                    k_scales[2] = {k_scale, k_scale};
        //% end
        UNROLL for (int i = 0; i < 4; i++) s[i] =
            fmaf(s[i], queries.factor[row_of(i)] * k_scales[i % 2], queries.shift[row_of(i)]);
        if constexpr (SCORED) at.rescore(params, s);
        const float v_scale = QUANTIZED || CACHED ? 1 : load_scale(params.v_scale, keys, key);
        UNROLL for (int i = 0; i < 4; i++) {
            const float exponent = (s[i] - rows.reference[row_of(i)]) * binary_scale(params);
            s[i] = fast_exp2(fminf(exponent, 32));
            totals[row_of(i)] += at.sees(params, i) ? s[i] : 0;
            s[i] *= rows.factor[row_of(i)] * v_scale;
        }
        return find_key(params, true, keys, key + own_row(0)) + Value::BYTES * first;
    };
    const int columns = min(D_V - first, 2 * N);
    add_seen_rows<Value>(params, o, columns, site, rows.spoilt, weigh);

    // The factors stem from the main loop's weights. They are exact enough where there are sinks.
    UNROLL for (int r = 0; !SINKS && r < 2; r++) {
        const float sum = row_sum(totals[r]) * rows.factor[r];
        totals[r] = sum == 0 ? 1 : value_scale(params, {keys.batch, site.place[0].head}) / sum;
    }
    if (!SINKS) scale_rows(o, totals);
    store_some_rows({own(params.o, 0) + 2 * first, own(params.o, 1) + 2 * first}, o, 1, columns,
                    rows.spoilt);
}

//% if spec.cached then
// As repair_packed, for the combine kernel.
DEVICE void repair_packed_fp8(const fg_params &params, int request, int head, u32 first,
                              ClosedRows rows, int column, int step, int end) {
    const Sizes sizes = Sizes::of(params, request);
    const Place place = place_of(params, request, head, sizes.queries, {0, sizes.keys});
    ROLLED for (; column < end; column += step) {
        float o[8];
        repair_fp8(params, o, column, packed_site(params, place, first, 0), rows);
    }
}
//% end
