// The quantiser: from 16-bit rows to bytes and scales. Q and K become integers, and V e4m3.
//
// K loses its mean, which shifts all scores of a query alike. Q and K are then turned by the same
// Hadamard matrix with random signs, which keeps their products and spreads an outlier over many
// columns. A row's elements are then alike in size, which suits even steps better than e4m3's.
// Scales follow the largest finite element, at which infinities saturate. NaN counts in no mean,
// and in Q and K it becomes its row's scale.
//% include "fp8/scales.cuh"

constexpr int HADAMARD = DEPTH & -DEPTH; // columns that are mixed with each other

// So many neighbouring lanes share a row of Q or K.
constexpr u32 ROW_LANES = DEPTH <= 32 ? 2 : DEPTH <= 64 ? 4 : DEPTH <= 128 ? 8 : 16;
constexpr u32 ROWS_AT_ONCE = PREPARE_THREADS / ROW_LANES;
DEVICE int own_column() { return threadIdx.x % ROW_LANES * 16; }

template <int LANES> DEVICE float max_over(float x) {
    UNROLL for (int bit = 1; bit < LANES; bit *= 2) x =
        max_with_nan(x, as_float(shuffle_xor(as_bits(x), bit)));
    return x;
}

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

    // Rows with elements up to `limit` come out within 448 in size, times 448 / HADAMARD / limit.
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

    // The largest size in a rotated row, or NaN. It is 1 only in a row of zeros.
    DEVICE float top() const {
        float so_far = 1;
        UNROLL for (int i = 0; i < 16; i++) so_far = max_with_nan(so_far, fabsf(x[i]));
        return max_over<ROW_LANES>(so_far);
    }

    DEVICE void store_s8(u64 row, float factor) const {
        Words4 bytes;
        UNROLL for (int i = 0; i < 16; i += 4) bytes.word[i / 4] =
            pack_s8(x[i] * factor, x[i + 1] * factor, x[i + 2] * factor, x[i + 3] * factor);
        if (row && own_column() < DEPTH) store_global(row + own_column(), bytes);
    }
};

// The whole block calls this. `scratch` has a word for each warp, and serves once.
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
        const float top = strip.top();
        strip.store_s8(queries.find(params.q_copy, row), 127 / top);
        if (own_column() == 0 && queries.has(row))
            store_global(queries.address(params.q_scale, row), Floats2{limit * (top / 448), shift});
    }
}

// A thread's strip of K in shared memory, as fp16 from -127 to 127, and the scale of its row.
struct StashedStrip {
    static constexpr u32 PLANE = 16 * PREPARE_THREADS, BYTES = 2 * PLANE + PLANE / 4;
    u32 address;

    DEVICE u32 half(int i) const { return address + i * PLANE + 16 * threadIdx.x; }
    DEVICE u32 scale() const { return address + 2 * PLANE + 4 * threadIdx.x; }

    DEVICE void put(const Strip &strip, float factor) const {
        UNROLL for (int h = 0; h < 2; h++) {
            Words4 pairs;
            UNROLL for (int i = 0; i < 4; i++) pairs.word[i] = pack_pair<F16>(
                strip.x[8 * h + 2 * i] * factor, strip.x[8 * h + 2 * i + 1] * factor);
            store_shared4(half(h), pairs);
        }
    }

    DEVICE Strip take() const {
        Strip strip;
        UNROLL for (int h = 0; h < 2; h++) {
            const Words4 pairs = load_shared4(half(h));
            UNROLL for (int i = 0; i < 8; i++) strip.x[8 * h + i] =
                widen<F16>(pairs.word[i / 2] >> i % 2 * 16);
        }
        return strip;
    }
};

// A tile's keys share the largest of their scales, which costs the main loop nothing. Where that
// would leave a key under five bits, or one is NaN, each keeps its own and the tile's is 0.
DEVICE void quantize_k(const fg_params &params, Slice keys, int first) {
    constexpr u32 TURNS = (BN - 1) / ROWS_AT_ONCE + 1, SCRATCH_BYTES = PREPARE_THREADS / 8;
    auto row_at = [&](u32 turn) {
        const u32 i = turn * ROWS_AT_ONCE + threadIdx.x / ROW_LANES;
        return i < BN ? first + (int)i : -1;
    };
    auto stash = [](u32 turn) {
        return StashedStrip{shared_base() + 2 * SCRATCH_BYTES + turn * StashedStrip::BYTES};
    };
    float most = 0, least = INF;
    ROLLED for (u32 turn = 0; turn < TURNS; turn++) {
        const int row = row_at(turn);
        const Strip mean = Strip::mean_of(params, keys); // anew, since keeping it would spill
        Strip strip = Strip::load<D_QK>(keys.find(params.k, row), own_column());
        UNROLL for (int c = 0; c < 16; c++) strip.x[c] -= keys.has(row) ? mean.x[c] : 0;
        const float limit = max_over<ROW_LANES>(strip.largest());
        strip.saturate(limit);
        strip.rotate(limit);
        // Q's steps are 127 times smaller than its scale says. K's scale makes up for that.
        const float top = strip.top(), scale = limit * (top * (HADAMARD / 448.0f / 127 / 127));
        stash(turn).put(strip, 127 / top);
        store_shared1(stash(turn).scale(), as_bits(scale));
        most = max_with_nan(most, scale), least = top > 1 ? fminf(least, scale) : least;
    }
    most = block_max(most, shared_base());
    const bool even = most / 8 <= -block_max(-least, shared_base() + SCRATCH_BYTES);

    const u64 of_tile = scale_address(params.k_scale, keys, first);
    if (threadIdx.x == 0) store_global(of_tile, even ? most : 0);
    ROLLED for (u32 turn = 0; turn < TURNS; turn++) {
        const int row = row_at(turn);
        const float own = as_float(load_shared1(stash(turn).scale())), scale = even ? most : own;
        stash(turn).take().store_s8(keys.find(params.k_copy, row), own / scale);
        if (own_column() == 0 && row >= 0)
            store_global(key_scales_of(params, of_tile) + 4 * (row - first), scale);
    }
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
