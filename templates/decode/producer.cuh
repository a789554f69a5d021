// Fills a warp's share of the pipeline with cp.async. It runs STAGES iterations ahead of the
// products, and looks up each iteration's pages one iteration before it copies them.
struct Producer {
    WorkIterator work;
    TileMask mask;
    Slot slot; // its row is negative for a key that no row sees, which arrives as zeros
    bool live; // some row may see one of this iteration's keys

    DEVICE void look_up(const fg_params &params, Warp warp) {
        live = work.valid && mask.judge(params, work, work.first_key(warp)).some;
        if (!live) return;
        const int key = work.first_key(warp) + Stage::WARP_KEYS * warp.q + lane_id();
        const bool seen = lane_id() < Stage::WARP_KEYS && key < work.request.keys &&
                          (!MASKED || mask.judge(params, work, key, 1).some);
        slot = slot_of(params.cache, work.request.number, key, seen);
        if (!seen) slot.row = -1;
    }

    DEVICE void start(const fg_params &params, const WorkIterator &from, Warp warp) {
        work = from, mask = TileMask(params, from);
        look_up(params, warp);
    }

    // The next look-up goes first, or its answer would queue behind the copies.
    DEVICE void load_next(const fg_params &params, int stage, Warp warp) {
        const Slot due = slot;
        const int head = work.head;
        const bool wanted = live, bad_page = live && due.row >= 0 && !due.exists(params.cache);
        if (work.valid) {
            work.next(params);
            if (work.valid && work.key_tile == 0) mask = TileMask(params, work);
            look_up(params, warp);
        }
        if (wanted) Stage::of(warp.kv, stage).fill(params.cache, due, bad_page, head, warp);
        copy_commit();
    }
};
