//% include "tile/prelude.cuh"
//% include "ptx/fp8.cuh"
//% include "sm90/pipeline.cuh"
//% include "writer.cuh"

// Uses the primitives of FP8 products. The operands are random codes, so that nearly every sum
// loses bits.
enum Section { CONVERSIONS, ONE_STEP, SMALL_FACTORS, LONG_SUMS, ACCUMULATE, INTEGERS };
using Bytes = Tile<64, 64>;

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Four codes that have only bits of `kept`, and are not NaN.
DEVICE u32 codes(u32 seed, u32 kept) {
    const u32 word = mix(seed) & kept * 0x01010101;
    return word ^ (((word & 0x7f7f7f7f) + 0x01010101) & 0x80808080) >> 7;
}

DEVICE Bytes fill(u32 index, u32 kept) {
    const Bytes tile = Bytes{shared_base()}[index];
    ROLLED for (u32 at = 4 * threadIdx.x; at < Bytes::BYTES; at += 4 * 128)
        store_shared1(tile.address + at, codes(index * Bytes::BYTES + at, kept));
    return tile;
}

DEVICE void conversions(const fg_params &params, u32 t) {
    Writer out(params, CONVERSIONS);
    ROLLED for (u32 i = 0; i < 8; i++) {
        // From 2^-12 to 2^10, with ties and their neighbours.
        const float x = as_float((115 << 23) + ((8 * t + i) % 352 << 19) + i % 3 - 1);
        out(pack_e4m3(x, -x, 1.3f * x, -7 * x));
        const float y = (8 * t + i) * 0.25f;
        out(pack_u8(y, y - 100.125f, 2 * y, x));
        out(as_bits(max_with_nan(x, y - 100)));
    }
    const float one = as_float(shuffle(as_bits(1), 0)); // which the compiler cannot fold
    out(pack_e4m3(one * INF, -one * INF, one * QUIET_NAN, one - 1));
    out(pack_u8(one * INF, -one * INF, one * QUIET_NAN, one * 1e30f));
    out(as_bits(max_with_nan(one, QUIET_NAN))), out(as_bits(max_with_nan(QUIET_NAN, one)));
}

extern "C" __global__ void __launch_bounds__(128) fp8(const __grid_constant__ fg_params params) {
    const u32 t = threadIdx.x;
    conversions(params, t);
    const Bytes any = fill(0, 0xff), other = fill(1, 0xff), small = fill(2, 0x8d);
    const Bytes positive = fill(3, 0x3f);
    fence_async();
    sync_block();

    float one_step[32], small_factors[32], long_sums[36], sums[32];
    u32 weights[16], few[4];
    UNROLL for (int i = 0; i < 16; i++) weights[i] = codes(1 << 20 | t << 4 | i, 0x7f);
    UNROLL for (int i = 0; i < 4; i++) few[i] = t == 77 ? 0x7f : codes(2 << 20 | t << 4 | i, 0xbf);
    UNROLL for (int i = 0; i < 32; i++) sums[i] =
        as_float((mix(3 << 20 | t << 5 | i) & 0x87ffffff) + (120 << 23));
    pin(weights), pin(few), pin(sums);
    wgmma_fence();
    wgmma_e4m3(Depth<32>(), one_step, any.along(), other.along());
    wgmma_e4m3(Depth<32>(), small_factors, any.along(), small.along());
    wgmma_e4m3(long_sums, weights, Tile<72, 64>{positive.address - 1024}.along());
    wgmma_e4m3_add(sums, few, other.along(), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(one_step), pin(small_factors), pin(long_sums), pin(sums);
    Writer(params, ONE_STEP)(one_step);
    Writer(params, SMALL_FACTORS)(small_factors);
    Writer(params, LONG_SUMS)(long_sums);
    Writer(params, ACCUMULATE)(sums);

    int integers[32];
    wgmma_fence();
    wgmma_s8(Depth<128>(), integers, any.along(), other.along());
    wgmma_commit();
    wgmma_wait<0>();
    pin(integers);
    Writer out(params, INTEGERS);
    UNROLL for (int i = 0; i < 32; i++) out((u32)integers[i]);
    const float y = t * 1.25f, one = as_float(shuffle(as_bits(1), 0));
    out(pack_s8(y, -y, y - 80.125f, 0.25f * y));
    out(pack_s8(one * INF, -one * INF, one * QUIET_NAN, one * -1e30f));
}
