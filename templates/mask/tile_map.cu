// Builds the tile map of visible.cuh. A warp fills one cell at a time.
//% include "mask/kinds.cuh"
//% include "schedule/query_tiles.cuh"
//% include "mask/visible.cuh"

// Whether each score of a cell is SEEN, or else each is not. A lane takes 16 x 8 of them, and
// repeats the last query or key in place of those that do not exist.
template <bool SEEN, class Test> DEVICE bool all_are(Range q, Range k, Test shows) {
    constexpr int AT_ONCE = MASK_OPERATIONS <= 16   ? (CAUSAL ? 32 : 64)
                            : MASK_OPERATIONS <= 64 ? 8
                                                    : 1; // unrolled
    if (q.low == q.high) {
        return !vote_any((shows(q.low, min(k.low + lane_id(), k.high)) != SEEN) |
                         (shows(q.low, min(k.low + 32 + lane_id(), k.high)) != SEEN));
    }
    bool alike = true;
    ROLLED for (u32 first = 0; first < 128 && alike; first += AT_ONCE) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const int row = first / 8 + i / 8, column = (AT_ONCE < 8 ? first : i) % 8;
            alike &= shows(min(q.low + 4 * row + lane_id() / 8, q.high),
                           min(k.low + 8 * column + lane_id() % 8, k.high)) == SEEN;
        }
        alike = !vote_any(!alike);
    }
    return alike;
}

// The cell's bits, or 0 if it has more than two kinds of keys.
template <class Column>
DEVICE u32 try_two_kinds(const fg_params &params, const Place &place, Range q, Range k) {
    if constexpr (Column::SUFFICE) {
        const TwoKinds<FG_MAP_CELL / 32, Column> kinds(params, place, k);
        bool shows = false, hides = false;
        UNROLL for (int i = 0; i < 2 * FG_MAP_CELL / 32; i++) {
            const int query = min(q.low + i / 2 * 32 + lane_id(), q.high);
            const bool seen = kinds.shows(params, place, query, i % 2);
            shows |= seen, hides |= !seen;
        }
        const u32 bits = (vote_any(shows) ? CELL_SHOWS : 0) | (vote_any(hides) ? CELL_HIDES : 0);
        return kinds.suffice ? bits : 0;
    }
    return 0;
}

DEVICE bool has_strays(const fg_params &params, const Place &place, Range q, Range k) {
    int query[2], end[2];
    UNROLL for (int r = 0; r < 2; r++) {
        query[r] = min(q.low + FG_MAP_CELL / 2 * r + lane_id(), q.high);
        end[r] = 1 + (CAUSAL ? min(k.high, query[r] + place.shift) : k.high);
    }
    const u32 rows =
        stray_rows<Reads<true>, FG_MAP_CELL / 2, 2>(params, {place, place}, query, k.low, end);
    return Reads<true>::UNCHECKED && vote_any(rows);
}

// Where the causal mask cuts a cell, it may be called mixed though nothing is left of it. So is one
// to which an additive mask adds anything: the main loops leave that out of the others.
DEVICE u32 try_cell(const fg_params &params, const Place &place, Range q, Range k) {
    auto shows = [&](int query, int key) { return variant_mask(params, place, query, key); };
    constexpr u32 MIXED = CELL_SHOWS | CELL_HIDES;
    if (has_strays(params, place, q, k)) return MIXED; // so that the main loop finds them
    const bool cut = CAUSAL && k.high > q.low + place.shift;
    if (const u32 bits = try_two_kinds<MaskColumn<false>>(params, place, q, k)) {
        return bits | (cut ? CELL_HIDES : 0);
    }
    if (!mask_varies_by_query(params)) q.high = q.low;
    const u32 sample = vote_bits(shows(q.low, min(k.low + 2 * lane_id(), k.high)));
    if (!sample) return all_are<false>(q, k, shows) ? CELL_HIDES : MIXED;
    auto leaves = [&](int query, int key) {
        return shows(query, key) & !mask_adds(params, place, query, key);
    };
    return !cut && !~sample && all_are<true>(q, k, leaves) ? CELL_SHOWS : MIXED;
}

extern "C" __global__ void __launch_bounds__($(map_threads), $(map_blocks))
    fg_tile_map(const __grid_constant__ fg_params params) {
    using Tile = QueryTile<FG_MAP_CELL>;
    constexpr int WARPS_IN_BLOCK = $(map_threads) / 32;
    // Where this call's tensors make the heads alike, the first stands for all.
    const u32 mapped_heads = MAP_BY_HEAD ? params.queries.heads : 1;
    const u32 heads = mask_varies_by_head(params) ? mapped_heads : 1;
    const u32 warps = gridDim.x * WARPS_IN_BLOCK;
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
            ROLLED for (u32 copy = lane_id(); copy <= mapped_heads - heads; copy += 32)
                store_global<unsigned char>(row + u64{copy} * params.map_pitch + cell, bits);
        }
    }
}
