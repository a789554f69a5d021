// What the kernels for short sequences share. All the keys of a head fit a block's shared memory,
// 16 for each warp, and a warp takes 16 queries at a time. Memory bounds these kernels, so they use
// mma.sync on every GPU, and many small blocks hide each other's loads.
//% include "ptx/barrier.cuh"
//% include "ptx/copy.cuh"
//% include "tile/row_products.cuh"
//% include "schedule/packed_rows.cuh"

namespace short_keys {

constexpr int WARPS = $(tiling.short) / 16;

// 16 rows in shared memory. Their pitch is an odd number of 16 bytes, so ldmatrix meets no bank
// twice.
template <int WIDTH> struct Rows {
    static constexpr int STEPS = (WIDTH + 15) / 16;
    static constexpr u32 PITCH = 32 * STEPS + 16, BYTES = 16 * PITCH;
    u32 address;

    DEVICE Rows operator[](u32 i) const { return {address + i * BYTES}; }

    // Calls visit(address here, address in the tensor, whether it exists there) for this lane's
    // chunks of 16 bytes.
    template <class Visit>
    DEVICE void for_each_chunk(const fg_view &view, Slice slice, int first, Visit visit) const {
        constexpr int LANES = STEPS > 2 ? 8 : 2 * STEPS; // for each row
        const int row = lane_id() / LANES, chunk = lane_id() % LANES;
        u64 other = slice.address(view, first + row) + 16 * chunk;
        UNROLL for (int down = 0; down < 16; down += 32 / LANES, other += 32 / LANES * view.row) {
            UNROLL for (int across = 0; across < 2 * STEPS; across += LANES) {
                if (across + chunk >= 2 * STEPS) continue;
                visit(at(row + down, across + chunk, 0), other + 16 * across,
                      slice.has(first + row + down) & (across + chunk < WIDTH / 8));
            }
        }
    }

    // Rows that do not exist become zeros, and so do the columns that round a row up.
    DEVICE void fill(const fg_view &view, Slice slice, int first) const {
        for_each_chunk(view, slice, first,
                       [](u32 own, u64 other, bool exists) { copy_async(own, other, exists); });
    }

    // Writes a fragment, each row times its factor, through these rows to whole lines of a tensor.
    DEVICE void send(const fg_view &view, Slice slice, int first, const float (&x)[WIDTH / 2],
                     const float (&factor)[2]) const {
        UNROLL for (int k = 0; k < STEPS; k++) {
            Words4 pairs = {};
            UNROLL for (int c = 0, i = 8 * k; c < 4 && i < WIDTH / 2; c++, i += 2) pairs.word[c] =
                pack_pair(x[i] * factor[c % 2], x[i + 1] * factor[c % 2]);
            //% if spec.capability >= 90 then
            store_matrices(at(lane_id() % 16, lane_id() / 16, k), pairs);
            //% else
            UNROLL for (int c = 0; c < 4; c++)
                store_shared1(at(own_row(c % 2), c / 2, k) + 2 * first_column(), pairs.word[c]);
            //% end
        }
        sync_warp();
        for_each_chunk(view, slice, first, [](u32 own, u64 other, bool exists) {
            const Words4 chunk = load_shared4(own);
            if (exists) store_global(other, chunk);
        });
    }

    // Columns 16k to 16k + 15: as a left operand, as the right one of a product that sums along the
    // rows, and of one that sums down the columns.
    DEVICE Words4 left(int k) const { return load_matrices(at(lane_id() % 16, lane_id() / 16, k)); }
    DEVICE Words4 along(int k) const {
        return load_matrices(at(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2, k));
    }
    DEVICE Words4 down(int k) const {
        return load_matrices_transposed(at(lane_id() % 16, lane_id() / 16, k));
    }
    DEVICE u32 at(int row, int chunk, int k) const {
        return address + row * PITCH + 16 * chunk + 32 * k;
    }
};

// d += left * rows, for their columns from `first` on.
template <int N, int WIDTH>
DEVICE void add_product(float (&d)[N], Words4 left, Rows<WIDTH> rows, int first = 0) {
    UNROLL for (int k = 0; 8 * k < N; k++) add_square(d, k, left, rows.down(first / 16 + k));
}

// 16 rows that meet many others. They stay IN_REGISTERS, or else are read again each time.
template <int WIDTH, bool IN_REGISTERS = true> struct Held {
    Rows<WIDTH> rows;
    Words4 steps[Rows<WIDTH>::STEPS];

    DEVICE explicit Held(Rows<WIDTH> from) : rows(from) {
        UNROLL for (int k = 0; IN_REGISTERS && k < rows.STEPS; k++) steps[k] = rows.left(k);
    }

    // Their products with 16 others.
    DEVICE void multiply(float (&d)[8], Rows<WIDTH> others) const {
        UNROLL for (int i = 0; i < 8; i++) d[i] = 0;
        UNROLL for (int k = 0; k < rows.STEPS; k++)
            add_square(d, 0, IN_REGISTERS ? steps[k] : rows.left(k), others.along(k));
    }
};

DEVICE Words4 packed_square(const float (&x)[8]) {
    Words4 square;
    pack_fragment(square.word, x);
    return square;
}

// 16 queries of one head.
struct QueryStrip {
    Slice slice;
    int row;
    bool exists;
};

// A team of warps takes one key head of one sequence. Its size is the least power of two that has a
// warp for each strip of keys and of queries, so a block takes several of the shortest. In each
// step, its warps take the next strips of the group's queries. Blocks may split the steps.
struct Team {
    Slice keys;
    Span queries;
    bool exists;
    int size, first_warp, rank; // the last is this warp's place in the team
    int key_strips, query_strips;
    int split, first_step, end_step;

