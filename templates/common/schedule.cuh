// The order in which persistent blocks take tiles.
//
// A kernel sweeps one side of the problem: a tile of that side stays resident while the other
// side streams past it. Tiles are numbered by tickets. Causal tiles differ in cost, so their heads
// form groups whose streamed tensors fit L2, and each group hands out its costliest tiles first.
//
// A Sweep has ROWS, the height of its resident tile, and OVER_KEYS, which tells the side.

// The tile with this `rank`, counted from the costliest, among the `tiles` of a head.
struct Position {
    int batch, head, rank, tiles;
};

template <class Sweep> struct Schedule {
    const fg_params &params;
    u64 round = 0;  // tickets that this block has taken
    int batch = 0;  // packed: no later ticket lies in an earlier sequence
    u64 before = 0; // packed: tickets of the sequences before `batch`

    DEVICE const fg_side &resident() const {
        return Sweep::OVER_KEYS ? params.keys : params.queries;
    }

    DEVICE static u32 tiles_of(int length) { return (length + Sweep::ROWS - 1u) / Sweep::ROWS; }

    // With a counter, whichever block is free takes the next ticket. Without, blocks take turns,
    // forwards and backwards in alternate rounds, which evens out steadily falling costs.
    DEVICE u64 take_ticket() {
        const u64 turn = round++;
        if (params.counter_index < 0 || turn == 0) {
            return turn * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        }
        u64 ticket = 0;
        if (lane_id() == 0) ticket = count_up(params.counters + 8 * params.counter_index);
        return gridDim.x + ((u64)shuffle(ticket >> 32, 0) << 32 | shuffle(ticket, 0));
    }

    // Moves on to the packed sequence that holds `ticket`, looking at 32 sequences at a time.
    DEVICE bool seek(u64 ticket) {
        while (batch < params.batch) {
            const int own = batch + lane_id();
            const u32 tiles = own < params.batch ? tiles_of(span_of(resident(), own).length) : 0;
            u32 through = tiles;
            UNROLL for (int distance = 1; distance < 32; distance *= 2) {
                const u32 earlier = shuffle_up(through, distance);
                if (lane_id() >= distance) through += earlier;
            }
            const int found = vote_first(ticket - before < (u64)through * resident().heads);
            const u32 passed = found < 0 ? shuffle(through, 31) : shuffle(through - tiles, found);
            before += (u64)passed * resident().heads;
            batch += found < 0 ? 32 : found;
            if (found >= 0) return true;
        }
        return false;
    }

    // How many heads run side by side.
    DEVICE u32 group_size() const {
        if (!CAUSAL) return 1;
        const Span streamed = span_of(Sweep::OVER_KEYS ? params.queries : params.keys, batch);
        const u32 fit = (u32)params.l2_rows / max(streamed.length, 1);
        if (Sweep::OVER_KEYS) return max(fit / params.group, 1u);
        return (u32)min((u64)max(fit, 1u) * params.group, 1ull << 20);
    }

    // The block's next tile, or false. The whole warp calls this.
    DEVICE bool next(Position &position) {
        const u64 ticket = take_ticket();
        if (PACKED && !seek(ticket)) return false;
        const u32 heads = resident().heads, tiles = tiles_of(span_of(resident(), batch).length);
        const u64 all_heads = PACKED ? heads : (u64)params.batch * heads;
        if (ticket - before >= all_heads * tiles) return false;

        // Counting from the end makes the last group a whole one, which shortens the tail.
        const u64 from_end = all_heads * tiles - 1 - (ticket - before);
        const u32 size = group_size();
        const u64 group = divide(from_end, (u64)size * tiles);
        const u64 within = from_end - group * size * tiles;
        const u32 members = (u32)min((u64)size, all_heads - group * size);
        const u32 cheapness = divide(within, members);
        const u64 head = all_heads - 1 - group * size - (within - (u64)cheapness * members);

        // Taking turns needs costs without jumps, so there every other group runs in reverse.
        const bool reverse = CAUSAL && params.counter_index < 0 && group % 2;
        position.rank = reverse ? cheapness : tiles - 1 - cheapness;
        position.tiles = tiles;
        position.batch = PACKED ? batch : divide(head, heads);
        position.head = PACKED ? head : head - (u64)position.batch * heads;
        return true;
    }

    // The compiler's own 64-bit division is a call, which needs more registers than we have.
    DEVICE static u64 divide(u64 x, u64 y) {
        if ((x | y) >> 32 == 0) return (u32)x / (u32)y;
        u64 rest = 0;
        ROLLED for (int bit = 0; bit < 64; bit++) {
            rest = rest << 1 | x >> 63;
            x <<= 1;
            if (rest >= y) rest -= y, x |= 1;
        }
        return x;
    }
};
