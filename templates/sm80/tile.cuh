// Tiles of 16-bit elements in shared memory: how they are filled, and read as operands.
//% include "ptx/copy.cuh"

// All that a main loop needs to know of its thread.
struct ThreadPlace {
    u32 thread = threadIdx.x;

    // Where its row of a 16 x 16 square lies, when the four 8 x 8 matrices come down and then
    // across, and when they come the other way round.
    u32 down = place(lane() % 16, lane() / 16);
    u32 across = place(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);

    DEVICE static u32 place(u32 row, u32 chunk) {
        return shared_base() + 128 * row + 16 * (chunk ^ row % 8);
    }

    DEVICE u32 lane() const { return thread % 32; }
    DEVICE u32 warp() const { return thread / 32; }

    // Eight threads copy one row of a box.
    DEVICE u32 copied_row() const { return thread / 8; }
    DEVICE u32 copied_chunk() const { return thread % 8; }

    // Changes nothing, but hides the values from the compiler. Called before each step, it leaves
    // three registers in use, and not one for every address that follows from them.
    DEVICE void renew() {
        down = shuffle(down, thread), across = shuffle(across, thread);
        thread = shuffle(thread, thread);
    }
};

// The squares of a tile from some row and column on. With ALIGNED, the column is a multiple of 64,
// or of a power of two that the squares do not exceed in width.
template <u32 BOX_BYTES, bool TRANSPOSED, bool ALIGNED = true> struct Squares {
    u32 own; // from ThreadPlace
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
    const ThreadPlace &own;

    DEVICE u32 address() const { return shared_base() + offset; }
    DEVICE Tile operator[](u32 stage) const { return {offset + stage * BYTES, own}; }

    // The left and the right operand of a product that sums along the rows from `row` on.
    DEVICE Squares<BOX_BYTES, false> left(int row) const { return {own.down, offset + 128 * row}; }
    DEVICE Squares<BOX_BYTES, false> along(int row) const {
        return {own.across, offset + 128 * row};
    }

    // The right operand of one that sums down the columns, for the group-th COLUMNS of them.
    template <int COLUMNS = 64> DEVICE auto down(int row, u32 group = 0) const {
        constexpr bool ALIGNED = COLUMNS % 64 == 0 || 64 % COLUMNS == 0;
        return Squares<BOX_BYTES, true, ALIGNED>{own.down, offset + 128 * row, group * COLUMNS};
    }
};

// The rows of one head of one sequence in global memory.
struct Source {
    u64 start, stride;
    int rows;

    DEVICE static Source of(const fg_view &view, Slice slice) {
        return {slice.address(view, 0), (u64)view.row, slice.span.length};
    }

    // Whether row + ahead exists, and where. The second term is a constant.
    DEVICE bool find(u32 row, u32 ahead, u64 &address) const {
        address = start + row * stride + ahead * stride;
        return row + ahead < (u32)rows;
    }
};

// A thread's part in filling a tile, in passes that can be spread over a product. Rows that do not
// exist become zeros, and so do the columns that round a row up to whole steps.
template <class To, int THREADS> struct Copy {
    static constexpr int PASS_ROWS = THREADS / 8, PASSES = (To::ROWS + PASS_ROWS - 1) / PASS_ROWS;
    To tile;
    u64 from[PASSES];
    bool present[PASSES];

    template <class From> DEVICE Copy(To to, const From &source, int first) : tile(to) {
        UNROLL for (int i = 0; i < PASSES; i++) {
            present[i] = source.find(first + to.own.copied_row(), i * PASS_ROWS, from[i]);
            from[i] += 16 * to.own.copied_chunk();
        }
    }

    // The part-th of so many parts.
    DEVICE void operator()(int part, int parts) const {
        const u32 row = tile.own.copied_row(), chunk = tile.own.copied_chunk();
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
