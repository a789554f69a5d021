// Warp specialisation: the roles of a block's warps, and the pipelines between them.
//
// Warpgroup 0 is the producer: one warp schedules tiles, one loads them, one clears padding, and
// one gathers Q if heads are packed. The last two also write dQ where it is ordered. For a KV
// cache, the main loop gives them their roles. The other warpgroups are consumers and take 64
// resident rows each.
//% include "ptx/barrier.cuh"
//% include "ptx/launch.cuh"
//% include "ptx/tma.cuh"
//% include "ptx/wgmma.cuh"
//% include "tile/fragment.cuh"
//% include "schedule/sequence.cuh"
//% include "mask/mask.cuh"
//% include "schedule/schedule.cuh"
//% include "mask/visible.cuh"
//% include "sm90/tile.cuh"

// Where a consumer thread stands.
struct Consumer {
    int group;    // its warpgroup, from 0
    int warp_row; // its warp's first row among the warpgroup's 64
    bool leader;  // one thread of each warpgroup releases buffers

    // Named barriers 1 to 4 belong to PingPongBarrier.
    DEVICE void sync_group() const { named_sync(5 + group, 128); }
};

//% include "sm90/output.cuh"

// A streamed tile: its number, and whether it needs no mask.
struct Step {
    int tile;
    bool unmasked;
};

// A producer's or a consumer's state in a circular pipeline of buffers, each with a "full" and an
// "empty" mbarrier. Where a mask skips tiles, a word beside them says which tile the buffer holds.
template <u32 BARRIERS, u32 STAGES> struct Pipeline {
    static constexpr bool WRAPS = (STAGES & (STAGES - 1)) != 0;
    static constexpr u32 PITCH = MASKED || WIDENED ? 32 : 16;
    u32 count = 0;

    DEVICE static void init(int producers, int consumers) {
        UNROLL for (Pipeline at; at.count < STAGES; at.count++) {
            mbarrier_init(at.full(), producers);
            mbarrier_init(at.empty(), consumers);
            if (WIDENED) mbarrier_init(at.landed(), 1);
        }
    }

    DEVICE u32 phase() const { return WRAPS ? count >= STAGES : count / STAGES % 2; }
    DEVICE u32 stage() const { return WRAPS ? count - phase() * STAGES : count % STAGES; }
    DEVICE u32 full() const { return shared_base() + BARRIERS + PITCH * stage(); }
    DEVICE u32 empty() const { return full() + 8; }
    DEVICE u32 landed() const { return full() + (WIDENED ? 24 : 0); } // before it is widened
    DEVICE void next(u32 by = 1) {
        count = WRAPS && count >= 2 * STAGES - by ? count + by - 2 * STAGES : count + by;
    }
    DEVICE void back() { count = WRAPS && count == 0 ? 2 * STAGES - 1 : count - 1; }

    DEVICE void wait_full() const { mbarrier_wait(full(), phase()); }
    DEVICE void wait_empty() const { mbarrier_wait(empty(), phase() ^ 1); }

    // The loader waits for the buffer, and notes what it will hold.
    template <bool BY_WARP = WARP_LOADS> DEVICE void acquire(Step step) const {
        wait_empty();
        if (BY_WARP) sync_warp(); // or a late lane could miss the phase
        if (MASKED && leads_loader()) store_shared1(full() + 16, 2 * step.tile + step.unmasked);
    }

    // It also announces the bytes that TMA will fill it with.
    DEVICE void acquire_for_tma(u32 bytes, Step step = {}) const {
        acquire(step);
        if (leads_loader()) mbarrier_expect(full(), bytes);
    }

    // What the full buffer holds. Without such a mask, the consumer knows.
    DEVICE Step step(int tile, bool unmasked) const {
        const u32 note = MASKED ? load_shared1(full() + 16) : 0;
        return MASKED ? Step{(int)(note / 2), note % 2 != 0} : Step{tile, unmasked};
    }

    // Moves on to the next buffer. One thread `arrives` for its warp or warpgroup.
    DEVICE void release(bool arrives, u32 by = 1) {
        if (arrives) mbarrier_arrive(empty());
        next(by);
    }

    // Lets a buffer go by unread. Every warp must see it full first, or one could miss the phase.
    DEVICE void skip(Consumer self) {
        wait_full();
        self.sync_group();
        release(self.leader);
    }
};

