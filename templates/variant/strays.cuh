// Finds the queries for which a variant reads outside a tensor. Their rows become NaN.
//
// A variant specialises Reads for its score or its mask, if an index there may be out of range. Its
// tests grow dearer and surer: `suspect` judges a whole head, `may_stray` a query and a range of
// keys, and `strays` one score exactly.
template <bool OF_MASK> struct Reads { static constexpr bool UNCHECKED = false; };

// A bit for each of two queries that strays at a key before its `end`, among COUNT pairs of keys
// that lie STEP apart. The whole warp calls this.
template <class Of, int COUNT, int STEP>
DEVICE u32 stray_rows(const fg_params &params, const Place (&place)[2], const int (&query)[2],
                      int first, const int (&end)[2]) {
    u32 rows = 0;
    if constexpr (Of::UNCHECKED) {
        if (!vote_any(Of::suspect(params, place[0]) | Of::suspect(params, place[1]))) return 0;
        bool near[2];
        UNROLL for (int r = 0; r < 2; r++) {
            const Range keys = {first, min(first + STEP * (COUNT - 1) + 1, end[r] - 1)};
            near[r] = ((u32)query[r] < (u32)place[r].len_q) & (first < end[r]) &
                      Of::may_stray(params, place[r], query[r], keys);
        }
        if (__builtin_expect(!vote_any(near[0] | near[1]), 1)) return 0;
        ROLLED for (int i = 0; i < 2 * COUNT; i++) {
            const int key = first + i / 2 * STEP + i % 2;
            UNROLL for (int r = 0; r < 2; r++) {
                rows |= (near[r] & (key < end[r]) & Of::strays(params, place[r], query[r], key))
                        << r;
            }
        }
    }
    return rows;
}

// Puts a NaN into each row of a fragment whose bit is set.
template <int FIRST = 0, int N> DEVICE void spoil(float (&s)[N], u32 rows) {
    UNROLL for (int r = 0; r < 2; r++) s[FIRST + 2 * r] =
        rows >> r & 1 ? QUIET_NAN : s[FIRST + 2 * r];
}
