// d (16 x 8) += a (16 x 16) * b (16 x 8), by one warp.
template <class T = Element>
DEVICE void mma_sync(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    //% for _, row in ipairs(require("tile/elements").PRODUCTS) do
    if (SAME<T, $(row.struct)>) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.$(row.name).$(row.name).f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
    //% end
}
