//% include "tile/prelude.cuh"
//% include "ptx/launch.cuh"
//% include "aux/rowwise.cuh"
//% include "kv/cache.cuh"

// Writes new keys and values to a KV cache, and applies rotary embedding to keys and queries.

DEVICE float load_half(u64 row, int column) {
    return widen(load_global<unsigned short>(row + 2 * column));
}

// Rounds to the nearest 8-bit float, and saturates at the largest finite one.
template <class T> DEVICE unsigned char narrow_fp8(float x) {
    constexpr u32 KEPT = T::FRACTION_BITS, DROPPED = 23 - KEPT, REBIAS = 127 - T::BIAS;
    constexpr u32 LEAST_NORMAL = REBIAS + 1 << 23;
    const u32 bits = min(as_bits(fabsf(x)), as_bits(T::LARGEST));
    const u32 normal =
        (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1) >> DROPPED) - (REBIAS << KEPT);
    // The last place of this sum is that of T's subnormals, so the addition rounds them.
    const float sum = as_float(bits) + as_float(LEAST_NORMAL + (DROPPED << 23));
    const u32 subnormal = as_bits(sum) & (2 << KEPT) - 1;
    return x != x ? 0x7f : (as_bits(x) >> 24 & 0x80) | (bits < LEAST_NORMAL ? subnormal : normal);
}

// Stores x as a T. Zeros stay zeros, even with a scale of 0.
template <class T> DEVICE void store_element(u64 row, int column, float x, float scale) {
    const u64 address = row + T::BYTES * column;
    if (T::SCALED) x = x == 0 ? x : x / scale;
    if constexpr (T::BITS == 8)
        store_global(address, narrow_fp8<T>(x));
    else
        store_global(address, (unsigned short)pack_pair<T>(x, 0));
}

// Each lane moves whole pairs, so a row may be rotated in place. The first `pairs` are rotated.
// A position outside the tables makes the row NaN.
template <int WIDTH, class T>
DEVICE void move_row(const fg_rotary &rotary, int pairs, int position, u64 from, u64 to,
                     float scale) {
    const bool known = (u32)position < (u32)rotary.rows;
    ROLLED for (int pair = lane_id(); pair < WIDTH / 2; pair += 32) {
        const bool halves = pair < pairs && !rotary.interleaved;
        const int column[2] = {halves ? pair : 2 * pair, halves ? pair + pairs : 2 * pair + 1};
        float x[2] = {load_half(from, column[0]), load_half(from, column[1])};
        if (pairs && !known) {
            x[0] = x[1] = QUIET_NAN;
        } else if (pair < pairs) {
            const u64 i = (u64)position * pairs + pair;
            const float cos = rotary.wide ? load_global<float>(rotary.cos + 4 * i)
                                          : load_half(rotary.cos + 2 * i, 0);
            const float sin = rotary.wide ? load_global<float>(rotary.sin + 4 * i)
                                          : load_half(rotary.sin + 2 * i, 0);
            const float first = x[0] * cos - x[1] * sin;
            x[1] = x[0] * sin + x[1] * cos, x[0] = first;
        }
        UNROLL for (int i = 0; i < 2; i++) store_element<T>(to, column[i], x[i], scale);
    }
}

// The last request that starts at or before a row of a packed tensor.
DEVICE int request_of(const fg_params &params, int row) {
    int request = 0;
    for (int after = params.batch; after - request > 1;) {
        const int middle = request + (after - request) / 2;
        (offset_of(params.queries, middle) <= row ? request : after) = middle;
    }
    return request;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    fg_append(const __grid_constant__ fg_params params) {
    const fg_cache &cache = params.cache;
    const fg_rotary &rotary = params.rotary;
    let_later_kernels_start();
    if (params.batch == 0) return;
    for_each_row(params, [&](Slice slice, int row) {
        const int request = PACKED ? request_of(params, row) : slice.batch;
        const Span span = span_of(params.queries, request);
        if ((u32)(row - span.start) >= (u32)span.length) {
            if (params.q_rotated.address) clear_rows<D_QK>(params.q_rotated, slice, row, 1);
            return;
        }

        // The length is not clamped here, or too long a request would overwrite its earlier keys.
        const i64 length = params.keys.offsets
                               ? load_global<int>(params.keys.offsets + 4ull * request)
                               : params.keys.rows;
        const i64 key = length - span.length + (row - span.start);
        const u64 token = (u64)slice.batch * params.queries.rows + row;
        const i64 wanted = rotary.positions ? load_global<int>(rotary.positions + 4 * token) : key;
        const int position = max(min(wanted, (i64)rotary.rows), (i64)-1);
        if (params.q_rotated.address) {
            move_row<D_QK, Element>(rotary, rotary.pairs, position, slice.address(params.q, row),
                                    slice.address(params.q_rotated, row), 1);
        }

        const int head = slice.head;
        const Slot slot = slot_of(cache, request, key,
                                  head < params.keys.heads && key >= 0 && key < params.keys.rows);
        if (params.k.address && slot.exists(cache)) {
            move_row<D_QK, ElementKV>(rotary, rotary.pairs, position, slice.address(params.k, row),
                                      slot.address(cache.k, head),
                                      cache_scale(cache.k_scale, request, head));
        }
        if (params.v.address && slot.exists(cache)) {
            move_row<D_V, ElementKV>(rotary, 0, 0, slice.address(params.v, row),
                                     slot.address(cache.v, head),
                                     cache_scale(cache.v_scale, request, head));
        }
    });
}
