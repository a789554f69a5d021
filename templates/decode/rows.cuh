// Decode's rows of O: how they are finalised, repaired, or made NaN.

// One of a key head's packed rows, which is one query of one query head.
struct Row {
    Slice slice;
    int query;

    DEVICE Row(const fg_params &params, int request, Span queries, int key_head, u32 row)
        : query(row / params.group) {
        slice = {request, key_head * params.group + (int)(row - query * params.group), queries};
    }

    // The `leader` writes the LSE. Returns what the row's sum of values is multiplied by.
    DEVICE float finalize(const fg_params &params, int key_head, float reference, float total,
                          bool leader) const {
        float lse = fmaf(fast_log2(total), LN_2, rounded_product(reference, natural_scale(params)));
        const float factor = close_row(params, slice.head, lse) *
                             cache_scale(params.cache.v_scale, slice.batch, key_head);
        if (leader && params.lse.address) store_global(slice.address(params.lse, query), lse);
        return total == 0 ? 0 : factor * fast_reciprocal(total);
    }
};

// The slow path for the 16 rows of a key head from `first` on. It writes WIDTH columns of O from
// `column` on, and again after each `step`.
template <int WIDTH>
DEVICE void repair(const fg_params &params, int number, int key_head, u32 first, ClosedRows rows,
                   int column, int step) {
    const Sizes sizes = Sizes::of(params, number);
    Site<false> site;
    UNROLL for (int r = 0; r < 2; r++) {
        const u32 last = sizes.queries.length * params.group - 1;
        const Row row(params, number, sizes.queries, key_head, min(first + own_row(r), last));
        site.place[r] = place_of(params, number, row.slice.head, sizes.queries, {0, sizes.keys});
        site.row[r] = row.query;
    }
    ROLLED for (; column < D_V; column += step) {
        float o[WIDTH / 2];
        repair_values(params, o, column, site, rows);
    }
}

// A repair within the main loop would take registers from it. So a warp leaves this note in place
// of its first columns of a row that is not finite, and comes back when the loop has ended.
struct RepairNote {
    static constexpr u32 MARK = 0x7fe17fe1; // a pair of NaNs that no rounding gives

    DEVICE static u64 address(const fg_params &params, const Row &row, int column) {
        return row.slice.address(params.o, row.query) + 2 * column;
    }
    DEVICE static void write(const fg_params &params, const Row &row, int column, float reference,
                             float factor) {
        store_global(address(params, row, column),
                     Words4{{MARK, as_bits(reference), as_bits(factor)}});
    }
};

// Goes through the block's range again, and repairs the warp's rows, from `first` on in each work
// tile that is not split. Inlined, it would share values with the main loop, and keep them in
// registers meanwhile.
__device__ __attribute__((noinline)) void repair_range(const fg_params &params, int first,
                                                       int column, int step) {
    WorkIterator work;
    sync_warp();
    ROLLED for (work.start(params, Sizes::of(params, lane_id())); work.valid; work.next(params)) {
        const Request &request = work.request;
        const bool begins = work.key_tile == 0;
        ROLLED while (!work.ends_split()) work.next_in_split();
        if (!begins || work.key_tile + 1 < request.key_tiles) continue;

        ClosedRows rows = {};
        ROLLED for (u32 r = 0; r < 2 && work.row + first + own_row(r) < request.rows(params); r++) {
            const Row row(params, request.number, request.queries, work.head,
                          work.row + first + own_row(r));
            const Words4 note = load_global<Words4>(RepairNote::address(params, row, column));
            rows.set(r, as_float(note.word[1]), as_float(note.word[2]),
                     note.word[0] == RepairNote::MARK);
        }
        repair<16>(params, request.number, work.head, work.row + first, rows, column, step);
    }
}

// Gives NaN to the requests whose lengths are out of range. The last warps of the grid look at 32
// requests each.
DEVICE void spoil_overruns(const fg_params &params) {
    constexpr u32 BLOCK = $(decode.combine_threads);
    ROLLED for (u64 first = (gridDim.x - 1 - blockIdx.x) * BLOCK + threadIdx.x / 32 * 32;
                first < (u64)params.batch; first += gridDim.x * BLOCK) {
        const int own = first + lane_id();
        ROLLED for (u32 found = vote_bits(own < params.batch && overruns(params, own)); found;
                    found ^= 1u << highest_bit(found)) {
            const int request = first + highest_bit(found);
            const Span span = span_of(params.queries, request);
            ROLLED for (int head = 0; head < params.queries.heads; head++)
                clear_results(params, {request, head, span}, 0, span.length, QUIET_NAN);
        }
    }
}
