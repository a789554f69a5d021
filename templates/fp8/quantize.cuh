// The quantiser: from 16-bit rows to e4m3 and scales.
//
// K loses its mean, which shifts all scores of a query alike. Q and K are then turned by the same
// Hadamard matrix with random signs, which keeps their products and spreads an outlier over many
// columns. Scales follow the largest finite element, at which infinities saturate. NaN stays NaN,
// and counts in no scale and no mean.
//% include "fp8/scales.cuh"

constexpr int HADAMARD = DEPTH & -DEPTH; // columns that are mixed with each other

// So many neighbouring lanes share a row of Q or K.
constexpr u32 ROW_LANES = DEPTH <= 32 ? 2 : DEPTH <= 64 ? 4 : DEPTH <= 128 ? 8 : 16;
constexpr u32 ROWS_AT_ONCE = PREPARE_THREADS / ROW_LANES;
DEVICE int own_column() { return threadIdx.x % ROW_LANES * 16; }

// A lane's 16 elements of a row.
struct Strip {
    float x[16];

    // A row of 0 and the columns past WIDTH give zeros.
    template <int WIDTH> DEVICE static Strip load(u64 row, int column) {
        Strip strip;
        UNROLL for (int half = 0; half < 16; half += 8) {
            const bool exists = row && column + half < WIDTH;
            const Words4 pairs = exists ? load_global<Words4>(row + 2 * (column + half)) : Words4{};
            UNROLL for (int i = 0; i < 8; i++) strip.x[half + i] =
                widen(pairs.word[i / 2] >> i % 2 * 16);
        }
        return strip;
    }

    DEVICE static u64 mean_address(const fg_params &params, Slice keys, int column) {
        return params.k_means +
               4 * (((u64)keys.batch * params.keys.heads + keys.head) * DEPTH + column);
    }

    DEVICE static Strip mean_of(const fg_params &params, Slice keys) {
        Strip mean = {};
        UNROLL for (int i = 0; i < 16 && own_column() < DEPTH; i += 4) {
            const Floats4 y = load_global<Floats4>(mean_address(params, keys, own_column() + i));
            mean.x[i] = y.x, mean.x[i + 1] = y.y, mean.x[i + 2] = y.z, mean.x[i + 3] = y.w;
        }
        return mean;
    }

    // Scales stay far enough from zero to be inverted.
    DEVICE float largest(float so_far = 0x1p-100f) const {
        UNROLL for (int i = 0; i < 16; i++) so_far =
            is_finite(x[i]) ? fmaxf(so_far, fabsf(x[i])) : so_far;
        return so_far;
    }

    DEVICE void saturate(float limit) {
        UNROLL for (int i = 0; i < 16; i++) x[i] =
            -max_with_nan(-max_with_nan(x[i], -limit), -limit);
    }

    // Rows with elements up to `limit` come out within e4m3's range, times 448 / HADAMARD / limit.
    DEVICE void rotate(float limit) {
        constexpr u32 SIGNS = 0x6d1b; // of a strip's elements; the strips have theirs too
        const float factor = 448.0f / HADAMARD / limit;
        const float signed_factor = 0x4e72 >> threadIdx.x % ROW_LANES & 1 ? -factor : factor;
        UNROLL for (int i = 0; i < 16; i++) x[i] *= SIGNS >> i & 1 ? -signed_factor : signed_factor;
        UNROLL for (int bit = 1; bit < 16; bit *= 2) {
            UNROLL for (int i = 0; i < 16; i++) {
                if (i & bit) continue;
                const float low = x[i], high = x[i + bit];
                x[i] = low + high, x[i + bit] = low - high;
            }
        }
        UNROLL for (int bit = 1; bit < HADAMARD / 16; bit *= 2) {
            const float sign = lane_id() & bit ? -1 : 1;
            UNROLL for (int i = 0; i < 16; i++) x[i] =
                fmaf(x[i], sign, as_float(shuffle_xor(as_bits(x[i]), bit)));
        }
    }

    DEVICE Words4 to_e4m3(float factor) const {
        Words4 bytes;
        UNROLL for (int i = 0; i < 16; i += 4) bytes.word[i / 4] =
            pack_e4m3(x[i] * factor, x[i + 1] * factor, x[i + 2] * factor, x[i + 3] * factor);
        return bytes;
    }

    DEVICE void store(u64 row, float factor = 1) const {
        if (row && own_column() < DEPTH) store_global(row + own_column(), to_e4m3(factor));
    }
};

template <int LANES> DEVICE float max_over(float x) {
    UNROLL for (int bit = 1; bit < LANES; bit *= 2) x =
        fmaxf(x, as_float(shuffle_xor(as_bits(x), bit)));
    return x;
}

// The whole block calls this, once. `scratch` has a word for each warp.
DEVICE float block_max(float x, u32 scratch) {
    x = max_over<32>(x);
    if (lane_id() == 0) store_shared1(scratch + threadIdx.x / 32 * 4, as_bits(x));
    sync_block();
    return max_over<32>(as_float(load_shared1(scratch + lane_id() % (PREPARE_THREADS / 32) * 4)));
}

