// The partial results of strands that are cut, and the kernel that joins them.
//
// A block leaves at most two pieces: number 2 * block continues a strand, and the next one begins
// one, with a header that says which. Batch-invariant pieces have fixed places instead.

//% include "decode/rows.cuh"

// What a part of a row with this reference score counts for, where the largest is `top`.
DEVICE float weight_of(const fg_params &params, float reference, float top) {
    return reference == -INF ? 0 : fast_exp2((reference - top) * binary_scale(params));
}

// A header, and then for each row its sum of values, its reference score and its sum of weights.
struct Piece {
    static constexpr u32 HEADER_BYTES = 32, SUMS = 4 * D_V, ROW_BYTES = SUMS + 16;
    u64 address;

    DEVICE static u32 bytes(const fg_params &params) {
        return HEADER_BYTES + params.partial_rows * ROW_BYTES;
    }
    DEVICE Piece(const fg_params &params, u64 number)
        : address(params.partials + number * bytes(params)) {}
    DEVICE u64 row(int i) const { return address + HEADER_BYTES + i * ROW_BYTES; }

    DEVICE static u64 fixed_number(const fg_params &params, const Request &request, int head,
                                   int row_tile) {
        return ((u64)request.number * params.keys.heads + head) * FG_INVARIANT_SPLITS +
               row_tile * request.pieces();
    }
};

// A strand's pieces.
struct Cut {
    int pieces; // 0: there is no such strand
    int request, head, row;
    Span queries;

    DEVICE void write(Piece first) const {
        store_global(first.address, Words4{{(u32)pieces, (u32)request, (u32)head, (u32)row}});
        store_global(first.address + 16, Words4{{(u32)queries.start, (u32)queries.length}});
    }

    DEVICE static Cut read(Piece first) {
        const Words4 a = load_global<Words4>(first.address),
                     b = load_global<Words4>(first.address + 16);
        return {(int)a.word[0],
                (int)a.word[1],
                (int)a.word[2],
                (int)a.word[3],
                {(int)b.word[0], (int)b.word[1]}};
    }
};

// One warp joins row i of some pieces: the one at `first`, and others at second + j * step.
DEVICE void join(const fg_params &params, const Cut &cut, int i, u64 first, u64 second, u64 step) {
    constexpr int PARTS = (D_V + 127) / 128, AT_ONCE = 16 / PARTS;
    float top = -INF, total = 0, o[PARTS][4] = {};
    ROLLED for (int base = 0; base < cut.pieces; base += AT_ONCE) {
        Floats2 sums[AT_ONCE];
        Words4 values[AT_ONCE][PARTS];
        UNROLL for (int j = 0; j < AT_ONCE; j++) {
            const int piece = min(base + j, cut.pieces - 1);
            const u64 at = piece ? second + (piece - 1) * step : first;
            sums[j] = load_global<Floats2>(at + Piece::SUMS);
            UNROLL for (int p = 0; p < PARTS; p++) {
                values[j][p] = load_global<Words4>(at + 4 * min(128 * p + 4 * lane_id(), D_V - 4));
            }
        }
        const float before = top;
        UNROLL for (int j = 0; j < AT_ONCE; j++) top = fmaxf(top, sums[j].x);
        const float correction = weight_of(params, before, top);
        total *= correction;
        UNROLL for (int c = 0; c < 4 * PARTS; c++) o[c / 4][c % 4] *= correction;
        UNROLL for (int j = 0; j < AT_ONCE; j++) {
            const float weight = base + j < cut.pieces ? weight_of(params, sums[j].x, top) : 0;
            total += weight * sums[j].y;
            UNROLL for (int c = 0; c < 4 * PARTS; c++) o[c / 4][c % 4] +=
                weight * as_float(values[j][c / 4].word[c % 4]);
        }
    }

    const Row row(params, cut.request, cut.queries, cut.head, cut.row + i);
    const float factor = row.close(params, cut.head, top, total, lane_id() == 0);
    UNROLL for (int p = 0; p < PARTS; p++) {
        const int column = 128 * p + 4 * lane_id();
        const u64 four = (u64)pack_pair(o[p][2] * factor, o[p][3] * factor) << 32 |
                         pack_pair(o[p][0] * factor, o[p][1] * factor);
        if (column < D_V) store_global(row.slice.address(params.o, row.query) + 2 * column, four);
    }

    float check = 0;
    UNROLL for (int c = 0; c < 4 * PARTS; c += 2) check =
        fmaf(o[c / 4][c % 4], o[c / 4][c % 4 + 1], check);
    if (__builtin_expect(!vote_any(!is_finite(check)), 1)) return;
    ClosedRows closed = {};
    closed.set(0, top, factor, own_row(0) == 0);
    repair<64>(params, cut.request, cut.head, cut.row + i, closed, 0, 64);
}

DEVICE void join_all(const fg_params &params) {
    constexpr u32 WARPS = $(decode.combine_threads) / 32, ROW_TILES = FG_INVARIANT_SPLITS / 2;
    const u64 strands =
        INVARIANT ? (u64)params.batch * params.keys.heads * ROW_TILES : params.decode_blocks;
    const u64 bytes = Piece::bytes(params);
    ROLLED for (u64 unit = (u64)blockIdx.x * WARPS + threadIdx.x / 32;
                unit < strands * params.partial_rows; unit += (u64)gridDim.x * WARPS) {
        const u64 strand = INVARIANT ? unit / params.partial_rows : (u32)unit / params.partial_rows;
        const int i = unit - strand * params.partial_rows;
        Cut cut;
        u64 first, second, step;
        if constexpr (INVARIANT) {
            const Request request(params, strand / ROW_TILES / params.keys.heads);
            const int head = strand / ROW_TILES % params.keys.heads, row_tile = strand % ROW_TILES;
            if (row_tile >= request.row_tiles) continue;
            cut = {(int)request.pieces(), request.number, head, row_tile * ROWS, request.queries};
            first = Piece(params, Piece::fixed_number(params, request, head, row_tile)).row(i);
            step = bytes, second = first + step;
        } else {
            const Piece leader(params, 2 * strand + 1);
            cut = Cut::read(leader), first = leader.row(i);
            step = 2 * params.team * bytes, second = first - bytes + step;
        }
        if (cut.pieces > 1 && cut.row + i < cut.queries.length * params.group)
            join(params, cut, i, first, second, step);
    }
}
