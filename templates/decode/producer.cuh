// Fills a warp's share of the pipeline. It runs STAGES iterations ahead of the products, and looks
// up each iteration's pages one iteration before it copies them.
struct Producer {
    WorkIterator work;
    TileMask mask;
    Slot slot; // its row is negative for a key that no row sees, which arrives as zeros
    bool live; // some row may see one of this iteration's keys
    //% if variant.mapped then
    MaskScan scan;
    u32 cell; // of the warp's keys in this iteration

    DEVICE void look_up(const fg_params &params, Warp warp) {
        live = work.valid;
        if (!live) return;
        const int key = work.first_key(warp) + Stage::WARP_KEYS * warp.q + lane_id();
        const Request &request = work.request;
        const int shift = request.place(params, 0).shift;
        const u32 own = scan.next(params, work, mask, warp);
        const bool ours = lane_id() < Stage::WARP_KEYS;
        const bool seen = ours && (own & CELL_SHOWS) && mask.judge(params, work, key, 1).some;
        const bool cut = key >= request.keys || (CAUSAL && key > mask.queries.low + shift);
        cell = (vote_any(seen) ? CELL_SHOWS : 0) |
               (vote_any(ours && (cut || (own & CELL_HIDES))) ? CELL_HIDES : 0);
        live = WARPS_Q > 1 || (cell & CELL_SHOWS); // the pipeline's other warps may need zeros
        slot = slot_of(params.cache, request.number, key, seen);
        if (!seen) slot.row = -1;
    }
    //% else

    DEVICE void look_up(const fg_params &params, Warp warp) {
        live = work.valid && mask.judge(params, work, work.first_key(warp)).some;
        if (!live) return;
        const int key = work.first_key(warp) + Stage::WARP_KEYS * warp.q + lane_id();
        const bool seen = lane_id() < Stage::WARP_KEYS && key < work.request.keys &&
                          (!MASKED || mask.judge(params, work, key, 1).some);
        slot = slot_of(params.cache, work.request.number, key, seen);
        if (!seen) slot.row = -1;
    }
    //% end

    DEVICE void start(const fg_params &params, const WorkIterator &from, Warp warp) {
        work = from, mask = TileMask(params, from);
        look_up(params, warp);
    }

    // The next look-up goes before cp.async, or its answer would queue behind those copies.
    DEVICE void load_next(const fg_params &params, int stage, Warp warp) {
        const Slot due = slot;
        const int head = work.head;
        const bool bad_page = live && due.row >= 0 && !due.exists(params.cache);
        bool wanted = live;
        if constexpr (BY_TMA) wanted &= !Boxes::fill(params, stage, live, due, head, warp);
        if (work.valid) {
            work.next(params);
            //% if variant.mapped then
            if (lane_id() == 0) store_shared1(MaskScan::note(warp.kv, stage, warp.q), cell);
            if (work.key_tile == 0) scan.cells = 0;
            //% end
            if (work.valid && work.key_tile == 0) mask = TileMask(params, work);
            look_up(params, warp);
        }
        if (wanted) Stage::of(warp.kv, stage).fill(params, due, bad_page, head, warp);
        copy_commit();
    }
};
