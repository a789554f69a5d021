// Weighing a tile without looking for its maximum, in the hope that no reference has to move. The
// sums tell afterwards. A warp that was wrong computes its scores again, follows them as usual, and
// hopes no more for these rows. Either way the bits are the same.
//% include "ptx/mma.cuh"

struct Hope {
    bool lost = false;

    // Sets a tile's offsets, before its scores are ready. False if they must be followed. A row in
    // which the lane is `blind` gets no weight by its offset alone, and needs no reference.
    DEVICE bool allows(Softmax<SLACK> &softmax, float scale_log2, const bool (&blind)[2]) {
        bool plain = !lost;
        UNROLL for (int r = 0; r < 2; r++) {
            softmax.offset[r] = blind[r] ? INF : softmax.rows.reference[r] * scale_log2;
            plain &= blind[r] | (fabsf(softmax.offset[r]) <= FUSED_LIMIT);
        }
        return !vote_any(!plain);
    }

    // Whether a lane's sums over one tile show that all was well. NaN may be a hidden score's.
    DEVICE bool held(const float (&sums)[2]) {
        constexpr float MOST = 1ull << (SLACK - 1);
        lost = vote_any(!(sums[0] <= MOST) | !(sums[1] <= MOST));
        return !lost;
    }
};

// A warp's share of Q times K, with the same bits as wgmma gives but without the other warps.
// left(k) is step k of its queries.
template <int N, class Left, class KTile>
DEVICE void score_alone(float (&s)[N], Left left, KTile keys) {
    UNROLL for (int i = 0; i < N; i++) s[i] = 0;
    ROLLED for (int k = 0; k < round_up(D_QK, 16) / 16; k++) {
        const Words4 a = left(k);
        UNROLL for (int c = 0; c < N / 4; c += 2) {
            const Words4 b = load_matrices(keys.matrix_row(8 * c, k));
            UNROLL for (int half = 0; half < 2; half++) {
                mma_sync(*(float(*)[4]) & s[4 * (c + half)], a.word,
                         {b.word[half], b.word[half + 2]});
            }
        }
    }
    fence_async(); // TMA will overwrite what this has read
    sync_warp();
}
