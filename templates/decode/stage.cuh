// A pipeline stage holds KEYS keys and values in shared memory. Warps fill it and multiply by it.
//
// Floats are a run of boxes in the 128-byte swizzle: 16-byte chunk c of row r is at c ^ r % 8.
// 8-bit ones are widened on their way to the tensor cores. ldmatrix takes them for half as many
// 16-bit ones, which permutes the columns within each 16; see pair_column.

//% local k_type, v_type = require("tile/elements").stored(spec)
constexpr int STEPS = (D_QK + 15) / 16, GROUPS = (D_V + 15) / 16; // of 16 columns
using ProductK = ElementK::Product;
using ProductV = ElementV::Product;

// The column of this lane's first or second pair, within 16 columns of Q or O. T is the type of K
// for the first, and of V for the second.
template <class T> DEVICE int pair_column(int half) {
    return T::BITS < 16 ? lane_id() % 4 * 4 + 2 * half : lane_id() % 4 * 2 + 8 * half;
}

// Where O's fragment has element e of row r among those two pairs, for the c-th 16 columns.
constexpr int element_of(int c, int r, int e) {
    return 8 * c + 2 * r + (ElementV::BITS < 16 ? e % 2 * 4 + e / 2 : e / 2 * 4 + e % 2);
}

template <class T, int N>
DEVICE void multiply_add(float (&x)[N], int tile, const u32 (&a)[4], u32 b0, u32 b1) {
    float d[4] = {x[4 * tile], x[4 * tile + 1], x[4 * tile + 2], x[4 * tile + 3]};
    mma_sync<T>(d, a, {b0, b1});
    UNROLL for (int i = 0; i < 4; i++) x[4 * tile + i] = d[i];
}

DEVICE void copy_chunk(u32 to, u64 from, bool present) {
    $(decode.once and "copy_async_once" or "copy_async")(to, from, present);
}

template <class T, int WIDTH> struct BlockRows;
//% if k_type.block or v_type.block then include "decode/blocks.cuh" end

struct Stage {
    static constexpr u32 BOX_BYTES = 128 * KEYS, BYTES = $(decode.stage_bytes);
    static constexpr u32 VALUES = $(decode.values_at);
    static constexpr int WARP_KEYS = KEYS / WARPS_Q; // that each warp copies
    u32 address;

    // Stage i of the pipeline of the warps with this `kv`.
    DEVICE static Stage of(int kv, int i) { return {shared_base() + (i * WARPS_KV + kv) * BYTES}; }

    // Eight lanes copy a row of a box. Lane i has the address of the warp's i-th row, or 0.
    template <int ROW_BYTES> DEVICE static void copy_rows(u32 to, u64 own) {
        constexpr int CHUNKS = ROW_BYTES / 16;
        const u32 chunk = lane_id() % 8;
        UNROLL for (int first = 0; first < WARP_KEYS; first += 4) {
            const u32 row = first + lane_id() / 8;
            const u64 from = shuffle_wide(own, row);
            UNROLL for (int box = 0; 8 * box < CHUNKS; box++) {
                if (8 * box + chunk >= round_up(CHUNKS, 2)) continue;
                copy_chunk(to + box * BOX_BYTES + 128 * row + 16 * (chunk ^ row % 8),
                           from + 128 * box + 16 * chunk, from && 8 * box + chunk < CHUNKS);
            }
        }
    }

