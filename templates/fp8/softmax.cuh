// Softmax for weights in e4m3, which has little range and three bits of fraction.
//
// Each tile's weights are scaled so that the largest of a row is 448, and thus exact. A tile's PV
// starts from zero, since the tensor cores keep only 13 bits of their sums, and `weight` then
// brings it to the row's reference, in fp32. O is divided by the sum of the rounded weights.
//
// Counted in eighths, a number's binary logarithm is nearly its code in e4m3. So one FMA and a
// conversion to a byte can stand for the exponential and its rounding, with an error of 3.1% rms in
// place of 2.7%. LINEAR of each four strips of 16 keys are taken in this way.
//% include "ptx/fp8.cuh"
//% include "softmax/softmax.cuh"

template <int LINEAR> struct TileSoftmax {
    static constexpr float TOP = 448, LOG2_TOP = 8.807354922f, TOP_CODE = 126;
    static constexpr float THRESHOLD = 16; // how far a reference may lag, in binary exponents

    // Each row has a sum of its weights as they were rounded, and if LSE needs it one of the exact
    // weights. To save registers, each lane of a quad holds one of those four.
    enum Kind { ROUNDED = 0, EXACT = 2 };
    float sum;

    float reference[2];
    float slope[2];   // a score times this,
    float offset[2];  // less this, is the binary logarithm of its weight over the tile's largest
    float weight[2];  // what a 1 among the tile's weights counts for
    bool by_integers; // every row of the warp had a positive score in the last tile

    DEVICE void reset() { reference[0] = reference[1] = -INF, sum = 0, by_integers = !SCORED; }

    DEVICE static float across_lanes(float x) {
        x = max_with_nan(x, as_float(shuffle_xor(as_bits(x), 1)));
        return max_with_nan(x, as_float(shuffle_xor(as_bits(x), 2)));
    }

    // The largest score of each row, or NaN if there is one. Integers compare three at a time, but
    // only positive floats are ordered as they are.
    template <int N> DEVICE void find_tops(const float (&s)[N], float (&top)[2]) {
        auto reduce = [&] {
            UNROLL for (int r = 0; r < 2; r++) top[r] = across_lanes(top[r]);
            by_integers = !SCORED && !vote_any(!(top[0] > 0) | !(top[1] > 0));
        };
        if (!SCORED && __builtin_expect(by_integers, 1)) {
            lane_bound<0, N>(s, top);
            reduce();
            if (__builtin_expect(by_integers, 1)) return;
        }
        float chains[4] = {s[0], s[1], s[2], s[3]};
        UNROLL for (int i = 4; i < N; i++) chains[i % 4] = max_with_nan(chains[i % 4], s[i]);
        UNROLL for (int r = 0; r < 2; r++) top[r] = max_with_nan(chains[2 * r], chains[2 * r + 1]);
        reduce();
    }

    // Takes a tile whose scores are `s` less `origin`, times a positive factor for each row. It
    // rescales `o` if a reference must move.
    template <int N, int M>
    DEVICE void begin_tile(float (&s)[N], float origin, const float (&factor)[2], float scale_log2,
                           float (&o)[M]) {
        float top[2], rise[2];
        find_tops(s, top);
        // An offset's rounding is less than one step of the quantiser's sums. Past this limit, it
        // could lift the largest weight to the code of NaN.
        const float limit = origin != 0 ? 0x1p17f : FUSED_LIMIT;
        bool usual = true;
        UNROLL for (int r = 0; r < 2; r++) {
            slope[r] = factor[r] * scale_log2, offset[r] = top[r] * slope[r];
            rise[r] = (rounded_product(top[r] - origin, factor[r]) - reference[r]) * scale_log2;
            usual &= (rise[r] <= THRESHOLD) & (fabsf(offset[r]) <= limit);
        }
        if (__builtin_expect(vote_any(!usual), 0)) {
            float shrink[2], taken[2];
            UNROLL for (int r = 0; r < 2; r++) {
                const float peak = rounded_product(top[r] - origin, factor[r]);
                const bool hidden = top[r] == -INF, lags = !hidden & !(rise[r] <= THRESHOLD);
                shrink[r] = lags ? fast_exp2(-rise[r]) : 1;
                if (lags) reference[r] = peak;
                rise[r] = hidden ? -INF : (peak - reference[r]) * scale_log2;

                const bool fused = fabsf(offset[r]) <= limit;
                taken[r] = fused | hidden ? 0 : top[r], offset[r] = fused ? offset[r] : 0;
            }
            sum *= lane_id() % 2 ? shrink[1] : shrink[0];
            scale_rows(o, shrink);
            if (vote_any(taken[0] != 0 || taken[1] != 0)) {
                UNROLL for (int i = 0; i < N; i++) s[i] -= taken[row_of(i)];
            }
        }
        UNROLL for (int r = 0; r < 2; r++) weight[r] = fast_exp2(rise[r]) * (1 / TOP);
    }

    // Turns the scores into the left operand of PV. Its bits do not depend on WITH_EXACT.
    template <bool WITH_EXACT, int N> DEVICE void weigh(const float (&s)[N], u32 (&p)[N / 4]) {
        float sums[2] = {};
        UNROLL for (int word = 0; word < N / 4; word++) {
            const int r = word % 2, strip = word / 2;
            const bool linear = strip * LINEAR % 4 < LINEAR;
            float x[4];
            UNROLL for (int e = 0; e < 4; e++) {
                const float score = s[8 * strip + 2 * r + e / 2 * 4 + e % 2];
                if (WITH_EXACT || !linear)
                    x[e] = fast_exp2(fmaf(score, slope[r], LOG2_TOP - offset[r]));
                if (WITH_EXACT) sums[r] += x[e];
                if (linear) x[e] = fmaf(score, 8 * slope[r], fmaf(offset[r], -8, TOP_CODE));
            }
            p[word] = linear ? pack_u8(x[0], x[1], x[2], x[3]) : pack_e4m3(x[0], x[1], x[2], x[3]);
        }
        if (WITH_EXACT) add(EXACT, row_sum(sums[0]), row_sum(sums[1]));
    }

    // Takes each row's sum over the whole tile.
    DEVICE void add(Kind kind, float first, float second) {
        if (lane_id() % 4 == kind) sum = fmaf(first, weight[0], sum);
        if (lane_id() % 4 == kind + 1) sum = fmaf(second, weight[1], sum);
    }

    // The sums as every epilogue takes them. With the exact ones, the references move so that LSE
    // is exact too.
    DEVICE RowSums close(bool with_exact, float scale_log2) const {
        auto total = [&](int lane) {
            return as_float(shuffle(as_bits(sum), lane_id() / 4 * 4 + lane));
        };
        RowSums rows;
        UNROLL for (int r = 0; r < 2; r++) {
            const float rounded = total(ROUNDED + r), exact = total(EXACT + r);
            const float shift =
                fast_log2(exact * fast_reciprocal(rounded)) * fast_reciprocal(scale_log2);
            rows.reference[r] = reference[r] + (with_exact & (rounded != 0) ? shift : 0);
            rows.sum[r] = rounded / 4;
        }
        return rows;
    }
};
