// Conversions and special functions. A "pair" is two 16-bit floats in one register.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float x) { return __float_as_uint(x); }

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// To a relative error of 2^-11.
DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// A product that is rounded on its own, never fused into a following addition.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

template <bool BRAIN = BF16> DEVICE u32 pack_pair(float low, float high) {
    u32 pair;
    if (BRAIN) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    if (!BRAIN) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// The low half of a pair.
template <bool BRAIN = BF16> DEVICE float widen(u32 pair) {
    float x = as_float(pair << 16);
    if (!BRAIN) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)pair));
    return x;
}

// Bytes FIRST and SECOND of a word of e4m3, as an fp16 pair.
template <int FIRST, int SECOND> DEVICE u32 widen_e4m3(u32 word) {
    u32 pair;
    //% if spec.capability >= 89 then
    const u32 both =
        SECOND == FIRST + 1 ? word >> 8 * FIRST : __byte_perm(word, 0, SECOND << 4 | FIRST);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)both));
    //% else
    // The same bits in an fp16's places are 1 / 256 of the value, even if that is subnormal.
    const u32 high = __byte_perm(word, 0, SECOND << 12 | FIRST << 4 | 0x404);
    const u32 size =
        high >> 1 & 0x3f803f80; // all ones for NaN, which alone carries to the next bit
    pair = size | (size + 0x00800080 & 0x40004000) | (high & 0x80008000);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
    //% end
    return pair;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
    asm("fma.rn.$(spec.dtype)x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
    return a;
}
