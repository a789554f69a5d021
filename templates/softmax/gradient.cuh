// What the kernels of the backward pass share.
//
// With P = exp(scale * S - LSE) and delta = rowsum(dO * O) - dLSE:
//   dV = P' dO     dP = dO V'     dS = P * (dP - delta)     dK = scale dS' Q     dQ = scale dS K
//
// The workspace has one slot for every SLOT_ROWS queries of each head, made of 16-row strips.
constexpr int SLOT_ROWS = $(slots.rows), STRIPS = SLOT_ROWS / 16;

// A slot's row statistics. Rows that attend nothing, or do not exist, have an infinite offset.
struct Stats {
    static constexpr u32 OFFSET = 0; // LSE * log2(e), or see `correction`
    static constexpr u32 DELTA = 4 * SLOT_ROWS;
    static constexpr u32 LSE = 8 * SLOT_ROWS;
    static constexpr u32 LARGE = 12 * SLOT_ROWS; // per strip: is an offset beyond FUSED_LIMIT?
    static constexpr u32 BYTES = $(slots.stats_bytes);

    // fp32 holds a large LSE too coarsely, so such a row's P needs a factor to add up to 1. The row
    // has no use for an offset, and keeps the factor there, far outside the offsets' range.
    DEVICE static float in_offset(float factor) { return factor * -0x1p64f; }
    DEVICE static float correction(float offset) {
        return offset < -2 * FUSED_LIMIT ? offset * -0x1p-64f : 1;
    }

    // Where a row lies in each array: the four columns that a lane holds of a strip are adjacent.
    DEVICE static u32 place(int row) {
        return 4 * (row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2);
    }

    // Of those four, the one for element i of a transposed fragment.
    DEVICE static float of_element(const Words4 &four, int i) {
        return as_float(four.word[i % 8 / 4 * 2 + i % 2]);
    }
};

// The fp32 sum of dQ over a strip, in the chunk order of its fragment.
constexpr u32 STRIP_SUM_BYTES = D_QK / 8 * CHUNK_BYTES;

//% if ordered then
// Counts the key tiles that have added to a slot's sums; see sm90/ordered_dq.cuh.
DEVICE u64 dq_semaphore(const fg_params &params, i64 slot) {
    return params.dq_semaphores + 4 * slot;
}
//% end

// Without TMA, lanes add one word at a time, so element i of all lanes lies together instead.
DEVICE u32 word_offset(int i) { return 4 * (32 * i + lane_id()); }

// The slot of a sequence's first queries, for head 0. Packed sequences each get a spare slot.
DEVICE i64 first_slot(int batch, Span queries) {
    if (PACKED) return (i64)(queries.start / SLOT_ROWS) + batch;
    return (i64)batch * ((queries.length + SLOT_ROWS - 1u) / SLOT_ROWS);
}

DEVICE i64 slot_of(const fg_params &params, Slice queries, int tile) {
    return (first_slot(queries.batch, queries.span) + tile) * params.queries.heads + queries.head;
}

DEVICE bool is_large(float lse) { return is_finite(lse) && !(fabsf(lse * LOG2_E) <= FUSED_LIMIT); }

// log2(P) from a score. Without a score function, nothing lifts a score above the LSE but rounding.
DEVICE float exponent_of(float score, float lse) {
    const float x = (score - lse) * LOG2_E;
    return !SCORED && x > 0 ? 0 : x;
}

DEVICE float probability_of(float score, float lse) { return fast_exp2(exponent_of(score, lse)); }

// The sink's probability in a row. An infinite one takes all.
DEVICE float sink_probability(float sink, float lse) {
    return sink == lse ? 1 : fast_exp2((sink - lse) * LOG2_E);
}

// One query's statistics, from the workspace.
struct RowStats {
    float lse = INF, delta = 0, correction = 1;

    DEVICE RowStats() {}
    DEVICE RowStats(const fg_params &params, Slice queries, u32 row) {
        if (!queries.has(row)) return;
        const u64 at = params.row_stats + slot_of(params, queries, row / SLOT_ROWS) * Stats::BYTES +
                       Stats::place(row % SLOT_ROWS);
        lse = load_global<float>(at + Stats::LSE);
        delta = load_global<float>(at + Stats::DELTA);
        correction = Stats::correction(load_global<float>(at + Stats::OFFSET));
    }

    DEVICE float probability(float score) const { return probability_of(score, lse) * correction; }
};

// What a warp's rows of dQ, from `first` on, are multiplied by in the end, if P has not been
// corrected.
DEVICE void dq_factors(const fg_params &params, Slice queries, int first, bool large,
                       float (&factor)[2]) {
    UNROLL for (int r = 0; r < 2; r++) factor[r] =
        params.scale * (large ? RowStats(params, queries, first + own_row(r)).correction : 1);
}

// A word that says whether backward_repair.cu has work. The first launch needs no counter.
DEVICE u64 spoilt_flag(const fg_params &params) { return params.counters; }

template <int N> DEVICE void check_gradient(const fg_params &params, const float (&x)[N]) {
    float checks[2];
    check_rows(x, checks);
    raise_flag(spoilt_flag(params), !is_finite(checks[0] + checks[1]));
}

// log2(P) from a product, in one FMA.
DEVICE float exponent(const fg_params &params, float product, float offset) {
    return fmaf(product, params.scale_log2, -offset);
}

// The same for large scores. It rounds as the forward pass did, so that a row's largest score
// cancels its LSE exactly.
DEVICE float large_exponent(const fg_params &params, float product, float lse) {
    return exponent_of(rounded_product(product, params.scale), lse);
}
