// What the kernels of the backward pass share.
//
// With P = exp(scale * S - LSE) and delta = rowsum(dO * O) - dLSE:
//   dV = P' dO     dP = dO V'     dS = P * (dP - delta)     dK = scale dS' Q     dQ = scale dS K
//
// The workspace has one slot for every SLOT_ROWS queries of each head, made of 16-row strips.
constexpr int SLOT_ROWS = $(slots.rows), STRIPS = SLOT_ROWS / 16;

// A slot's row statistics. Rows that attend nothing, or do not exist, have an infinite offset.
struct Stats {
    static constexpr u32 OFFSET = 0; // LSE * log2(e)
    static constexpr u32 DELTA = 4 * SLOT_ROWS;
    static constexpr u32 LSE = 8 * SLOT_ROWS;
    static constexpr u32 LARGE = 12 * SLOT_ROWS; // per strip: is an offset beyond FUSED_LIMIT?
    static constexpr u32 BYTES = $(slots.stats_bytes);

    // Where a row lies in each array: the four columns that a lane holds of a strip are adjacent.
    DEVICE static u32 place(int row) {
        return 4 * (row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2);
    }
};

// The fp32 sum of dQ over a strip, in the chunk order of its fragment.
constexpr u32 STRIP_SUM_BYTES = D_QK / 8 * CHUNK_BYTES;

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

DEVICE float exponent(const fg_params &params, float score, float offset) {
    return fmaf(score, params.scale_log2, -offset);
}

// The same for large scores. It rounds as the forward pass did, so that a row's largest score
// cancels its LSE exactly.
DEVICE float large_exponent(const fg_params &params, float score, float lse) {
    const float x = (rounded_product(score, params.scale) - lse) * LOG2_E;
    return x > 0 ? 0 : x;
}

DEVICE float probability(const fg_params &params, float score, float offset) {
    return fast_exp2(exponent(params, score, offset));
}

DEVICE float large_probability(const fg_params &params, float score, float lse) {
    return fast_exp2(large_exponent(params, score, lse));
}
