// What the kernels with FP8 products need besides wgmma. Four bytes go into a word, `a` lowest.

// Rounds to e4m3. What lies past its range becomes 448, and NaN stays NaN.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
    u32 word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}

// These round to whole numbers, from 0 to 255 or from -128 to 127. NaN becomes 0. ptxas makes two
// instructions of each.
//% for _, byte in ipairs({ "u8", "s8" }) do
DEVICE u32 pack_$(byte)(float a, float b, float c, float d) {
    u32 word;
    asm("{ .reg .s32 a, b, c, d; .reg .b32 high;\n"
        "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;\n"
        "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;\n"
        "cvt.pack.sat.$(byte).s32.b32 high, d, c, 0; cvt.pack.sat.$(byte).s32.b32 %0, b, a, high; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
}
//% end

// Unlike fmaxf, this gives NaN if either is one.
DEVICE float max_with_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
