// Tiles in shared memory, as TMA writes them and wgmma reads them.
//
// A tile is a run of boxes, each ROWS rows of 64 elements with the 128-byte swizzle. Columns
// beyond the head dimension, and rows beyond the sequence, arrive as zeros.

constexpr u32 BOX_ROW_BYTES = 128;
constexpr int boxes_of(int width) { return (width + 63) / 64; }

// A wgmma operand. Its inner dimension runs along the tile's rows, or down them if DOWN.
template <int ROWS, bool DOWN> struct Operand {
    static constexpr u32 BOX_BYTES = ROWS * BOX_ROW_BYTES;
    static constexpr u32 SWIZZLE_128B = 1u << 30;
    static constexpr u32 HIGH = SWIZZLE_128B | 8 * BOX_ROW_BYTES >> 4;
    static constexpr int TRANSPOSED = DOWN;
    u32 low;

    DEVICE explicit Operand(u32 address)
        : low((address >> 4) + ((DOWN ? BOX_BYTES >> 4 : 1) << 16)) {}

    // What to add to `low` for elements 16k to 16k + 15 of the inner dimension.
    static constexpr u32 step(int k) {
        return (DOWN ? 16 * k * BOX_ROW_BYTES : k % 4 * 32 + k / 4 * BOX_BYTES) >> 4;
    }
};

// TMA's last three coordinates for ROWS rows of a slice.
//
// A packed tensor's map has the axes (column, row in box, head, end of box), the second and
// fourth both with the row stride. Sliding a box along the second axis makes the rows after the
// sequence fall outside the map, so that a neighbour's values are never read.
template <int ROWS> struct Coordinates {
    int y, z, w;

    DEVICE Coordinates(Slice slice, int row) : y(row), z(slice.head), w(slice.batch) {
        if (!PACKED) return;
        const int present = slice.has(row) ? min(slice.span.length - row, ROWS) : 0;
        y = ROWS - present;
        w = present ? slice.span.start + row + present : 0;
    }
};

template <int ROWS, int WIDTH> struct Tile {
    static constexpr u32 BOX_BYTES = ROWS * BOX_ROW_BYTES, BYTES = boxes_of(WIDTH) * BOX_BYTES;
    u32 address;

    // The i-th of several such tiles side by side.
    DEVICE Tile operator[](u32 i) const { return {address + i * BYTES}; }

    // As an operand whose inner dimension is the head dimension, from `row` on.
    DEVICE Operand<ROWS, false> along(int row = 0) const {
        return Operand<ROWS, false>(address + row * BOX_ROW_BYTES);
    }

    // As an operand whose inner dimension is the rows, from column 64 * box on.
    DEVICE Operand<ROWS, true> down(int box = 0) const {
        return Operand<ROWS, true>(address + box * BOX_BYTES);
    }

    // What this lane passes to load_matrices or store_matrices, for the 16 x 16 block that starts
    // at (row, 16 * k).
    DEVICE u32 matrix_row(int row, int k) const {
        const int lane = lane_id(), chunk = (k % 4 * 2 + lane / 16) ^ lane % 8;
        return address + k / 4 * BOX_BYTES + (row + lane % 16) * BOX_ROW_BYTES + chunk * 16;
    }

    // The caller has told `barrier` to expect BYTES.
    DEVICE void load(const fg_tensor_map &map, u32 barrier, Slice slice, int row) const {
        const Coordinates<ROWS> at(slice, row);
        UNROLL for (int box = 0; box < boxes_of(WIDTH); box++) {
            tma_load(address + box * BOX_BYTES, map, barrier, 64 * box, at.y, at.z, at.w);
        }
    }

    DEVICE static void prefetch(const fg_tensor_map &map, Slice slice, int row) {
        const Coordinates<ROWS> at(slice, row);
        UNROLL for (int box = 0; box < boxes_of(WIDTH); box++) {
            tma_prefetch(map, 64 * box, at.y, at.z, at.w);
        }
    }
};
