// What the families' backward kernels for lists of keys share.

// The keys' gradient in fp32, padded to whole boxes. In each 16 columns, the four that a lane holds
// of a fragment's row lie together, so that one instruction adds them.
struct KeySums {
    static constexpr u32 ROW_BYTES = 4 * 64 * $(wide.boxes);

    // This lane's part of the row that another lane names. An address of 0 is no row.
    DEVICE static u64 own_part(u64 row, int lane) {
        row = shuffle_wide(row, lane);
        return row ? row + lane_id() % 4 * 16 : 0;
    }

    // Adds a fragment to those parts of two rows, from a column on.
    template <int N> DEVICE static void add(const u64 (&rows)[2], int column, const float (&x)[N]) {
        UNROLL for (int r = 0; r < 2; r++) {
            if (!rows[r]) continue;
            UNROLL for (int i = 2 * r; i < N; i += 8) {
                add_global(rows[r] + 4 * column + 64 * (i / 8),
                           Words4{{as_bits(x[i]), as_bits(x[i + 1]), as_bits(x[i + 4]),
                                   as_bits(x[i + 5])}});
            }
        }
    }
};

DEVICE RowStats stats_of(const fg_params &params, const Work &work, const Site<false> &site,
                         int r) {
    return RowStats(params, {work.batch, site.place[r].head, work.queries}, site.row[r]);
}

// Turns S into P, and dP into dS times `factor`. `absent` has a bit for each column without a key.
template <int N>
DEVICE void weigh_listed(const fg_params &params, const Site<false> &site, const RowStats (&own)[2],
                         u32 absent, float factor, float (&s)[N], float (&dp)[N]) {
    u32 lacking[2]; // a bit for each of this lane's columns that does not count
    UNROLL for (int r = 0; r < 2; r++) lacking[r] =
        own[r].lse == INF ? ~0u : absent >> first_column();
    UNROLL for (int i = 0; i < N; i++) {
        const RowStats &row = own[row_of(i)];
        const bool counts = !(lacking[row_of(i)] >> column_of(i) & 1);
        float slope;
        s[i] = row.probability(site.score(params, i, s[i], slope));
        dp[i] = s[i] * (dp[i] - row.delta) * (slope * factor);
        if (!counts) s[i] = dp[i] = 0;
    }
}
