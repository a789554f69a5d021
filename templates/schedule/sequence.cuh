// Where sequences lie in their tensors, and how to clear the rows that nothing attends.

// A sequence's rows. Dense tensors have a batch axis and start at 0; packed ones have neither.
struct Span {
    int start, length;
};

template <bool PEEK> DEVICE int given_offset(const fg_side &side, int sequence) {
    const u64 address = side.offsets + 4ull * sequence;
    return PEEK ? peek_global(address) : load_global<int>(address);
}

// Offsets are clamped to the tensor, so that bad ones cannot cause a stray access.
template <bool PEEK = false> DEVICE int offset_of(const fg_side &side, int sequence) {
    return min(max(given_offset<PEEK>(side, sequence), 0), side.rows);
}

template <bool PEEK = false> DEVICE Span span_of(const fg_side &side, int sequence) {
    if (!PACKED) return {0, side.rows};
    const int start = offset_of<PEEK>(side, sequence);
    return {start, max(offset_of<PEEK>(side, sequence + 1) - start, 0)};
}

// A request's keys start at 0, and its length too is clamped.
template <bool PEEK = false> DEVICE Span key_span(const fg_params &params, int sequence) {
    const fg_side &keys = params.keys;
    if (!CACHED) return span_of(keys, sequence);
    return {0, keys.offsets ? offset_of<PEEK>(keys, sequence) : keys.rows};
}

// Whether a sequence claims rows that its tensor or its cache does not have. Its results are NaN.
template <bool PEEK = false> DEVICE bool overruns(const fg_params &params, int sequence) {
    auto outside = [&](const fg_side &side) {
        const u32 start = given_offset<PEEK>(side, sequence),
                  end = given_offset<PEEK>(side, sequence + 1);
        return (start > end) | (end > (u32)side.rows);
    };
    const fg_side &keys = params.keys;
    if (!CACHED) return PACKED && outside(params.queries) | outside(keys);
    return (PACKED && outside(params.queries)) |
           (keys.offsets && (u32)given_offset<PEEK>(keys, sequence) > (u32)keys.rows);
}

// A request's lengths. With PEEK they are read past L1, which may be done before the previous
// kernel has ended, since no later read can then find a stale copy there.
struct Sizes {
    Span queries;
    int keys;

    template <bool PEEK = false> DEVICE static Sizes of(const fg_params &params, int i) {
        if (i >= params.batch) return {};
        Sizes sizes = {span_of<PEEK>(params.queries, i), key_span<PEEK>(params, i).length};
        if (overruns<PEEK>(params, i)) sizes.queries.length = 0; // left to spoil_overruns
        return sizes;
    }

    DEVICE Sizes of_lane(int lane) const {
        return {{(int)shuffle(queries.start, lane), (int)shuffle(queries.length, lane)},
                (int)shuffle(keys, lane)};
    }

    DEVICE Words4 as_words() const {
        return {{(u32)queries.start, (u32)queries.length, (u32)keys}};
    }

    DEVICE bool differ(const Sizes &other) const {
        return keys != other.keys | queries.start != other.queries.start |
               queries.length != other.queries.length;
    }
};

// One head of one sequence.
struct Slice {
    int batch, head;
    Span span;

    DEVICE u64 address(const fg_view &view, int row) const {
        const i64 before = PACKED ? span.start * view.row : batch * view.batch;
        return view.address + before + head * view.head + row * view.row;
    }

    DEVICE bool has(int row) const { return (u32)row < (u32)span.length; }

    // 0 if there is no such row.
    DEVICE u64 find(const fg_view &view, int row) const {
        return has(row) ? address(view, row) : 0;
    }
};

// Writes a warp's fragment, each row times its factor, to the rows of a slice from `first` on.
template <int N>
DEVICE void store_rows(const fg_view &view, Slice slice, int first, const float (&x)[N],
                       const float (&factor)[2]) {
    UNROLL for (int r = 0; r < 2; r++) {
        const int row = first + own_row(r);
        store_row(slice.address(view, row), x, r, factor[r], slice.has(row) ? 2 * N : 0);
    }
}

// Fills the rows of a slice from `first` on, `count` at most, with one warp.
template <int WIDTH>
DEVICE void clear_rows(const fg_view &view, Slice slice, int first, int count, u32 pair = 0) {
    ROLLED for (int row = first + lane_id() / 4; row < first + count; row += 8) {
        if (!slice.has(row)) continue;
        ROLLED for (int column = lane_id() % 4 * 8; column < WIDTH; column += 32) {
            store_global(slice.address(view, row) + 2 * column, Words4{{pair, pair, pair, pair}});
        }
    }
}

// Calls clear(slice, first, count) for this block's part of the rows of a packed tensor that lie
// before the first sequence or after the last.
template <class Clear> DEVICE void clear_padding(const fg_side &side, int batch, Clear clear) {
    if (!PACKED) return;
    constexpr int ROWS = 32;
    ROLLED for (int tail = 0; tail < 2; tail++) {
        const int edge = offset_of(side, tail ? batch : 0);
        const Span span = tail ? Span{edge, side.rows - edge} : Span{0, edge};
        ROLLED for (u32 row = blockIdx.x * ROWS; row < (u32)span.length; row += gridDim.x * ROWS) {
            ROLLED for (int head = 0; head < side.heads; head++) {
                clear(Slice{0, head, span}, row, ROWS);
            }
        }
    }
}

DEVICE void clear_dq_padding(const fg_params &params) {
    clear_padding(params.queries, params.batch, [&](Slice slice, int first, int count) {
        clear_rows<D_QK>(params.dq, slice, first, count);
    });
}

// Forward's results for rows that see no key, and for those in no sequence. A NaN goes into O too.
DEVICE void clear_results(const fg_params &params, Slice slice, int first, int count, float lse) {
    clear_rows<D_V * ElementO::BYTES / 2>(params.o, slice, first, count,
                                          lse == lse ? 0 : as_bits(QUIET_NAN));
    ROLLED for (int row = first + lane_id(); row < first + count; row += 32) {
        if (params.lse.address && slice.has(row)) store_global(slice.address(params.lse, row), lse);
    }
}

DEVICE void clear_result_padding(const fg_params &params) {
    clear_padding(params.queries, params.batch, [&](Slice slice, int first, int count) {
        clear_results(params, slice, first, count, -INF);
    });
}
