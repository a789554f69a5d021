// Builds the tile map of visible.cuh. A warp fills one cell at a time.
//% include "common/query_tiles.cuh"
//% include "common/visible.cuh"

// Tries the scores, until some have been seen shown and some hidden. Each lane has 16 x 8 of them,
// and repeats the last query or key in place of those that do not exist.
DEVICE u32 try_cell(const fg_params &params, const Place &place, Range q, Range k) {
    bool shows = false, hides = false;
    ROLLED for (int top = 0; top < FG_MAP_CELL && !(shows && hides); top += 32) {
        UNROLL for (int i = 0; i < 64; i++) {
            const int query = min(q.low + top + i / 8 * 4 + lane_id() / 8, q.high);
            const int key = min(k.low + i % 8 * 8 + lane_id() % 8, k.high);
            const bool seen =
                (!CAUSAL || key <= query + place.shift) & variant_mask(params, place, query, key);
            shows |= seen, hides |= !seen;
        }
        shows = vote_any(shows), hides = vote_any(hides);
    }
    return (shows ? CELL_SHOWS : 0) | (hides ? CELL_HIDES : 0);
}

extern "C" __global__ void __launch_bounds__($(map_threads))
    fg_tile_map(const __grid_constant__ fg_params params) {
    using Tile = QueryTile<FG_MAP_CELL>;
    constexpr int WARPS_IN_BLOCK = $(map_threads) / 32;
    const u32 heads = MAP_BY_HEAD ? params.queries.heads : 1, warps = gridDim.x * WARPS_IN_BLOCK;
    const u64 lines = Tile::count(params, MAP_BY_BATCH ? params.batch : 1) * heads;
    // So many warps share a line of cells.
    const u32 ways = lines && lines < warps ? warps / (u32)lines : 1;
    const u32 warp = blockIdx.x * WARPS_IN_BLOCK + threadIdx.x / 32;
    ROLLED for (u64 line = warp / ways; line<lines; line += ways> 1 ? lines : warps) {
        const Tile tile(params, line / heads);
        if (!tile.has(0)) continue;
        const int head = line % heads, first = tile.first;
        const Place place =
            place_of(params, tile.batch, head, tile.span, key_span(params, tile.batch));
        const u64 row = map_row(params, place, head, first / FG_MAP_CELL);
        const u32 cells = (place.len_k + FG_MAP_CELL - 1u) / FG_MAP_CELL;
        ROLLED for (u32 cell = warp % ways; cell < cells; cell += ways) {
            const int key = cell * FG_MAP_CELL;
            Range q = {first, first + FG_MAP_CELL - 1}, k = {key, key + FG_MAP_CELL - 1};
            const Verdict verdict = judge_by_bounds(params, place, {head, head}, q, k);
            const u32 bits = !verdict.some ? CELL_HIDES
                             : verdict.all ? CELL_SHOWS
                                           : try_cell(params, place, q, k);
            if (lane_id() == 0) store_global<unsigned char>(row + cell, bits);
        }
    }
}