    // The host has worked out a dense batch's teams.
    DEVICE explicit Team(const fg_params &params) {
        const u32 heads = params.keys.heads, warp = shuffle(threadIdx.x / 32, 0);
        const u32 block = PACKED ? blockIdx.x : divided(blockIdx.x, params.splits_divider);
        keys.batch = PACKED ? divided(block, params.heads_divider) : 0;
        queries = span_of(params.queries, keys.batch), keys.span = key_span(params, keys.batch);
        key_strips = (keys.span.length + 15u) / 16, query_strips = (queries.length + 15u) / 16;
        const u32 all = query_strips * params.group, wanted = max(max(all, (u32)key_strips), 1u);
        const int bits = PACKED ? highest_bit(2 * min(wanted, (u32)WARPS) - 1) : params.team_bits;
        size = 1 << bits, rank = warp & size - 1, first_warp = warp - rank;

        const u32 number = (block - keys.batch * heads) * (WARPS >> bits) + (warp >> bits);
        if (!PACKED) keys.batch = divided(number, params.heads_divider);
        keys.head = PACKED ? number : number - keys.batch * heads;
        exists = PACKED ? number < heads : keys.batch < params.batch;

        const u32 steps = all + size - 1 >> bits, each = PACKED ? steps : params.split_steps;
        split = PACKED ? 0 : blockIdx.x - block * params.short_splits;
        first_step = split * each, end_step = min(first_step + each, steps);
    }

    // A packed batch has a block for each key head, and needs only some.
    DEVICE bool block_is_idle(const fg_params &params) const {
        //% if spec.packed then
        return keys.head - (first_warp >> highest_bit(size)) >= params.keys.heads ||
               !is_short(params, keys.batch);
        //% else
        return false;
        //% end
    }

    DEVICE bool has_keys() const { return exists & (rank < key_strips); }

    // How many of its warps have queries in a step.
    DEVICE int busy_warps(const fg_params &params, int step) const {
        return exists & (step < end_step) ? min(query_strips * params.group - step * size, size)
                                          : 0;
    }

    DEVICE QueryStrip strip(const fg_params &params, int step) const {
        const u32 index = step * size + rank;
        const u32 member = params.group > 1 ? index / max(query_strips, 1) : 0;
        return {{keys.batch, (int)(keys.head * params.group + member), queries},
                (int)(16 * (index - member * query_strips)),
                rank < busy_warps(params, step)};
    }

    DEVICE Place place(const fg_params &params, const QueryStrip &strip) const {
        return place_of(params, keys.batch, strip.slice.head, queries, keys.span);
    }
    DEVICE Mask mask(const fg_params &params) const {
        return Mask(params, queries.length, keys.span.length);
    }

    // Shared memory begins with a strip of K and one of V for each warp.
    static constexpr u32 KEY_BYTES = WARPS * (Rows<D_QK>::BYTES + Rows<D_V>::BYTES);
    DEVICE Rows<D_QK> k(int i) const { return Rows<D_QK>{shared_base()}[first_warp + i]; }
    DEVICE Rows<D_V> v(int i) const {
        return Rows<D_V>{shared_base() + WARPS * Rows<D_QK>::BYTES}[first_warp + i];
    }

    DEVICE void load_keys(const fg_params &params) const {
        if (!has_keys()) return;
        k(rank).fill(params.k, keys, 16 * rank);
        v(rank).fill(params.v, keys, 16 * rank);
    }
};

DEVICE void await_copies() {
    copy_commit();
    copy_wait<0>();
}

} // namespace short_keys
