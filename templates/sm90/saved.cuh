// dS in the workspace, on its way from the dK and dV kernel to the dQ kernel.
//
// A block holds 64 keys by 64 queries. Its 16 x 16 squares lie key by key, each as the four
// registers of a warp's transposed fragment, so that writing and reading both take whole lines.
struct SavedBlock {
    static constexpr int SIDE = FG_SAVED_BLOCK, SQUARES = SIDE / 16;
    static constexpr u32 BYTES = FG_SAVED_BLOCK_BYTES;

    // The first block of a head's queries from SIDE * line on.
    DEVICE static u64 line_address(const fg_params &params, int batch, int head, u32 line) {
        const fg_head_round &round = params.round;
        const u32 heads = batch * params.queries.heads + head - round.first_head * params.group;
        const u32 blocks = heads * round.head_blocks + line * round.first_line +
                           round.growth * line * (line - 1) / 2;
        return round.address + (u64)blocks * BYTES;
    }

    // Saves a warp's 16 keys from `key` on, if this call saves any.
    DEVICE static void save(const fg_params &params, int batch, int head, int line, u32 key,
                            const u32 (&ds)[SIDE / 4]) {
        if (params.round.heads == 0) return;
        const u64 at = line_address(params, batch, head, line) + (u64)key * (BYTES / SIDE);
        UNROLL for (int c = 0; c < SQUARES; c++) {
            store_global_once(at + chunk_offset(c),
                              {{ds[4 * c], ds[4 * c + 1], ds[4 * c + 2], ds[4 * c + 3]}});
        }
    }

    // A warp's 16 queries from `row` on, of a block in shared memory, as a left operand.
    DEVICE static void read(u32 block, int row, u32 (&ds)[SIDE / 4]) {
        Words4 squares[SQUARES];
        UNROLL for (int k = 0; k < SQUARES; k++) squares[k] =
            load_shared4(block + chunk_offset(SQUARES * k + row / 16));
        UNROLL for (int i = 0; i < SIDE / 4; i++) ds[i] =
            transpose_matrix(squares[i / 4].word[i % 2 * 2 + i / 2 % 2]);
    }
};