// These three take the BN rows from `first` on.
DEVICE void quantize_q(const fg_params &params, Slice queries, int first) {
    const Strip mean =
        Strip::mean_of(params, {queries.batch, (int)((u32)queries.head / params.group)});
    ROLLED for (u32 base = 0; base < BN; base += ROWS_AT_ONCE) {
        const u32 i = base + threadIdx.x / ROW_LANES;
        const int row = i < BN ? first + i : -1;
        Strip strip = Strip::load<D_QK>(queries.find(params.q, row), own_column());
        const float limit = max_over<ROW_LANES>(strip.largest());
        strip.saturate(limit);
        float shift = 0;
        UNROLL for (int c = 0; c < 16; c++) shift = fmaf(strip.x[c], mean.x[c], shift);
        UNROLL for (int bit = 1; bit < ROW_LANES; bit *= 2) shift +=
            as_float(shuffle_xor(as_bits(shift), bit));
        strip.rotate(limit);
        const float top = max_over<ROW_LANES>(strip.largest(1)); // becomes 448, and so is exact
        strip.store(queries.find(params.q_copy, row), 448 / top);
        if (own_column() == 0 && queries.has(row)) {
            store_global(queries.address(params.q_scale, row),
                         Floats2{limit / 448 * (top / 448), shift});
        }
    }
}

// The second pass finds the rows in L2.
DEVICE void quantize_k(const fg_params &params, Slice keys, int first, u32 scratch) {
    const Strip mean = Strip::mean_of(params, keys);
    auto row_at = [&](u32 base) {
        const u32 i = base + threadIdx.x / ROW_LANES;
        return i < BN ? first + (int)i : -1;
    };
    auto centred = [&](int row) {
        Strip strip = Strip::load<D_QK>(keys.find(params.k, row), own_column());
        UNROLL for (int c = 0; c < 16; c++) strip.x[c] -= keys.has(row) ? mean.x[c] : 0;
        return strip;
    };
    float limit = Strip{}.largest();
    UNROLL for (u32 base = 0; base < BN; base += ROWS_AT_ONCE) limit =
        centred(row_at(base)).largest(limit);
    limit = block_max(limit, scratch);
    ROLLED for (u32 base = 0; base < BN; base += ROWS_AT_ONCE) {
        Strip strip = centred(row_at(base));
        strip.saturate(limit);
        strip.rotate(limit);
        strip.store(keys.find(params.k_copy, row_at(base)));
    }
    if (threadIdx.x == 0)
        store_global(scale_address(params.k_scale, keys, first), limit * (HADAMARD / 448.0f));
}

// Returns what V is to be multiplied by.
DEVICE float choose_v_scale(const fg_params &params, Slice keys, int first, u32 scratch) {
    constexpr u32 STRIPS = V_WIDTH / 16;
    float limit = Strip{}.largest();
    UNROLL for (u32 base = 0; base < BN * STRIPS; base += PREPARE_THREADS) {
        const u32 i = base + threadIdx.x;
        const u64 row = i < BN * STRIPS ? keys.find(params.v, first + i / STRIPS) : 0;
        limit = Strip::load<D_V>(row, i % STRIPS * 16).largest(limit);
    }
    limit = block_max(limit, scratch);
    if (threadIdx.x == 0) store_global(scale_address(params.v_scale, keys, first), limit / 448);
    return 448 / limit;
}

// Any vector would leave the result right, so a sample of the keys will do. A block takes one key
// head of one sequence.
extern "C" __global__ void __launch_bounds__(PREPARE_THREADS, 2)
    fg_key_means(const __grid_constant__ fg_params params) {
    constexpr u32 MOST_SAMPLES = 512, PITCH = 4 * 17; // a thread's sums, and how many they have
    let_later_kernels_start();
    wait_for_earlier_kernels();
    const int batch = blockIdx.x / params.keys.heads;
    const Slice keys = {batch, (int)(blockIdx.x % params.keys.heads), key_span(params, batch)};
    const u32 length = keys.span.length, samples = min(length, MOST_SAMPLES);
    Strip sums = {};
    u32 count = 0;
    ROLLED for (u32 i = threadIdx.x / ROW_LANES; i < samples; i += ROWS_AT_ONCE) {
        // The jitter keeps the sample from falling into step with a video's frames, say.
        const int row = ((u64)i * length + i * 0x9e3779b1u % length) / samples;
        const Strip strip = Strip::load<D_QK>(keys.address(params.k, row), own_column());
        bool finite = true;
        UNROLL for (int c = 0; c < 16; c++) finite &= is_finite(strip.x[c]);
        UNROLL for (int c = 0; c < 16; c++) sums.x[c] += finite ? strip.x[c] / MOST_SAMPLES : 0;
        count += finite;
    }
    const u32 own = shared_base() + threadIdx.x * PITCH;
    UNROLL for (int c = 0; c < 16; c++) store_shared1(own + 4 * c, as_bits(sums.x[c]));
    store_shared1(own + 64, count);
    sync_block();
    if (threadIdx.x >= DEPTH) return;
    float sum = 0;
    count = 0;
    ROLLED for (u32 thread = threadIdx.x / 16; thread < PREPARE_THREADS; thread += ROW_LANES) {
        sum += as_float(load_shared1(shared_base() + thread * PITCH + threadIdx.x % 16 * 4));
        count += load_shared1(shared_base() + thread * PITCH + 64);
    }
    store_global(Strip::mean_address(params, keys, threadIdx.x),
                 count ? sum / count * MOST_SAMPLES : 0);
}
