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

    // Whether a lane's sums over one tile call for no action. NaN may be a hidden score's.
    DEVICE static bool below(const float (&sums)[2], float limit) {
        return !vote_any(!(sums[0] <= limit) | !(sums[1] <= limit));
    }

    DEVICE bool held(const float (&sums)[2]) {
        lost = !below(sums, 1ull << (SLACK - 1));
        return !lost;
    }
};

// A weight far above the reference may be nearly all of its row. O then has the whole error of
// that weight's rounding, unless the row's sum has it too, and backward's delta inherits it.
constexpr float DOMINANT = 1 << USUAL_SLACK;

// For the rows whose `sums` over the last tile hold such a weight, adds the rounded weights `p` to
// the row's sum in their place. The reference then moves up to them, so that LSE stays as it was.
template <int N, int M>
DEVICE void catch_up(RowSums &rows, const float (&sums)[2], u32 (&p)[N], float (&o)[M],
                     float scale_log2) {
    float rounded[2] = {}, factor[2];
    UNROLL for (int i = 0; i < N; i++) rounded[i % 2] += widen(p[i]) + widen(p[i] >> 16);
    UNROLL for (int r = 0; r < 2; r++) {
        const float top = row_max(sums[r]);
        const bool moves = top > DOMINANT;
        const float error = moves && !DROPOUT ? rounded[r] - sums[r] : 0;
        const float growth = 1 + row_sum(error) * fast_reciprocal(row_sum(rows.sum[r]));
        const int rise = moves ? (as_bits(top) >> 23) - 127 : 0;
        factor[r] = as_float(127 - rise << 23);
        rows.sum[r] = (rows.sum[r] + error) * factor[r];
        if (moves) rows.reference[r] += (rise - fast_log2(growth)) * fast_reciprocal(scale_log2);
    }
    UNROLL for (int i = 0; i < N; i++) p[i] =
        multiply_pairs(p[i], pack_pair(factor[i % 2], factor[i % 2]));
    scale_rows(o, factor);
}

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
