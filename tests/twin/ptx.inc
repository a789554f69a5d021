// The host twins of templates/ptx/. The twin compiler puts this where the first of those files was.

// arithmetic.cuh
DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float flush_to_zero(float x) { return fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
DEVICE float fast_exp2(float x) { return flush_to_zero(__builtin_exp2f(x)); }
DEVICE float fast_log2(float x) { return __builtin_log2f(flush_to_zero(x)); }
DEVICE float fast_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }
DEVICE float rounded_product(float a, float b) { return a * b; }
DEVICE float fast_tanh(float x) { return __builtin_tanhf(x); }
template <bool BRAIN = BF16> DEVICE u32 pack_pair(float low, float high) {
    return twin::encode(BRAIN, low) | twin::encode(BRAIN, high) << 16;
}
template <bool BRAIN = BF16> DEVICE float widen(u32 pair) { return twin::decode(BRAIN, pair); }
template <int FIRST, int SECOND> DEVICE u32 widen_e4m3(u32 word) {
    return pack_pair<false>(twin::decode_e4m3(word >> 8 * FIRST),
                            twin::decode_e4m3(word >> 8 * SECOND));
}
DEVICE u32 multiply_pairs(u32 a, u32 b) {
    return pack_pair(twin::decode(BF16, a) * twin::decode(BF16, b),
                     twin::decode(BF16, a >> 16) * twin::decode(BF16, b >> 16));
}

// warp.cuh
using twin::shuffle;
using twin::sync_warp;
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
DEVICE bool vote_any(bool x) { return twin::ballot(x); }
DEVICE int vote_first(bool x) { return __builtin_ffs(twin::ballot(x)) - 1; }
DEVICE u32 vote_bits(bool x) { return twin::ballot(x); }
DEVICE int count_bits(u32 x) { return __builtin_popcount(x); }
DEVICE int highest_bit(u32 x) { return x ? 31 - __builtin_clz(x) : -1; }

// mma.cuh
template <bool BRAIN = BF16>
DEVICE void mma_sync(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    twin::mma_sync(BRAIN, d, a, b);
}

// copy.cuh
using twin::copy_async;
using twin::copy_commit;
DEVICE void copy_async_once(u32 to, u64 from, bool present) { copy_async(to, from, present); }
template <int PENDING> DEVICE void copy_wait() { twin::copy_wait(PENDING); }

// launch.cuh
using twin::wait_for_earlier_kernels;
DEVICE void let_later_kernels_start() {}

// memory.cuh
using twin::add_global;
using twin::count_up;
DEVICE u32 shared_base() { return twin::SHARED_BASE; }
DEVICE u32 load_shared1(u32 address) {
    u32 x;
    twin::load_shared(address, &x, sizeof x);
    return x;
}
DEVICE Words4 load_shared4(u32 address) {
    Words4 x;
    twin::load_shared(address, &x, sizeof x);
    return x;
}
DEVICE void store_shared1(u32 address, u32 x) { twin::store_shared(address, &x, sizeof x); }
DEVICE void store_shared4(u32 address, Words4 x) { twin::store_shared(address, &x, sizeof x); }
DEVICE Words4 load_matrices(u32 row_address) {
    Words4 x;
    twin::load_matrices(row_address, x.word);
    return x;
}
DEVICE Words4 load_matrices_transposed(u32 row_address) {
    Words4 x;
    twin::load_matrices_transposed(row_address, x.word);
    return x;
}
DEVICE void store_matrices(u32 row_address, Words4 x) { twin::store_matrices(row_address, x.word); }
template <class T> DEVICE T load_global(u64 address) {
    T x;
    twin::load_global(address, &x, sizeof x);
    return x;
}
using twin::peek_global;
DEVICE u64 load_optional(u64 address) { return address ? load_global<u64>(address) : 0; }
template <class T> DEVICE void store_global(u64 address, T x) {
    twin::store_global(address, &x, sizeof x);
}
DEVICE void raise_flag(u64 address, bool wanted) {
    if (wanted) store_global(address, 1u);
}
DEVICE void store_global_once(u64 address, Words4 x) { store_global(address, x); }

// barrier.cuh
using twin::fence_async;
using twin::mbarrier_init;
using twin::mbarrier_wait;
using twin::sync_block;
DEVICE void named_sync(int id, int threads) { twin::named_barrier(id, threads, true); }
DEVICE void named_arrive(int id, int threads) { twin::named_barrier(id, threads, false); }
DEVICE void fence_mbarrier_init() {}
DEVICE void mbarrier_arrive(u32 barrier) { twin::mbarrier_arrive(barrier, 0); }
DEVICE void mbarrier_expect(u32 barrier, u32 bytes) { twin::mbarrier_arrive(barrier, bytes); }
template <int N> DEVICE void shrink_registers() { twin::set_registers(N, false); }
template <int N> DEVICE void grow_registers() { twin::set_registers(N, true); }

// tma.cuh
using twin::bulk_add;
using twin::bulk_load;
using twin::bulk_wait_read;
DEVICE void bulk_wait() { bulk_wait_read(); } // the twins write when they read
DEVICE bool elected() { return vote_first(true) == (int)threadIdx.x % 32; }
DEVICE void bulk_load_once(u32 to, u64 from, u32 bytes, u32 barrier) {
    bulk_load(to, from, bytes, barrier);
}
DEVICE void tma_load(u32 to, const fg_tensor_map &map, u32 barrier, const int (&at)[5]) {
    twin::tma_load(to, &map, barrier, at);
}
DEVICE void tma_store(const fg_tensor_map &map, u32 from, const int (&at)[5]) {
    twin::tma_store(&map, from, at);
}
DEVICE void tma_prefetch(const fg_tensor_map &map, const int (&)[5]) { twin::tma_prefetch(&map); }

// wgmma.cuh
using twin::wgmma_commit;
using twin::wgmma_fence;
template <int PENDING> DEVICE void wgmma_wait() { twin::wgmma_wait(PENDING); }
template <class T, int N> DEVICE void pin(T (&)[N]) {}

template <class Operand> DEVICE twin::Descriptors descriptors_of(Operand x, int steps) {
    twin::Descriptors all = {{}, Operand::TRANSPOSED != 0};
    for (int k = 0; k < steps; k++)
        all.of_step[k] = (u64)Operand::HIGH << 32 | (x.low + Operand::step(k));
    return all;
}
template <int K, int N, class A, class B> DEVICE void wgmma(Depth<K>, float (&d)[N], A a, B b) {
    twin::wgmma_issue({BF16, false, 2 * N, K / 16, d, nullptr, descriptors_of(a, K / 16),
                       descriptors_of(b, K / 16)});
}
template <int N, int WORDS, class B>
DEVICE void wgmma_add(float (&d)[N], const u32 (&a)[WORDS], B b, bool keep) {
    twin::wgmma_issue({BF16, keep, 2 * N, WORDS / 4, d, a, {}, descriptors_of(b, WORDS / 4)});
}
template <int N, int WORDS, class B> DEVICE void wgmma(float (&d)[N], const u32 (&a)[WORDS], B b) {
    wgmma_add(d, a, b, false);
}
