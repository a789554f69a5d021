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

// A product that is rounded on its own, never fused into a following addition.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

DEVICE u32 pack_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.$(spec.dtype)x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 multiply_pairs(u32 a, u32 b) {
    asm("fma.rn.$(spec.dtype)x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
    return a;
}
