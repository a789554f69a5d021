// Online softmax over the two rows of a fragment.
//
// Each row keeps a reference score and the sum of exp(scale * (score - reference)). The reference
// is the running maximum, but lags behind it by up to 2^SLACK in weight, so that most tiles need
// no exchange between lanes and no rescaling. Rows decide alone: none changes another's bits.
constexpr float SLACK = 8;

// The largest element of each row that this lane holds.
template <int N> DEVICE void lane_max(const float (&s)[N], float (&top)[2]) {
    top[0] = s[0], top[1] = s[2];
    UNROLL for (int i = 1; i < N; i++) top[row_of(i)] = fmaxf(top[row_of(i)], s[i]);
}

// The same, or 0 if that is larger. Compared as integers, which takes three operands at a time.
template <int N> DEVICE void lane_bound(const float (&s)[N], float (&top)[2]) {
    int bits[2] = {0, 0};
    UNROLL for (int i = 0; i < N; i += 2) {
        bits[row_of(i)] = max(bits[row_of(i)], max((int)as_bits(s[i]), (int)as_bits(s[i + 1])));
    }
    top[0] = as_float(bits[0]), top[1] = as_float(bits[1]);
}

template <bool INTEGER_MAX> struct Softmax {
    float reference[2];
    float sum[2];        // of this lane's columns only
    float offset[2];     // what is left to subtract from the current tile's exponents
    float correction[2]; // what earlier weights must be multiplied by, if `moved`
    bool moved;          // the same in all lanes

    DEVICE void reset() { UNROLL for (int r = 0; r < 2; r++) reference[r] = -INF, sum[r] = 0; }

    // Moves the references up to a new tile of scores, where they must.
    template <int N> DEVICE void follow(float (&s)[N], float scale_log2) {
        float top[2];
        if (INTEGER_MAX) {
            lane_bound(s, top);
        } else {
            lane_max(s, top);
        }
        bool settled = true;
        UNROLL for (int r = 0; r < 2; r++) {
            offset[r] = reference[r] * scale_log2;
            settled &= fmaf(top[r], scale_log2, -offset[r]) < SLACK - 1;
            settled &= fabsf(offset[r]) <= FUSED_LIMIT;
        }
        moved = vote_any(!settled);
        if (!moved) return;

        if (INTEGER_MAX) lane_max(s, top);
        float taken[2];
        UNROLL for (int r = 0; r < 2; r++) {
            top[r] = row_max(top[r]);
            const float rise = (top[r] - reference[r]) * scale_log2;
            correction[r] = rise > SLACK ? fast_exp2(-rise) : 1;
            sum[r] *= correction[r];
            if (rise > SLACK) reference[r] = top[r];

            const float base = reference[r] == -INF ? 0 : reference[r];
            const bool fused = fabsf(base * scale_log2) <= FUSED_LIMIT;
            offset[r] = fused ? base * scale_log2 : 0;
            taken[r] = fused ? 0 : base;
        }
        if (vote_any(taken[0] != 0 || taken[1] != 0)) {
            UNROLL for (int i = 0; i < N; i++) s[i] -= taken[row_of(i)];
        }
    }

    // Turns that tile's scores into weights.
    template <int N> DEVICE void exponentiate(float (&s)[N], float scale_log2) {
        UNROLL for (int i = 0; i < N; i++) {
            s[i] = fast_exp2(fmaf(s[i], scale_log2, -offset[row_of(i)]));
            sum[row_of(i)] += s[i];
        }
    }

    // Row r's normaliser and log-sum-exp. A row that saw no key gives 0 and minus infinity.
    DEVICE float finish(int r, float scale, float &lse) const {
        const float total = row_sum(sum[r]);
        lse = fmaf(fast_log2(total), LN_2, rounded_product(reference[r], scale));
        return total == 0 ? 0 : fast_reciprocal(total);
    }
};
