// Appends each thread's words to a section of LSE, which the test has made large.
constexpr u32 SECTION_BYTES = 32768;

struct Writer {
    u64 at;

    DEVICE Writer(const fg_params &params, int section)
        : at(params.lse.address + section * SECTION_BYTES + threadIdx.x % 128 * 4) {}
    DEVICE void operator()(u32 x) { store_global(at, x), at += 128 * 4; }
    DEVICE void operator()(Words4 x) { UNROLL for (int i = 0; i < 4; i++) (*this)(x.word[i]); }
    template <int N> DEVICE void operator()(const float (&x)[N]) {
        UNROLL for (int i = 0; i < N; i++) (*this)(as_bits(x[i] + 0.0f)); // without zero's sign
    }
};
