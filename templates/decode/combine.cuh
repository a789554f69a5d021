// The partial results of splits, and the kernel that combines them.
//
// A block leaves at most two. Number 2 * block continues a work tile from the range before. The
// next number is the first split of a work tile, with a header that says which. Batch-invariant
// splits have fixed numbers instead.

// What a part of a row with this reference score counts for, where the largest is `top`.
DEVICE float weight_of(const fg_params &params, float reference, float top) {
    return reference == -INF ? 0 : fast_exp2((reference - top) * binary_scale(params));
}

// A header, and then for each row its sum of values, its reference score and its sum of weights.
struct Partial {
    static constexpr u32 HEADER_BYTES = 32, SUMS = 4 * D_V, ROW_BYTES = SUMS + 16;
    u64 address;

    DEVICE static u32 bytes(const fg_params &params) {
        return HEADER_BYTES + params.partial_rows * ROW_BYTES;
    }
    DEVICE Partial(const fg_params &params, u64 number)
        : address(params.partials + number * bytes(params)) {}
    DEVICE u64 row(int i) const { return address + HEADER_BYTES + i * ROW_BYTES; }

    DEVICE static u64 fixed_number(const fg_params &params, const Request &request, int head,
                                   int row_tile) {
        return ((u64)request.number * params.keys.heads + head) * FG_INVARIANT_SPLITS +
               row_tile * request.splits();
    }

    // Where the split that begins at this key tile goes.
    DEVICE static Partial of_split(const fg_params &params, const WorkIterator &work,
                                   int key_tile) {
        if (!INVARIANT) return Partial(params, 2 * blockIdx.x + (key_tile == 0));
        return Partial(params, fixed_number(params, work.request, work.head, work.row / ROWS) +
                                   key_tile / work.request.split_length());
    }
};

// Names a work tile and counts its splits.
struct SplitHeader {
    int splits; // 0: no work tile is split at the end of this block's range
    int request, head, row;
    Span queries;

    DEVICE void write(Partial first) const {
        store_global(first.address, Words4{{(u32)splits, (u32)request, (u32)head, (u32)row}});
        store_global(first.address + 16, Words4{{(u32)queries.start, (u32)queries.length}});
    }

    DEVICE static SplitHeader read(Partial first) {
        const Words4 a = load_global<Words4>(first.address),
                     b = load_global<Words4>(first.address + 16);
        return {(int)a.word[0],
                (int)a.word[1],
                (int)a.word[2],
                (int)a.word[3],
                {(int)b.word[0], (int)b.word[1]}};
    }
};

// One warp combines row i of some splits: the one at `first`, and others at second + j * step.
DEVICE void combine_row(const fg_params &params, const SplitHeader &header, int i, u64 first,
                        u64 second, u64 step) {
    constexpr int PARTS = (D_V + 127) / 128, AT_ONCE = 16 / PARTS;
    float top = -INF, total = 0, o[4 * PARTS] = {};
    ROLLED for (int base = 0; base < header.splits; base += AT_ONCE) {
        Floats2 sums[AT_ONCE];
        Words4 values[AT_ONCE][PARTS];
        UNROLL for (int j = 0; j < AT_ONCE; j++) {
            const int split = min(base + j, header.splits - 1);
            const u64 at = split ? second + (split - 1) * step : first;
            sums[j] = load_global<Floats2>(at + Partial::SUMS);
            UNROLL for (int p = 0; p < PARTS; p++) {
                values[j][p] = load_global<Words4>(at + 4 * min(128 * p + 4 * lane_id(), D_V - 4));
            }
        }
        const float before = top;
        UNROLL for (int j = 0; j < AT_ONCE; j++) top = fmaxf(top, sums[j].x);
        const float correction = weight_of(params, before, top);
        total *= correction;
        UNROLL for (int c = 0; c < 4 * PARTS; c++) o[c] *= correction;
        UNROLL for (int j = 0; j < AT_ONCE; j++) {
            const float weight = base + j < header.splits ? weight_of(params, sums[j].x, top) : 0;
            total += weight * sums[j].y;
            UNROLL for (int c = 0; c < 4 * PARTS; c++) o[c] +=
                weight * as_float(values[j][c / 4].word[c % 4]);
        }
    }

    const Row row(params, header.request, header.queries, header.head, header.row + i);
    const float factor = row.finalize(params, header.head, top, total, lane_id() == 0);
    UNROLL for (int p = 0; p < PARTS; p++) {
        const int column = 128 * p + 4 * lane_id();
        const u64 four = (u64)pack_pair(o[4 * p + 2] * factor, o[4 * p + 3] * factor) << 32 |
                         pack_pair(o[4 * p] * factor, o[4 * p + 1] * factor);
        if (column < D_V) store_global(row.slice.address(params.o, row.query) + 2 * column, four);
    }

    float check[1] = {};
    add_to_checks(o, check);
    if (__builtin_expect(!vote_any(!is_finite(check[0])), 1)) return;
    ClosedRows closed = {};
    closed.set(0, top, factor, own_row(0) == 0);
    repair<64>(params, header.request, header.head, header.row + i, closed, 0, 64);
}

// Each warp takes one row of one work tile at a time.
DEVICE void combine(const fg_params &params) {
    constexpr u32 WARPS = $(decode.combine_threads) / 32, ROW_TILES = FG_INVARIANT_SPLITS / 2;
    const u64 work_tiles =
        INVARIANT ? (u64)params.batch * params.keys.heads * ROW_TILES : params.decode_blocks;
    const u64 bytes = Partial::bytes(params);
    ROLLED for (u64 unit = (u64)blockIdx.x * WARPS + threadIdx.x / 32;
                unit < work_tiles * params.partial_rows; unit += (u64)gridDim.x * WARPS) {
        const u64 work_tile =
            INVARIANT ? unit / params.partial_rows : (u32)unit / params.partial_rows;
        const int i = unit - work_tile * params.partial_rows;
        SplitHeader header;
        u64 first, second, step;
        if constexpr (INVARIANT) {
            const Request request(params, work_tile / ROW_TILES / params.keys.heads);
            const int head = work_tile / ROW_TILES % params.keys.heads,
                      row_tile = work_tile % ROW_TILES;
            if (row_tile >= request.row_tiles) continue;
            header = {(int)request.splits(), request.number, head, row_tile * ROWS,
                      request.queries};
            first = Partial(params, Partial::fixed_number(params, request, head, row_tile)).row(i);
            step = bytes, second = first + step;
        } else {
            const Partial partial(params, 2 * work_tile + 1);
            header = SplitHeader::read(partial), first = partial.row(i);
            step = 2 * params.heads_per_range * bytes, second = first - bytes + step;
        }
        if (header.splits > 1 && header.row + i < header.queries.length * params.group)
            combine_row(params, header, i, first, second, step);
    }
}
