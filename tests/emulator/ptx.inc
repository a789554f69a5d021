// The emulated versions of templates/ptx/. The emulator's compiler puts this where the first of
// those files was.

// arithmetic.cuh
DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float flush_to_zero(float x) { return fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
DEVICE float fast_exp2(float x) { return flush_to_zero(__builtin_exp2f(x)); }
DEVICE float fast_log2(float x) { return __builtin_log2f(flush_to_zero(x)); }
DEVICE float fast_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }
DEVICE float rounded_product(float a, float b) { return a * b; }
DEVICE float fast_tanh(float x) { return __builtin_tanhf(x); }
template <class T = Element> DEVICE u32 pack_pair(float low, float high) {
    return emulator::encode(SAME<T, BF16>, low) | emulator::encode(SAME<T, BF16>, high) << 16;
}
template <class T = Element> DEVICE float widen(u32 pair) {
    return emulator::decode(SAME<T, BF16>, pair);
}
template <class T> DEVICE float decode_fp8(u32 byte) {
    const int one = 1 << T::FRACTION_BITS, field = (byte & 0x7f) / one, fraction = byte % one;
    float size = __builtin_ldexpf(field ? one + fraction : fraction,
                                  max(field, 1) - T::BIAS - T::FRACTION_BITS);
    if (size > T::LARGEST) size = fraction ? __builtin_nanf("") : __builtin_inff();
    return byte & 0x80 ? -size : size;
}
template <class T, int FIRST, int SECOND> DEVICE u32 widen_fp8(u32 word) {
    return pack_pair<F16>(decode_fp8<T>(word >> 8 * FIRST), decode_fp8<T>(word >> 8 * SECOND));
}
DEVICE u32 permute_bytes(u32 a, u32 b, u32 selector) {
    u32 x = 0;
    for (int i = 0; i < 4; i++)
        x |= (((u64)b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return x;
}
DEVICE u32 twice(u32 half) { return (half & 0xffff) * 0x10001; }
DEVICE u32 and_xor(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }
DEVICE u32 scaled_difference(u32 a, u32 b, u32 scale) {
    const u32 x =
        pack_pair<F16>(widen<F16>(a) - widen<F16>(b), widen<F16>(a >> 16) - widen<F16>(b >> 16));
    return pack_pair<F16>(widen<F16>(x) * widen<F16>(scale),
                          widen<F16>(x >> 16) * widen<F16>(scale >> 16));
}
DEVICE u32 multiply_pairs(u32 a, u32 b) {
    return pack_pair(widen(a) * widen(b), widen(a >> 16) * widen(b >> 16));
}

// fp8.cuh
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
    using emulator::encode_e4m3;
    return encode_e4m3(a) | encode_e4m3(b) << 8 | encode_e4m3(c) << 16 | encode_e4m3(d) << 24;
}
DEVICE u32 nearest_byte(float x) { return x > 255 ? 255 : x > 0 ? x + 0x1p23f - 0x1p23f : 0; }
DEVICE u32 pack_u8(float a, float b, float c, float d) {
    return nearest_byte(a) | nearest_byte(b) << 8 | nearest_byte(c) << 16 | nearest_byte(d) << 24;
}
DEVICE u32 nearest_s8(float x) {
    return x > 127 ? 127 : x < -128 ? 128 : x == x ? as_bits(x + 0x1.8p23f) & 255 : 0;
}
DEVICE u32 pack_s8(float a, float b, float c, float d) {
    return nearest_s8(a) | nearest_s8(b) << 8 | nearest_s8(c) << 16 | nearest_s8(d) << 24;
}
DEVICE float max_with_nan(float a, float b) {
    return a != a || b != b ? as_float(0x7fffffff) : a > b ? a : b;
}

// warp.cuh
using emulator::shuffle;
using emulator::sync_warp;
DEVICE u32 shuffle_xor(u32 x, int mask) { return shuffle(x, threadIdx.x % 32 ^ mask); }
DEVICE u32 shuffle_up(u32 x, int distance) {
    const int lane = threadIdx.x % 32;
    return shuffle(x, lane >= distance ? lane - distance : lane);
}
DEVICE u32 transpose_matrix(u32 pair) {
    const int row = threadIdx.x % 32 / 4, from = threadIdx.x % 4 * 8 + row / 2, half = row % 2 * 16;
    const u32 low = shuffle(pair, from), high = shuffle(pair, from + 4);
    return (low >> half & 0xffff) | high >> half << 16;
}
DEVICE bool vote_any(bool x) { return emulator::ballot(x); }
DEVICE int vote_first(bool x) { return __builtin_ffs(emulator::ballot(x)) - 1; }
DEVICE u32 vote_bits(bool x) { return emulator::ballot(x); }
DEVICE int count_bits(u32 x) { return __builtin_popcount(x); }
DEVICE int highest_bit(u32 x) { return x ? 31 - __builtin_clz(x) : -1; }

// mma.cuh
template <class T = Element>
DEVICE void mma_sync(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    emulator::mma_sync(SAME<T, BF16>, d, a, b);
}

// copy.cuh
using emulator::copy_arrive;
using emulator::copy_async;
using emulator::copy_commit;
using emulator::leave_fence_to_reader;
DEVICE void copy_async_once(u32 to, u64 from, bool present) { copy_async(to, from, present); }
template <int PENDING> DEVICE void copy_wait() { emulator::copy_wait(PENDING); }

// launch.cuh
using emulator::wait_for_earlier_kernels;
DEVICE void let_later_kernels_start() {}

// memory.cuh
using emulator::add_global;
using emulator::count_up;
DEVICE void add_global(u64 address, Floats2 two) {
    if (address % sizeof two) __builtin_trap();
    add_global(address, two.x), add_global(address + 4, two.y);
}
DEVICE void add_global(u64 address, Words4 x) {
    if (address % sizeof x) __builtin_trap();
    for (int i = 0; i < 4; i++) add_global(address + 4 * i, as_float(x.word[i]));
}
DEVICE u32 shared_base() { return emulator::SHARED_BASE; }
DEVICE u32 load_shared1(u32 address) {
    u32 x;
    emulator::load_shared(address, &x, sizeof x);
    return x;
}
DEVICE u32 load_shared_half(u32 address) {
    unsigned short x;
    emulator::load_shared(address, &x, sizeof x);
    return x;
}
DEVICE Words4 load_shared4(u32 address) {
    Words4 x;
    emulator::load_shared(address, &x, sizeof x);
    return x;
}
DEVICE void store_shared1(u32 address, u32 x) { emulator::store_shared(address, &x, sizeof x); }
DEVICE void store_shared4(u32 address, Words4 x) { emulator::store_shared(address, &x, sizeof x); }
DEVICE u32 add_shared(u32 address, u32 x) { // no other thread runs meanwhile
    const u32 before = load_shared1(address);
    store_shared1(address, before + x);
    return before;
}
DEVICE void max_shared(u32 address, u32 x) {
    store_shared1(address, max(load_shared1(address), x));
}
DEVICE Words4 load_matrices(u32 row_address) {
    Words4 x;
    emulator::load_matrices(row_address, x.word);
    return x;
}
DEVICE Words4 load_matrices_transposed(u32 row_address) {
    Words4 x;
    emulator::load_matrices_transposed(row_address, x.word);
    return x;
}
DEVICE void store_matrices(u32 row_address, Words4 x) {
    emulator::store_matrices(row_address, x.word);
}
template <class T> DEVICE T load_global(u64 address) {
    T x;
    emulator::load_global(address, &x, sizeof x);
    return x;
}
using emulator::peek_global;
DEVICE u64 load_optional(u64 address) { return address ? load_global<u64>(address) : 0; }
template <class T> DEVICE void store_global(u64 address, T x) {
    emulator::store_global(address, &x, sizeof x);
}
DEVICE void raise_flag(u64 address, bool wanted) {
    if (wanted) store_global(address, 1u);
}
DEVICE void store_global_once(u64 address, Words4 x) { store_global(address, x); }

// barrier.cuh
using emulator::fence_async;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;
using emulator::sync_block;
DEVICE void named_sync(int id, int threads) { emulator::named_barrier(id, threads, true); }
DEVICE void named_arrive(int id, int threads) { emulator::named_barrier(id, threads, false); }
DEVICE void fence_mbarrier_init() {}
DEVICE void mbarrier_arrive(u32 barrier) { emulator::mbarrier_arrive(barrier, 0); }
DEVICE void mbarrier_expect(u32 barrier, u32 bytes) { emulator::mbarrier_arrive(barrier, bytes); }
template <int N> DEVICE void shrink_registers() { emulator::set_registers(N, false); }
template <int N> DEVICE void grow_registers() { emulator::set_registers(N, true); }

// tma.cuh
using emulator::bulk_add;
using emulator::bulk_load;
using emulator::bulk_wait;
using emulator::bulk_wait_read;
DEVICE bool elected() { return vote_first(true) == (int)threadIdx.x % 32; }
DEVICE void bulk_load_once(u32 to, u64 from, u32 bytes, u32 barrier) {
    bulk_load(to, from, bytes, barrier);
}
DEVICE void tma_load(u32 to, const fg_tensor_map &map, u32 barrier, const int (&at)[5]) {
    emulator::tma_load(to, &map, barrier, at);
}
DEVICE void tma_load_once(u32 to, const fg_tensor_map &map, u32 barrier, const int (&at)[5]) {
    tma_load(to, map, barrier, at);
}
DEVICE void tma_store(const fg_tensor_map &map, u32 from, const int (&at)[5]) {
    emulator::tma_store(&map, from, at);
}
DEVICE void tma_prefetch(const fg_tensor_map &map, const int (&)[5]) {
    emulator::tma_prefetch(&map);
}

// semaphore.cuh
using emulator::bulk_store;
using emulator::semaphore_signal;
using emulator::semaphore_wait;

// cluster.cuh
using emulator::mbarrier_arrive_in;
using emulator::sync_cluster;
DEVICE void tma_multicast(u32 to, const fg_tensor_map &map, u32 barrier, const int (&at)[5],
                          u32 blocks) {
    emulator::tma_multicast(to, &map, barrier, at, blocks);
}

// wgmma.cuh
using emulator::wgmma_commit;
using emulator::wgmma_fence;
template <int PENDING> DEVICE void wgmma_wait() { emulator::wgmma_wait(PENDING); }
template <class T, int N> DEVICE void pin(T (&)[N]) {}

template <class Operand> DEVICE emulator::Descriptors descriptors_of(Operand x, int steps) {
    emulator::Descriptors all = {{}, Operand::TRANSPOSED != 0};
    for (int k = 0; k < steps; k++)
        all.of_step[k] = (u64)Operand::HIGH << 32 | (x.low + Operand::step(k));
    return all;
}
template <int K, int N, class A, class B>
DEVICE void wgmma_add(Depth<K>, float (&d)[N], A a, B b, bool keep) {
    emulator::wgmma_issue({SAME<Product, BF16>, keep, 2 * N, K / 16, d, nullptr,
                           descriptors_of(a, K / 16), descriptors_of(b, K / 16)});
}
template <int K, int N, class A, class B> DEVICE void wgmma(Depth<K>, float (&d)[N], A a, B b) {
    wgmma_add(Depth<K>(), d, a, b, false);
}
template <int N, int WORDS, class B>
DEVICE void wgmma_add(float (&d)[N], const u32 (&a)[WORDS], B b, bool keep) {
    emulator::wgmma_issue(
        {SAME<Product, BF16>, keep, 2 * N, WORDS / 4, d, a, {}, descriptors_of(b, WORDS / 4)});
}
template <int N, int WORDS, class B> DEVICE void wgmma(float (&d)[N], const u32 (&a)[WORDS], B b) {
    wgmma_add(d, a, b, false);
}
template <int K, int N, class A, class B>
DEVICE void wgmma_e4m3(Depth<K>, float (&d)[N], A a, B b) {
    emulator::wgmma_issue({false, false, 2 * N, K / 32, d, nullptr, descriptors_of(a, K / 32),
                           descriptors_of(b, K / 32), emulator::Product::E4M3});
}
template <int K, int N, class A, class B> DEVICE void wgmma_s8(Depth<K>, int (&d)[N], A a, B b) {
    emulator::wgmma_issue({false, false, 2 * N, K / 32, d, nullptr, descriptors_of(a, K / 32),
                           descriptors_of(b, K / 32), emulator::Product::S8});
}
template <int N, int WORDS, class B>
DEVICE void wgmma_e4m3_add(float (&d)[N], const u32 (&a)[WORDS], B b, bool keep) {
    emulator::wgmma_issue({false,
                           keep,
                           2 * N,
                           WORDS / 4,
                           d,
                           a,
                           {},
                           descriptors_of(b, WORDS / 4),
                           emulator::Product::E4M3});
}
template <int N, int WORDS, class B>
DEVICE void wgmma_e4m3(float (&d)[N], const u32 (&a)[WORDS], B b) {
    wgmma_e4m3_add(d, a, b, false);
}
