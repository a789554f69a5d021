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
//% include "schedule/tickets.cuh"
//% if skips_short then include "short/sequences.cuh" end

// Whether several work tiles may share the key tiles of the same queries.
constexpr bool SPLITS_KEYS = CACHED || $(splits_keys);

// Backward may take the key heads in rounds; see fg_head_round.
constexpr bool ROUNDS = $(in_rounds);

// The tile with this `rank`, counted from the costliest, among the `tiles` of a head.
struct Position {
    int batch, head, rank, tiles;
};

template <class Mainloop, int CLUSTER = 1> struct Schedule {
    static constexpr u32 RUN_TICKETS = 1 << 20;
    const fg_params &params;
    Tickets<CLUSTER> tickets;
    int batch = 0;  // the first sequence of the current run
    u64 before = 0; // tickets of the earlier runs

    DEVICE const fg_side &resident() const {
        return Mainloop::OVER_KEYS ? params.keys : params.queries;
    }

    // Each GQA split of a key head counts as one, and so does a group whose heads are packed.
    DEVICE u32 heads() const {
        //% if splits_keys then
        return (PACKS_HEADS ? params.keys.heads : params.queries.heads) * params.key_splits;
        //% else
        if constexpr (PACKS_HEADS) return params.keys.heads;
        return resident().heads * (Mainloop::OVER_KEYS ? params.gqa_splits : 1);
        //% end
    }

    DEVICE u32 tiles_of(int length) const {
        return (length * (PACKS_HEADS ? params.group : 1u) + Mainloop::ROWS - 1) / Mainloop::ROWS;
    }

    // Without a counter, a long run of dense causal tiles is dealt in pairs of equal cost.
    DEVICE bool in_pairs() const {
        const u64 all = (u64)params.batch * heads() * tiles_of(resident().rows);
        return CAUSAL && !PACKED && params.counter_index < 0 && all > 4 * tickets.workers();
    }

    DEVICE u64 counter() const { return params.counters + 8 * params.counter_index; }

    DEVICE u64 take_ticket() {
        //% if ordered then
        return shuffle_wide(lane_id() == 0 ? count_up(counter()) : 0, 0);
        //% else
        if (!in_pairs()) return tickets.take(params.counter_index >= 0, counter());
        const u32 turn = tickets.taken++;
        return (u64{turn / 2} * tickets.workers() + tickets.worker()) * 2 + turn % 2;
        //% end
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
        //% if skips_short then
        if (all_are_short(params)) return 0;
        //% end
        while (batch < params.batch) {
            const int own = batch + lane_id();
            u32 tiles = own < params.batch ? tiles_of(span_of(resident(), own).length) : 0;
            //% if skips_short then
            if (tiles && is_short(params, own)) tiles = 0;
            //% end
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
        const u32 all = params.round.heads * each * tiles_of(resident().rows);
        if (params.counter_index >= 0 && ticket == all + gridDim.x - 1)
            store_global(counter(), u64{0});
        first_head = params.round.first_head * each;
        return ticket < all ? params.round.heads * each : 0;
    }

    // How many heads fit L2 together, where it pays to run them side by side.
    DEVICE u32 heads_in_l2() const {
        if (!(CAUSAL || MASKED) || in_pairs()) return 1;
        const Span streamed =
            Mainloop::OVER_KEYS ? span_of(params.queries, batch) : key_span(params, batch);
        const u32 fit = (u32)params.l2_rows / max(streamed.length, 1);
        if (Mainloop::OVER_KEYS) return max(fit * params.gqa_splits / params.group, 1u);
        return max(fit, 1u) * (PACKS_HEADS ? 1 : min(params.group, 1024));
    }

    // How many heads run side by side.
    DEVICE u32 group_size() const {
        //% if ordered then
        // A key tile must start a step or two after the one before it, or wait for its turn at dQ.
        // So many heads take their tickets in turn that this time passes between those of one head.
        const u32 tiles = (span_of(params.queries, batch).length - 1u) / Mainloop::BM + 1;
        const u32 heads = max((u32)params.group / params.gqa_splits, 1u);
        return max(heads_in_l2(), (2 * tickets.workers() - 1) / tiles / heads + 1);
        //% else
        return heads_in_l2();
        //% end
    }

    // With two causal tiles for each persistent worker, the last group's costliest tile ends with
    // the others. The loop over keys takes one, since it would lose more in L2 than two gain.
    DEVICE u32 last_group_size(u32 tiles) const {
        if (!CAUSAL || PACKED || !$(spec.family == "sm90") || in_pairs()) return 0;
        return ((Mainloop::OVER_KEYS ? 1 : 2) * tickets.workers() + tiles - 1) / tiles;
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
        const u32 last = last_group_size(tiles);
        const GroupedTile found(ticket - before, all_heads, tiles, size,
                                last > size ? min(last, all_heads) : 0);
        const u32 head = first_head + found.head, cheapness = found.cheapness;

        position.rank = tiles - 1 - cheapness;
        if (in_pairs()) position.rank = cheapness % 2 ? cheapness / 2 : tiles - 1 - cheapness / 2;
        position.tiles = tiles;
        position.batch = PACKED ? batch : batch + head / heads;
        position.head = PACKED ? head : head % heads;
        return true;
    }
};
