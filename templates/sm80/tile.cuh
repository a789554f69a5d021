// Tiles of 16-bit elements in shared memory: how they are filled, and read as operands.
//% include "ptx/copy.cuh"

// Where this lane's row of a 16 x 16 square lies, when its four 8 x 8 matrices come down and then
// across, and when they come the other way round.
struct Lanes {
    u32 down = place(lane_id() % 16, lane_id() / 16);
    u32 across = place(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);

    DEVICE static u32 place(u32 row, u32 chunk) {
        return shared_base() + 128 * row + 16 * (chunk ^ row % 8);
    }

    // Changes nothing, but hides the values from the compiler. Called before each step, it leaves
    // two registers in use, and not one for every address that follows from them.
    DEVICE void renew() { down = shuffle(down, lane_id()), across = shuffle(across, lane_id()); }
};

// The squares of a tile from some row and column on. With ALIGNED, the column is a multiple of 64,
// or of a power of two that the squares do not exceed in width.
template <u32 BOX_BYTES, bool TRANSPOSED, bool ALIGNED = true> struct Squares {
    u32 own; // from Lanes
    u32 rows, column;

    DEVICE Words4 load(int down, int across) const {
        const u32 start = ALIGNED ? column : column + across % 4 * 16;
        const u32 first = (own ^ start % 64 * 2 ^ (ALIGNED ? across % 4 * 32 : 0)) +
                          (rows + start / 64 * BOX_BYTES);
        const u32 address = first + (across / 4 * BOX_BYTES + down * 16 * 128);
        return TRANSPOSED ? load_matrices_transposed(address) : load_matrices(address);
    }

    // Square i of a product's k-th step.
    DEVICE Words4 operator()(int i, int k) const { return TRANSPOSED ? load(k, i) : load(i, k); }
};

// A tile is a row of boxes, each 64 columns wide. Within a box, 16-byte chunk c of row r lies at
// place c ^ r % 8, so that neither copies nor ldmatrix meet a bank twice.
template <int ROWS_, int WIDTH_> struct Tile {
    static constexpr int ROWS = ROWS_, WIDTH = WIDTH_, BOXES = (WIDTH + 63) / 64;
    static constexpr int STEPS = (WIDTH + 15) / 16; // of a product along the rows
    static constexpr u32 BOX_BYTES = 128 * ROWS, BYTES = BOXES * BOX_BYTES;
    u32 offset; // in shared memory
    const Lanes &lanes;

    DEVICE u32 address() const { return shared_base() + offset; }
    DEVICE Tile operator[](u32 stage) const { return {offset + stage * BYTES, lanes}; }

    // The left and the right operand of a product that sums along the rows from `row` on.
    DEVICE Squares<BOX_BYTES, false> left(int row) const {
        return {lanes.down, offset + 128 * row};
    }
    DEVICE Squares<BOX_BYTES, false> along(int row) const {
        return {lanes.across, offset + 128 * row};
    }

    // The right operand of one that sums down the columns, for the share-th COLUMNS of them.
    template <int COLUMNS = 64> DEVICE auto down(int row, u32 share = 0) const {
        constexpr bool ALIGNED = COLUMNS % 64 == 0 || 64 % COLUMNS == 0;
        return Squares<BOX_BYTES, true, ALIGNED>{lanes.down, offset + 128 * row, share * COLUMNS};
    }
};

// Eight threads copy one row of a box.
DEVICE u32 copied_row() { return threadIdx.x / 8; }
DEVICE u32 copied_chunk() { return threadIdx.x % 8; }

// The rows of one head of one sequence in global memory.
struct Source {
    u64 own; // this thread's first chunk
    u64 stride;
    int rows;

    DEVICE Source(u64 start, u64 row_stride, int count)
        : own(start + copied_row() * row_stride + 16 * copied_chunk()), stride(row_stride),
          rows(count) {}
    DEVICE Source(const fg_view &view, Slice slice)
        : Source(slice.address(view, 0), view.row, slice.span.length) {}

    // Whether this thread's row exists, counting from first + ahead, and where its chunk lies.
    DEVICE bool find(int first, int ahead, u64 &address) const {
        address = own + (u32)first * stride + ahead * stride;
        return first + copied_row() + ahead < (u32)rows;
    }
};

// A thread's share of filling a tile, in passes that can be spread over a product. Rows that do not
// exist become zeros, and so do the columns that round a row up to whole steps.
template <class To, int THREADS> struct Copy {
    static constexpr int PASS_ROWS = THREADS / 8, PASSES = (To::ROWS + PASS_ROWS - 1) / PASS_ROWS;
    To tile;
    u64 from[PASSES];
    bool present[PASSES];

    template <class From> DEVICE Copy(To to, const From &source, int first) : tile(to) {
        UNROLL for (int i = 0; i < PASSES; i++) {
            present[i] = source.find(first, i * PASS_ROWS, from[i]);
        }
    }

    // The part-th of so many parts.
    DEVICE void operator()(int part, int parts) const {
        const u32 row = copied_row(), chunk = copied_chunk();
        const u32 own = 128 * row + 16 * (chunk ^ row % 8);
        UNROLL for (int i = 0; i < PASSES * To::BOXES; i++) {
            const int pass = i / To::BOXES, box = i % To::BOXES;
            const int rows = To::ROWS - pass * PASS_ROWS, chunks = To::WIDTH / 8 - 8 * box;
            if (i * parts / (PASSES * To::BOXES) != part) continue;
            if ((rows < PASS_ROWS && row >= rows) || chunk >= round_up(chunks, 2)) continue;
            copy_async(own + tile.address() + (box * To::BOX_BYTES + pass * PASS_ROWS * 128),
                       from[pass] + 128 * box, present[pass] && chunk < chunks);
        }
    }
};

// Waits until the copies of all threads have landed, and all have finished what they were reading.
DEVICE void finish_copies() {
    copy_commit();
    copy_wait<0>();
    sync_block();
}
