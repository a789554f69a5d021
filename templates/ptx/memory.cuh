// Loads and stores. Shared addresses are u32 and global ones u64: kernels hold no pointers.

// The start of dynamic shared memory, aligned to 1024 bytes.
DEVICE u32 shared_base() {
    extern __shared__ __align__(1024) char shared_memory[];
    return __cvta_generic_to_shared(shared_memory);
}

DEVICE u32 load_shared1(u32 address) {
    u32 x;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

DEVICE u32 load_shared_half(u32 address) {
    u32 x;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

DEVICE Words4 load_shared4(u32 address) {
    Words4 x;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(address)
                 : "memory");
    return x;
}

DEVICE void store_shared1(u32 address, u32 x) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(x) : "memory");
}

DEVICE void store_shared4(u32 address, Words4 x) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.word[0]),
                 "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
                 : "memory");
}

// These two are atomic. The first returns what the word held.
DEVICE u32 add_shared(u32 address, u32 x) {
    asm volatile("atom.shared.add.u32 %0, [%1], %0;" : "+r"(x) : "r"(address) : "memory");
    return x;
}

DEVICE void max_shared(u32 address, u32 x) {
    asm volatile("red.shared.max.u32 [%0], %1;" ::"r"(address), "r"(x) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lanes 8j to 8j + 7 give the rows of matrix j.
DEVICE Words4 load_matrices(u32 row_address) {
    Words4 x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(row_address)
                 : "memory");
    return x;
}

// The same, with each matrix transposed.
DEVICE Words4 load_matrices_transposed(u32 row_address) {
    Words4 x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(row_address)
                 : "memory");
    return x;
}

DEVICE void store_matrices(u32 row_address, Words4 x) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" //
                 ::"r"(row_address),
                 "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
                 : "memory");
}

// T is a number or Words4. Only for memory that no other thread of this kernel writes.
template <class T> DEVICE T load_global(u64 address) {
    return *(const T *)__cvta_global_to_generic(address);
}

// 0 if the address is. It has no branch, which inside a main loop has made NVRTC 13.0 spin for
// good.
DEVICE u64 load_optional(u64 address) {
    u64 x = 0;
    asm("{ .reg .pred there; setp.ne.u64 there, %1, 0; @there ld.global.u64 %0, [%1]; }"
        : "+l"(x)
        : "l"(address));
    return x;
}

template <class T> DEVICE void store_global(u64 address, T x) {
    *(T *)__cvta_global_to_generic(address) = x;
}

// Sets a word to 1 if `wanted`. Here too, a branch has made NVRTC 13.0 spin for good.
DEVICE void raise_flag(u64 address, bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.u32 [%0], 1; }" ::"l"(address),
                 "r"((u32)wanted));
}

// For data that L2 should evict first.
DEVICE void store_global_once(u64 address, Words4 x) {
    asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(x.word[0]),
                 "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
                 : "memory");
}

// From L2, and without leaving a copy in L1. Another kernel may be writing it.
DEVICE int peek_global(u64 address) {
    int x;
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(x) : "l"(address) : "memory");
    return x;
}

DEVICE void add_global(u64 address, float x) {
    asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(address), "f"(x) : "memory");
}

// Two or four floats, each atomically. Hopper adds them in one instruction.
constexpr bool ADDS_VECTORS = $(spec.capability >= 90) && !BEFORE_12_3;

DEVICE void add_global(u64 address, Floats2 two) {
    if constexpr (ADDS_VECTORS) {
        asm volatile("red.relaxed.gpu.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(two.x),
                     "f"(two.y)
                     : "memory");
    } else {
        add_global(address, two.x), add_global(address + 4, two.y);
    }
}

DEVICE void add_global(u64 address, Words4 x) {
    if constexpr (ADDS_VECTORS) {
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                     "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
                     : "memory");
    } else {
        UNROLL for (int i = 0; i < 4; i++) add_global(address + 4 * i, as_float(x.word[i]));
    }
}

// Adds one to a 64-bit counter and returns what it held.
DEVICE u64 count_up(u64 address) {
    u64 before;
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(address));
    return before;
}