// A work tile: a resident tile, and how many tiles stream past it. No steps means no more work.
struct Work {
    int batch, head, row, steps;
    Span queries, keys;
    int end; // where a mask skips tiles, or keys are split: after the last tile that it takes

    // Where keys are split: the PartialRow of its first row, and how far apart the others' lie.
    int partial, pitch;

    DEVICE Place place(const fg_params &params, int query_head) const {
        return place_of(params, batch, query_head, queries, keys);
    }
};

// Carries work from the scheduler to the loader and the consumers.
template <u32 AT> struct WorkQueue {
    static constexpr u32 SLOTS = 4, ITEM_BYTES = MASKED || SPLITS_KEYS ? 48 : 32;
    static constexpr u32 ITEMS = AT + Pipeline<AT, SLOTS>::PITCH * SLOTS,
                         WANTED = ITEMS + ITEM_BYTES * SLOTS;
    Pipeline<AT, SLOTS> pipe;

    DEVICE static void init(int consumer_warps) {
        Pipeline<AT, SLOTS>::init(1, consumer_warps + 1 + CACHED + PACKS_HEADS);
        mbarrier_init(shared_base() + WANTED, 1);
    }

    DEVICE u32 item() const { return shared_base() + ITEMS + ITEM_BYTES * pipe.stage(); }

    DEVICE void put(const Work &w) {
        pipe.wait_empty();
        sync_warp();
        if (lane_id() == 0) {
            store_shared4(item(), {{(u32)w.batch, (u32)w.head, (u32)w.row, (u32)w.steps}});
            store_shared4(item() + 16, {{(u32)w.queries.start, (u32)w.queries.length,
                                         (u32)w.keys.start, (u32)w.keys.length}});
            if (SPLITS_KEYS)
                store_shared4(item() + 32, {{(u32)w.end, (u32)w.partial, (u32)w.pitch}});
            if (MASKED && !SPLITS_KEYS) store_shared1(item() + 32, w.end);
            mbarrier_arrive(pipe.full());
        }
        sync_warp();
        pipe.next();
    }

    // The item stays until it is released, so a consumer can read it again and save registers.
    DEVICE Work read() const {
        const Words4 a = load_shared4(item()), b = load_shared4(item() + 16);
        const Words4 c = SPLITS_KEYS ? load_shared4(item() + 32)
                                     : Words4{{MASKED ? load_shared1(item() + 32) : 0}};
        return {(int)a.word[0],
                (int)a.word[1],
                (int)a.word[2],
                (int)a.word[3],
                {(int)b.word[0], (int)b.word[1]},
                {(int)b.word[2], (int)b.word[3]},
                (int)c.word[0],
                (int)c.word[1],
                (int)c.word[2]};
    }

    // The shuffle tells the compiler that loops over the steps are uniform.
    DEVICE Work wait_by_warp() const {
        pipe.wait_full();
        Work work = read();
        work.steps = shuffle(work.steps, 0);
        return work;
    }

    DEVICE void release_by_warp() {
        sync_warp();
        pipe.release(lane_id() == 0);
    }

    // The loader takes an item, and asks for the next when this one is nearly loaded: tickets
    // that are drawn late balance the blocks better.
    DEVICE Work take() {
        pipe.wait_full();
        const Work work = read();
        if (WARP_LOADS) sync_warp();
        pipe.release(leads_loader());
        return work;
    }

    DEVICE Work take_by_warp() {
        const Work work = wait_by_warp();
        release_by_warp();
        return work;
    }

    DEVICE static void ask_for_more() {
        if (leads_loader()) mbarrier_arrive(shared_base() + WANTED);
    }
    DEVICE void wait_until_asked() const {
        mbarrier_wait(shared_base() + WANTED, ~pipe.count & 1);
        sync_warp(); // or a late lane could miss the phase
    }
};

