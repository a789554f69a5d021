// Exchanges within a warp. All 32 lanes take part.

DEVICE u32 shuffle(u32 x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE u32 shuffle_xor(u32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
DEVICE u32 shuffle_up(u32 x, int distance) { return __shfl_up_sync(~0u, x, distance); }
DEVICE bool vote_any(bool x) { return __any_sync(~0u, x); }
DEVICE void sync_warp() { __syncwarp(); }

// An 8 x 8 matrix of 16-bit elements, a pair in each lane as in a fragment.
DEVICE u32 transpose_matrix(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// The lowest lane in which x holds, or -1.
DEVICE int vote_first(bool x) { return __ffs(__ballot_sync(~0u, x)) - 1; }

// A bit for each lane.
DEVICE u32 vote_bits(bool x) { return __ballot_sync(~0u, x); }
DEVICE int count_bits(u32 x) { return __popc(x); }
DEVICE int highest_bit(u32 x) { return 31 - __clz(x); }
