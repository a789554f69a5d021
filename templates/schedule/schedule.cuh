// The order in which persistent blocks take tiles.
//
// A main loop keeps a tile of one side of the problem resident, queries or keys, while the other
// side streams past it. Tiles are numbered by tickets. Causal tiles differ in cost, so their heads
// form groups whose streamed tensors fit L2, and each group hands out its costliest tiles first.
//
// Tickets have 64 bits. They are cut into runs, a packed sequence or a number of dense ones, within
// which 32 bits do: the producer has too few registers for long division.
//
// A Mainloop has ROWS, the height of its resident tile, and OVER_KEYS, which tells the side.

// With a KV cache, requests of up to so many queries are left to the decode kernel.
constexpr int SHORT_QUERIES = $(spec.cached and short_queries or 0);

// Backward may take the key heads in rounds; see fg_head_round.
constexpr bool ROUNDS = $(in_rounds);

// The tile with this `rank`, counted from the costliest, among the `tiles` of a head.
struct Position {
    int batch, head, rank, tiles;
};

template <class Mainloop> struct Schedule {
    static constexpr u32 RUN_TICKETS = 1 << 20;
    const fg_params &params;
    u32 round = 0;  // tickets that this block has taken
    int batch = 0;  // the first sequence of the current run
    u64 before = 0; // tickets of the earlier runs

    DEVICE const fg_side &resident() const {
        return Mainloop::OVER_KEYS ? params.keys : params.queries;
    }

    // Each GQA split of a key head counts as one.
    DEVICE u32 heads() const {
        return resident().heads * (Mainloop::OVER_KEYS ? params.gqa_splits : 1);
    }

    DEVICE static u32 tiles_of(int length) {
        return CACHED && length <= SHORT_QUERIES ? 0
                                                 : (length + Mainloop::ROWS - 1u) / Mainloop::ROWS;
    }

    // Without a counter, a long run of dense causal tiles is dealt in pairs of equal cost.
    DEVICE bool in_pairs() const {
        const u64 tickets = (u64)params.batch * heads() * tiles_of(resident().rows);
        return CAUSAL && !PACKED && params.counter_index < 0 && tickets > 4 * gridDim.x;
    }

    DEVICE u64 counter() const { return params.counters + 8 * params.counter_index; }

    // With a counter, whichever block is free takes the next ticket. Without, blocks take turns,
    // forwards and backwards in alternate rounds, which evens out steadily falling costs.
    DEVICE u64 take_ticket() {
        const u32 turn = round++;
        if (in_pairs()) return (u64{turn / 2} * gridDim.x + blockIdx.x) * 2 + turn % 2;
        if (params.counter_index < 0 || turn == 0) {
            return u64{turn} * gridDim.x + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        }
        u64 ticket = 0;
        if (lane_id() == 0) ticket = count_up(counter());
        return gridDim.x + shuffle_wide(ticket, 0);
    }

    // These two move on to the run that holds `ticket`, and return its number of sequences.
    DEVICE u32 seek_dense(u64 ticket) {
        const u32 each = heads() * tiles_of(resident().rows);
        const u32 run = max(RUN_TICKETS / max(each, 1u), 1u);
        while (each && batch < params.batch) {
            const u32 sequences = min(run, (u32)(params.batch - batch));
            if (ticket - before < sequences * each) return sequences;
            before += sequences * each;
            batch += sequences;
        }
        return 0;
    }

    // The lanes look at 32 sequences at a time.
    DEVICE u32 seek_packed(u64 ticket) {
        while (batch < params.batch) {
            const int own = batch + lane_id();
            const u32 tiles = own < params.batch ? tiles_of(span_of(resident(), own).length) : 0;
            u32 through = tiles;
            UNROLL for (int distance = 1; distance < 32; distance *= 2) {
                const u32 earlier = shuffle_up(through, distance);
                if (lane_id() >= distance) through += earlier;
            }
            const int found = vote_first(ticket - before < (u64)through * heads());
            const u32 passed = found < 0 ? shuffle(through, 31) : shuffle(through - tiles, found);
            before += (u64)passed * heads();
            batch += found < 0 ? 32 : found;
            if (found >= 0) return 1;
        }
        return 0;
    }

    DEVICE u32 seek(u64 ticket) {
        if constexpr (PACKED) return seek_packed(ticket);
        return seek_dense(ticket);
    }

    // Likewise, but the run is the round, and this returns its number of heads. Every block draws
    // one ticket too many, and the last to do so zeroes the counter for the next round.
    DEVICE u32 seek_round(u64 ticket, u32 &first_head) const {
        const u32 each = Mainloop::OVER_KEYS ? params.gqa_splits : params.group;
        const u32 tickets = params.round.heads * each * tiles_of(resident().rows);
        if (params.counter_index >= 0 && ticket == tickets + gridDim.x - 1)
            store_global(counter(), u64{0});
        first_head = params.round.first_head * each;
        return ticket < tickets ? params.round.heads * each : 0;
    }

    // How many heads run side by side.
    DEVICE u32 group_size() const {
        if (!(CAUSAL || MASKED) || in_pairs()) return 1;
        const Span streamed =
            Mainloop::OVER_KEYS ? span_of(params.queries, batch) : key_span(params, batch);
        const u32 fit = (u32)params.l2_rows / max(streamed.length, 1);
        if (Mainloop::OVER_KEYS) return max(fit / params.group, 1u) * params.gqa_splits;
        return max(fit, 1u) * min(params.group, 1024);
    }

    // The block's next tile, or false. The whole warp calls this.
    DEVICE bool next(Position &position) {
        const u64 ticket = take_ticket();
        const u32 heads = this->heads();
        u32 first_head = 0;
        const u32 all_heads =
            ROUNDS && params.round.heads ? seek_round(ticket, first_head) : heads * seek(ticket);
        if (all_heads == 0) return false;
        const u32 tiles = tiles_of(span_of(resident(), batch).length);
        const u32 size = min(group_size(), all_heads);

        // Counting from the end makes the last group a whole one, which shortens the tail.
        const u32 from_end = all_heads * tiles - 1 - (u32)(ticket - before);
        const u32 later_heads = from_end / (size * tiles) * size,
                  within = from_end - later_heads * tiles;
        const u32 members = min(size, all_heads - later_heads), cheapness = within / members;
        const u32 head = first_head + all_heads - 1 - later_heads - within % members;

        position.rank = tiles - 1 - cheapness;
        if (in_pairs()) position.rank = cheapness % 2 ? cheapness / 2 : tiles - 1 - cheapness / 2;
        position.tiles = tiles;
        position.batch = PACKED ? batch : batch + head / heads;
        position.head = PACKED ? head : head % heads;
        return true;
    }
};