// Where heads differ in their dense inputs and sequences do not, the sequences of a head run side
// by side, so that its tiles are read from memory once.
DEVICE void meet_in_l2(const fg_params &params, u32 heads, Position &at) {
    if (PACKED || (ROUNDS && params.round.heads) || !sequences_share_inputs(params)) return;
    if ((u64)params.batch * heads >> 32) return;
    const u32 index = at.batch * heads + at.head;
    at.head = index / params.batch, at.batch = index % params.batch;
}

// The scheduler warp. A tile that no streamed tile passes is cleared here and goes no further.
template <class Mainloop> DEVICE void schedule_tiles(const fg_params &params) {
    Schedule<Mainloop> schedule{params};
    typename Mainloop::Queue queue;
    for (Position at; schedule.next(at);) {
        //% if variant.code ~= "" then
        meet_in_l2(params, schedule.heads(), at);
        //% end
        Work work = {
            at.batch, at.head, 0, 0, span_of(params.queries, at.batch), key_span(params, at.batch)};
        Mainloop::place(params, at, work);
        if (work.steps == 0) {
            const Slice slice = {at.batch, work.head,
                                 Mainloop::OVER_KEYS ? work.keys : work.queries};
            Mainloop::clear(params, slice, work.row, Mainloop::ROWS);
            continue;
        }
        // Counting the listed tiles of a long row takes longer than the loader can wait.
        if (BLOCK_SPARSE && queue.pipe.count) queue.wait_until_asked();
        queue.put(work);
        if (!BLOCK_SPARSE) queue.wait_until_asked();
    }
    queue.put({});
}

// Ping-pong scheduling: warpgroups issue their products one after another, so that the softmax of
// one overlaps the products of another.
template <int GROUPS, bool ENABLED> struct PingPongBarrier {
    static constexpr bool ON = ENABLED && GROUPS > 1;
    int group;

    DEVICE explicit PingPongBarrier(int own) : group(own) {
        if (group == GROUPS - 1) arrive();
    }
    DEVICE void wait() const {
        if (ON) named_sync(1 + group, 256);
    }
    DEVICE void arrive() const {
        if (ON) named_arrive(group == GROUPS - 1 ? 1 : 2 + group, 256);
    }
};

// The body of a kernel: splits the block into its roles.
template <class Mainloop> DEVICE void run_warp_specialised(const fg_params &params) {
    // The shuffle tells the compiler that this is uniform, which keeps descriptors cheap.
    const int warp = shuffle(threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
        Mainloop::Queue::init($(ordered and 5 or 4) * Mainloop::GROUPS);
        Mainloop::init();
        fence_mbarrier_init();
    }
    sync_block();
    let_later_kernels_start();
    if constexpr (CACHED) Mainloop::warm_up(params);
    wait_for_earlier_kernels();

    constexpr int PRODUCER_REGISTERS = Mainloop::PRODUCER_REGISTERS;
    if (warp < 4) {
        if (Mainloop::GROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
        //% if spec.cached then
        Mainloop::produce(params, warp);
        //% else
        if (warp == 0) {
            if (WARP_LOADS || lane_id() == 0) Mainloop::load(params, warp);
        } else if (warp == 1) {
            schedule_tiles<Mainloop>(params);
        } else if (warp == 2) {
            if constexpr (PACKED) Mainloop::clear_all_padding(params);
        } else {
            if constexpr (PACKS_HEADS) Mainloop::gather_all_queries(params);
        }
        //% if ordered then
        if (warp >= 2 && lane_id() == 0) Mainloop::DqWriter::write(params, warp - 2);
        //% end
        //% end
    } else {
        if (Mainloop::GROUPS > 1) grow_registers<Mainloop::CONSUMER_REGISTERS>();
        Mainloop::consume(params, Consumer{warp / 4 - 1, warp % 4 * 16, threadIdx.x % 128 == 0});
        Mainloop::Out::drain();
    }
}