    // Lane i has the slot of the warp's i-th key. A `bad_page`, or a row of blocks at an unaligned
    // end of the cache, is rare enough to wait for the copies.
    DEVICE void fill(const fg_params &params, Slot slot, bool bad_page, int head, Warp warp) const {
        const fg_cache &cache = params.cache;
        const u32 first = WARP_KEYS * warp.q, to = address + 128 * first;
        bool overhangs[2] = {};
        const u64 key = slot.exists(cache) ? slot.address(cache.k, head) : 0;
        //% if k_type.block then
        const BlockRows<ElementK, D_QK> keys = {address};
        static_assert(keys.BYTES <= VALUES);
        overhangs[0] = keys.overhangs(key, cache.k, params.cache_ends[0]);
        keys.fill(first, overhangs[0] ? 0 : key);
        //% else
        copy_rows<bytes_of<ElementK>(D_QK)>(to, key);
        //% end
        const u64 value = slot.exists(cache) ? slot.address(cache.v, head) : 0;
        //% if v_type.block then
        const BlockRows<ElementV, D_V> values = {address + VALUES};
        static_assert(VALUES + values.BYTES <= BYTES);
        overhangs[1] = values.overhangs(value, cache.v, params.cache_ends[1]);
        values.fill(first, overhangs[1] ? 0 : value);
        //% else
        copy_rows<bytes_of<ElementV>(D_V)>(to + VALUES, value);
        //% end
        if (__builtin_expect(!vote_any(bad_page | overhangs[0] | overhangs[1]), 1)) return;
        copy_commit();
        copy_wait<0>();
        sync_warp();
        //% if k_type.block then
        if (overhangs[0]) keys.copy_exactly(first + lane_id(), key);
        if (bad_page) store_shared1(keys.room(first + lane_id()), as_bits(QUIET_NAN));
        //% else
        if (bad_page) spoil_key(to, lane_id());
        //% end
        //% if v_type.block then
        if (overhangs[1]) values.copy_exactly(first + lane_id(), value);
        //% end
    }

    // This lane's row of the 16 keys from `key` on, in the two chunks from 2 * pair on.
    DEVICE u32 matrix_row(int key, int pair, u32 row, u32 second) const {
        return (address + 128 * row + 16 * (second ^ row % 8) ^ pair % 4 * 32) +
               (pair / 4 * BOX_BYTES + 128 * key);
    }

    // Computes S = Q K^T, where q(i) is the i-th step of the queries' fragment.
    template <class Q> DEVICE void multiply_keys(float (&s)[KEYS / 2], const Q &q) const {
        UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] = 0;
        //% if k_type.block then
        BlockRows<ElementK, D_QK>{address}.multiply_keys(s, q);
        //% else
        const u32 lane = lane_id();
        UNROLL for (int pair = 0; 2 * pair < STEPS * ElementK::BYTES; pair++) {
            UNROLL for (int key = 0; key < KEYS; key += 16) {
                const Words4 k =
                    load_matrices(matrix_row(key, pair, lane % 8 + lane / 16 * 8, lane / 8 % 2));
                UNROLL for (int i = 0; i < 4; i++) {
                    const u32 x = k.word[i], tile = key / 8 + i / 2;
                    //% if k_type.widened then
                    const int step = 2 * pair + i % 2;
                    if (step >= STEPS) continue;
                    multiply_add<ProductK>(s, tile, q(step).word, widen_fp8<ElementK, 0, 1>(x),
                                           widen_fp8<ElementK, 2, 3>(x));
                    //% else
                    if (i % 2 == 0) multiply_add<ProductK>(s, tile, q(pair).word, x, k.word[i + 1]);
                    //% end
                }
            }
        }
        //% end
    }

    // Computes O += P V.
    DEVICE void add_values(float (&o)[8 * GROUPS], const u32 (&p)[KEYS / 4]) const {
        //% if v_type.block then
        BlockRows<ElementV, D_V>{address + VALUES}.add_values(o, p);
        //% else
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            const u32 a[4] = {p[key / 4], p[key / 4 + 1], p[key / 4 + 2], p[key / 4 + 3]};
            UNROLL for (int pair = 0; 2 * pair < GROUPS * ElementV::BYTES; pair++) {
                const Words4 v = load_matrices_transposed(
                    VALUES + matrix_row(key, pair, lane_id() % 16, lane_id() / 16));
                UNROLL for (int i = 0; i < 2; i++) {
                    const u32 x = v.word[2 * i], y = v.word[2 * i + 1], chunk = 2 * pair + i;
                    //% if v_type.widened then
                    if (chunk >= GROUPS) continue;
                    multiply_add<ProductV>(o, 2 * chunk, a, widen_fp8<ElementV, 0, 2>(x),
                                           widen_fp8<ElementV, 0, 2>(y));
                    multiply_add<ProductV>(o, 2 * chunk + 1, a, widen_fp8<ElementV, 1, 3>(x),
                                           widen_fp8<ElementV, 1, 3>(y));
                    //% else
                    multiply_add<ProductV>(o, chunk, a, x, y);
                    //% end
                }
            }
        }
        //% end
    }
};
