// Where bounds cannot tell what a mask hides, the producer evaluates it for its own keys, several
// iterations ahead. Keys that no row sees are then not copied, and whole tiles of them not
// multiplied. That needs no tile map, and leaves the mask's tensors in L1 for the products' turn.
struct MaskScan {
    static constexpr int AHEAD = MASK_OPERATIONS <= 64 ? 8 : 1;

    // Two bits for the lane's key in each iteration, as in a cell of the tile map. The first copies
    // do not wait for a scan, so those keys count as partly hidden.
    u32 cells = (1 << 2 * (STAGES + 1)) - 1;

    template <class Of>
    DEVICE static u32 judge(const fg_params &params, const Place &place, int query, int key) {
        u32 cell = variant_mask(params, place, query, key) ? CELL_SHOWS : CELL_HIDES;
        if ($(decode.skips_bias) && mask_adds(params, place, query, key)) cell |= CELL_HIDES;
        if constexpr (Of::UNCHECKED) // so that the main loop finds it
            cell |= Of::strays(params, place, query, key) ? CELL_SHOWS | CELL_HIDES : 0;
        return cell;
    }

    // Lanes beyond the warp's keys take them again, for other rows.
    DEVICE void scan(const fg_params &params, const WorkIterator &work, const TileMask &mask,
                     Warp warp) {
        constexpr int WAYS = 32 / Stage::WARP_KEYS;
        const int own = Stage::WARP_KEYS * warp.q + lane_id() % Stage::WARP_KEYS;
        const int count = MAP_BY_HEAD ? min(work.request.rows(params) - work.row, (u32)ROWS)
                                      : mask.queries.high - mask.queries.low + 1;
        ROLLED for (int i = lane_id() / Stage::WARP_KEYS; i < count; i += WAYS) {
            const Row row = work.packed_row(params, MAP_BY_HEAD ? i : 0);
            const Place place = work.request.place(params, row.slice.head);
            UNROLL for (int j = 0; j < AHEAD; j++) {
                const int key = min(work.first_key(warp, j) + own, max(place.len_k - 1, 0));
                const int query = row.query + (MAP_BY_HEAD ? 0 : i);
                cells |= judge<Reads<true>>(params, place, query, key) << 2 * j;
            }
        }
        UNROLL for (int way = Stage::WARP_KEYS; way < 32; way *= 2) cells |=
            shuffle_xor(cells, way);
    }

    // Once those first copies are under way, this scans from the start of the block's range.
    DEVICE void catch_up(const fg_params &params, const WorkIterator &start, Warp warp) {
        if (AHEAD <= STAGES + 1) return;
        MaskScan first = {0};
        first.scan(params, start, TileMask(params, start), warp);
        if (start.key_tile + STAGES < start.request.key_tiles)
            cells = first.cells >> 2 * (STAGES + 1);
    }

    // The cell of the lane's key in the iteration that `work` has just reached.
    DEVICE u32 next(const fg_params &params, const WorkIterator &work, const TileMask &mask,
                    Warp warp) {
        if (vote_any(cells == 0)) scan(params, work, mask, warp);
        const u32 cell = cells % 4;
        cells /= 4;
        return cell;
    }

    // Beside each stage, each warp of its pipeline notes the cell of all the keys that it copied.
    DEVICE static u32 note(int kv, int stage, int q) {
        return shared_base() + $(decode.notes_at) + 4 * ((stage * WARPS_KV + kv) * WARPS_Q + q);
    }

    DEVICE static Verdict verdict(int kv, int stage) {
        u32 cell = 0;
        UNROLL for (int q = 0; q < WARPS_Q; q++) cell |= load_shared1(note(kv, stage, q));
        return {vote_any(cell & CELL_SHOWS), !vote_any(cell & CELL_HIDES)};
    }
};
