//% spec.cache_dtype, spec.v_dtype = "e4m3", "e4m3" -- so that its conversions are emitted
//% include "tile/prelude.cuh"
//% include "ptx/barrier.cuh"
//% include "ptx/copy.cuh"
//% include "ptx/launch.cuh"
//% include "ptx/mma.cuh"
//% include "writer.cuh"

// Uses the primitives that exercise.cu leaves out, all of which every target has. Q has 50 rows of
// 72 small whole numbers.
enum Section {
    CONVERSIONS,
    FP8,
    BITS,
    COPIES,
    TRANSPOSED,
    MMA_SYNC,
    ADDITIONS,
    QUANTS,
    APPROXIMATIONS
};

DEVICE void conversions(const fg_params &params, u32 t) {
    Writer out(params, CONVERSIONS);
    ROLLED for (u32 i = 0; i < 8; i++) {
        // From below fp16's subnormals to beyond its largest value.
        const float x =
            as_float((t * 2654435761u + i * 40503) % 0x16000000 + 0x32000000 + (i << 31));
        const u32 half = pack_pair<F16>(x, 3 * x), bfloat = pack_pair<BF16>(x, 3 * x);
        out(half), out(bfloat);
        out(as_bits(widen<F16>(half))), out(as_bits(widen<BF16>(bfloat)));
        out(as_bits(widen(pack_pair(x, x) >> 16)));
    }

    // Every code but NaN, in every byte.
    Writer wide(params, FP8);
    ROLLED for (u32 sign = 0; sign < 2; sign++) {
        u32 word = 0;
        UNROLL for (u32 i = 0; i < 4; i++) word |= ((t + 29 * i) % 127 | (sign + i) % 2 << 7)
                                                   << 8 * i;
        wide({{widen_fp8<E4M3, 0, 1>(word), widen_fp8<E4M3, 2, 3>(word),
               widen_fp8<E4M3, 0, 2>(word), widen_fp8<E4M3, 1, 3>(word)}});
        wide(widen_fp8<E4M3, 3, 0>(word));
    }

    const float x = ((int)t - 63.5f) * 0.11f;
    const float results[] = {x, fast_tanh(x), fast_tanh(INF), fast_tanh(-1e30f)};
    Writer approximations(params, APPROXIMATIONS);
    approximations(results);
    const u32 nans = widen_fp8<E4M3, 0, 1>(0xff7f); // their bits may differ
    approximations(as_bits(widen<F16>(nans >> t % 2 * 16)));
    raise_flag(params.lse.address + APPROXIMATIONS * SECTION_BYTES + 4 * (5 * 128 + t), t % 3);
}

DEVICE void bits(const fg_params &params, u32 t) {
    Writer out(params, BITS);
    const u32 word = t * 2654435761u >> t % 32;
    out(vote_bits(t * t % 7 < 3)), out(count_bits(word)), out(highest_bit(word));
}

DEVICE void quants(const fg_params &params, u32 t) {
    Writer out(params, QUANTS);
    const u32 word = t * 2654435761u, own = shared_base() + 4 * t;
    store_shared1(own, word);
    out(load_shared_half(own + t % 2 * 2));
    out(permute_bytes(word, ~t, word >> 9 & 0x7777));
    const u32 pair = and_xor(word, 0x00ff00ff, 0x64806480);
    out(pair), out(scaled_difference(pair, 0x64806480, word >> 3 & 0xbfffbfff));
    sync_block();
}

DEVICE void copies(const fg_params &params, u32 t) {
    const u32 own = shared_base() + 16 * t, other = shared_base() + 16 * (127 - t);
    const u64 from = params.q.address + t / 8 * params.q.row + t % 8 * 16;
    UNROLL for (int i = 0; i < 3; i++) store_shared4(own + 2048 * i, {{t, 1, 2, 3}});
    sync_block();

    // What is absent has no address at all.
    copy_async(own, from, true);
    copy_commit();
    copy_async(own + 2048, t % 3 ? from + 16 * params.q.row : 0, t % 3);
    copy_async_once(own + 4096, t % 5 ? from + 32 * params.q.row : 0, t % 5);
    copy_commit();
    Writer out(params, COPIES);
    copy_wait<1>();
    out(load_shared4(own));
    copy_wait<0>();
    sync_block();
    out(load_shared4(other + 2048)), out(load_shared4(other + 4096));
    Writer(params, TRANSPOSED)(load_matrices_transposed(shared_base() + t * 37 % 128 * 16));
}

template <class T> DEVICE void multiply(Writer &out, u32 t) {
    auto pair = [&](u32 i) {
        return pack_pair<T>((t * 7 + i * i) % 13 - 6.0f, (t * t + 5 * i) % 11 * 0.25f - 1);
    };
    float sums[4] = {1, 2, 3, 4};
    mma_sync<T>(sums, {pair(0), pair(1), pair(2), pair(3)}, {pair(4), pair(5)});
    out(sums);
}

extern "C" __global__ void __launch_bounds__(128)
    portable(const __grid_constant__ fg_params params) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    const u32 t = threadIdx.x;
    conversions(params, t);
    bits(params, t);
    quants(params, t);
    copies(params, t);
    Writer products(params, MMA_SYNC);
    multiply<F16>(products, t), multiply<BF16>(products, t);
    add_global(params.lse.address + ADDITIONS * SECTION_BYTES + t % 11 * 4, t * 0.5f - 7);
    add_global(params.lse.address + ADDITIONS * SECTION_BYTES + t % 3 * 8, Floats2{1, t * 0.25f});
}
