// What Q, K and V have been divided by. The quantiser gives Q a scale for each row, V one for
// each tile, and K both.
//% include "schedule/packed_rows.cuh"

constexpr bool QUANTIZED = $(spec.quantize);
constexpr u32 SCALE_BLOCK = $(spec.quantize and tiling.n or spec.scale_block); // 0: none

DEVICE u64 scale_address(const fg_view &scales, Slice slice, u32 row) {
    const u64 of_head = scales.address + slice.head * scales.head;
    if constexpr (SCALE_BLOCK == 0) {
        return of_head + slice.batch * scales.batch;
    } else {
        const u32 first = PACKED ? (u32)slice.span.start / SCALE_BLOCK + slice.batch : 0;
        return of_head + (PACKED ? 0 : slice.batch * scales.batch) +
               (first + row / SCALE_BLOCK) * scales.row;
    }
}

// The row must exist.
DEVICE float load_scale(const fg_view &scales, Slice slice, int row) {
    return QUANTIZED || scales.address ? load_global<float>(scale_address(scales, slice, row)) : 1;
}

// The scales of one head's key tiles, for the main loop. The shuffle keeps the compiler from
// working out their address anew for each.
struct TileScales {
    u64 first;

    DEVICE TileScales() {}
    DEVICE TileScales(const fg_view &scales, Slice keys)
        : first(shuffle_wide(scale_address(scales, keys, 0), 0)) {}

    DEVICE float load(const fg_view &scales, u32 tile) const {
        if (QUANTIZED) return load_global<float>(first + 4 * tile);
        const u32 block = tile / max(SCALE_BLOCK / $(tiling.n), 1u);
        return scales.address ? load_global<float>(first + block * scales.row) : 1;
    }
};

//% if spec.quantize then
// From the address of a tile's scale to that of its keys' scales.
DEVICE u64 key_scales_of(const fg_params &params, u64 of_tile) {
    return params.key_scales + (of_tile - params.k_scale.address) * $(tiling.n);
}

// Multiplies the columns of S by the scales at `address`. The warp reads each once.
template <int N> DEVICE void scale_columns(float (&s)[N], u64 address) {
    Floats2 own[N / 32];
    UNROLL for (int i = 0; i < N / 32; i++) own[i] =
        load_global<Floats2>(address + 256 * i + 8 * lane_id());
    UNROLL for (int i = 0; i < N; i += 4) {
        const int lane = i % 32 + lane_id() % 4;
        const float left = as_float(shuffle(as_bits(own[i / 32].x), lane));
        const float right = as_float(shuffle(as_bits(own[i / 32].y), lane));
        s[i] *= left, s[i + 1] *= right, s[i + 2] *= left, s[i + 3] *= right;
    }
}
//% end

DEVICE Slice keys_of(const fg_params &params, const Place &place) {
    return {place.batch, (int)((u32)place.head / params.group), {place.first_k, place.len_k}};
}

// A product of a query and a key, as the softmax and a score function take it, is that of their
// bytes times `factor` and K's scale, plus `shift`. That is the query's product with the mean
// that the quantiser has taken out of K.
struct QueryScales {
    float factor[2], shift[2] = {};

    DEVICE QueryScales() {}
    DEVICE QueryScales(const fg_params &params, const Site<false> &site) {
        const Place &place = site.place[0];
        UNROLL for (int r = 0; r < 2; r++) {
            const Slice queries = {place.batch, site.place[r].head, {place.first_q, place.len_q}};
            const int row = min(max(site.row[r], 0), place.len_q - 1);
            if (QUANTIZED) {
                const Floats2 both = load_global<Floats2>(queries.address(params.q_scale, row));
                factor[r] = both.x, shift[r] = both.y * params.q_factor;
            } else {
                factor[r] = load_scale(params.q_scale, queries, row);
            }
            factor[r] *= params.q_factor;
            if (PACKED && !CACHED && load_global<u32>(params.disordered)) factor[r] = QUIET_NAN;
        }
    }
};
