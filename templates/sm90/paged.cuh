// Fills tiles from a KV cache, with one warp.
//% include "ptx/copy.cuh"
//% include "kv/cache.cuh"

// Rows one by one, for pages too small for TMA, and for the tile that a request ends in: what
// follows there must arrive as zeros. `slot` is that of the lane's first row. Returns whether
// a page was outside the cache.
template <int ROWS, int WIDTH>
DEVICE bool copy_rows(Tile<ROWS, WIDTH> tile, const fg_cache &cache, const fg_view &view,
                      Slice slice, int first, Slot slot) {
    constexpr int CHUNKS = WIDTH / 8;
    const u32 chunk = lane_id() % 8;
    bool strays = false;
    ROLLED for (int base = 0; base < ROWS; base += 32) {
        strays |=
            !slot.exists(cache) & (base + lane_id() < ROWS) & slice.has(first + base + lane_id());
        const u64 own = slot.exists(cache) ? slot.address(view, slice.head) : 0;
        const int next = base + 32 + lane_id();
        slot = slot_of(cache, slice.batch, first + next, next < ROWS && slice.has(first + next));
        _Pragma("unroll 2") for (int pass = 0; pass < (ROWS % 32 ? min(32, ROWS - base) : 32);
                                 pass += 4) {
            const u32 row = pass + lane_id() / 8;
            const u64 from = shuffle_wide(own, row);
            const u32 to = tile.address + (base + row) * BOX_ROW_BYTES + 16 * (chunk ^ row % 8);
            UNROLL for (int box = 0; box < boxes_of(WIDTH); box++) {
                copy_async(to + box * tile.BOX_BYTES, from + 128 * box + 16 * chunk,
                           from && 8 * box + chunk < CHUNKS);
            }
        }
    }
    copy_commit();
    copy_wait<0>();
    fence_async();
    sync_warp();
    return vote_any(strays);
}

// Makes NaN of the keys whose page is outside the cache, once their zeros have arrived.
template <int ROWS, int WIDTH>
DEVICE void spoil_strays(Tile<ROWS, WIDTH> tile, const fg_cache &cache, Slice slice, int first) {
    ROLLED for (int row = lane_id(); row < ROWS; row += 32) {
        const bool wanted = slice.has(first + row);
        if (wanted && !slot_of(cache, slice.batch, first + row, wanted).exists(cache))
            spoil_key(tile.address, row);
    }
    fence_async();
    sync_warp();
}

// The pages are looked up while the pipeline's buffer is still in use.
template <bool KEYS, int ROWS, int WIDTH, class Pipe>
DEVICE void load_pages(Tile<ROWS, WIDTH> tile, Pipe &pipe, const fg_cache &cache,
                       const fg_view &view, const fg_tensor_map &map, Slice slice, Step step) {
    const int first = step.tile * ROWS;
    bool by_boxes = cache.box_rows && slice.has(first + ROWS - 1);
    auto look_up = [&](int at) {
        return slot_of(cache, slice.batch, first + at, at < ROWS && slice.has(first + at));
    };
    const int at = lane_id() * (by_boxes ? cache.box_rows : 1);
    Slot slot = look_up(at);
    if (KEYS && vote_any(by_boxes && at < ROWS && !slot.exists(cache)))
        by_boxes = false, slot = look_up(lane_id());
    if (by_boxes) {
        pipe.acquire_for_tma(tile.BYTES, step);
        // One lane issues all copies, which is quicker than lanes that take turns.
        const int head = shuffle(slice.head, 0), own_page = slot.exists(cache) ? slot.page : -1;
        ROLLED for (int lane = 0; lane * cache.box_rows < ROWS; lane++) {
            const int page = shuffle(own_page, lane), row = shuffle(slot.row, lane);
            const u32 to = tile.address + lane * cache.box_rows * BOX_ROW_BYTES;
            if (!elected()) continue;
            UNROLL for (int box = 0; box < boxes_of(WIDTH); box++) {
                tma_load(to + box * tile.BOX_BYTES, map, pipe.full(),
                         {64 * box, row, head, page, 0});
            }
        }
    } else {
        pipe.acquire(step);
        if (copy_rows(tile, cache, view, slice, first, slot) && KEYS)
            spoil_strays(tile, cache, slice, first);
        if (leads_loader()) mbarrier_arrive(pipe.full());
    }
    pipe.next();
}
