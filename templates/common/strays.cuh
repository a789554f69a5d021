// Finds the queries for which a variant reads outside a tensor. Their rows become NaN.
//
// A variant specialises Reads for its score or its mask, if an index there may be out of range.
// `may_stray` judges a query and a range of keys cheaply, and `strays` one score exactly.
template <bool OF_MASK> struct Reads { static constexpr bool UNCHECKED = false; };

// Whether `query` strays at a key before `end`, among COUNT pairs of keys that lie STEP apart. The
// whole warp calls this.
template <class Of, int COUNT, int STEP>
DEVICE bool strays_among(const fg_params &params, const Place &place, int query, int first,
                         int end) {
    bool found = false;
    if constexpr (Of::UNCHECKED) {
        const Range keys = {first, min(first + STEP * (COUNT - 1) + 1, end - 1)};
        const bool exists = ((u32)query < (u32)place.len_q) & (first < end);
        if (__builtin_expect(vote_any(exists & Of::may_stray(params, place, query, keys)), 0)) {
            ROLLED for (int i = 0; i < 2 * COUNT; i++) {
                const int key = first + i / 2 * STEP + i % 2;
                found |= exists & (key < end) & Of::strays(params, place, query, key);
            }
        }
    }
    return found;
}

// Puts a NaN into each row of a fragment whose bit is set.
template <int FIRST = 0, int N> DEVICE void spoil(float (&s)[N], u32 rows) {
    UNROLL for (int r = 0; r < 2; r++) s[FIRST + 2 * r] =
        rows >> r & 1 ? as_float(0x7fffffff) : s[FIRST + 2 * r];
}
