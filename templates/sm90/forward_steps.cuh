// The state of a forward consumer, and the steps that its loops in forward_loop.cuh are made of.
//% include "sm90/speculation.cuh"
//% local streamed_mask = tiling.stream > 0 and variant.streams.masked
//% local has_bits = streamed_mask or tiling.hope and variant.mapped

struct ForwardSteps : Forward {
    const fg_params &params;
    const Consumer self;
    const PingPongBarrier<GROUPS, PINGPONG> pingpong{self.group};
    Queue opening, closing; // at the work tiles of the next first QK, and of the next last PV
    QPipe q{(u32)self.group};
    KPipe k;
    VPipe v;
    MaskBounds bounds;
    Softmax<RESCALE_THRESHOLD> softmax;
    Speculation speculation;
    const float scale = binary_scale(params);
    const DropoutMask dropout{params};
    RowSums closed; // of the closing work tile, once the next has begun

    // Before 12.9, ptxas serialises every wgmma if one has an operand that may be unset.
    float o[D_V / 2] = {};
    u32 p[BN / 4] = {}, q_fragment[DEPTH / 4] = {};
    int j = 0;          // key tiles that await their QK
    bool has_p = false; // p awaits its PV
    bool has_o = false; // o holds a sum

    Step step;       // the current key tile,
    float s[SCORES]; // its scores and then their exponentials,
    float sums[2];   // and this lane's row sums of those
    //% if tiling.stream > 0 then
    InputFragment<false, Inputs> inputs;
    //% end
    //% if streamed_mask then
    InputFragment<false, Inputs>::Bits mask_bits;
    //% elseif has_bits then
    MaskBits<SCORES> mask_bits;
    //% end

    DEVICE ForwardSteps(const fg_params &all, Consumer own) : params(all), self(own) {}

    // Multiplies the warpgroup's queries by params.q_factor, where they lie.
    DEVICE void rescale_q(QTile tile) {
        const u32 factors = pack_pair(params.q_factor, params.q_factor);
        ROLLED for (u32 at = threadIdx.x % 128 * 16; at < QTile::BYTES; at += 128 * 16) {
            Words4 x = load_shared4(tile.address + at);
            UNROLL for (int i = 0; i < 4; i++) x.word[i] = multiply_pairs(x.word[i], factors);
            store_shared4(tile.address + at, x);
        }
        fence_async();
        self.sync_group();
    }

    //% if require("tile/elements").factored(spec) then include "sm90/convert_q.cuh" end

    // The general step has no registers for those factors.
    DEVICE static u32 key_scale_at(int r) {
        return shared_base() + KEY_SCALES + 8 * (threadIdx.x / 4 - 32) + 4 * r;
    }
    DEVICE static float key_scale(int r) { return as_float(load_shared1(key_scale_at(r))); }

    // Waits for a work tile's queries, and moves them to registers if that is where they live.
    DEVICE void wait_q(const Work &work) {
        const QTile tile = q_tile(q);
        q.wait_full();
        if (!FACTORED && params.q_factor != 1) rescale_q(tile);
        if (PACKS_HEADS && !Q_IN_REGISTERS) fence_async();
        UNROLL for (int i = 0; Q_IN_REGISTERS && !FP32_ENDS && i < DEPTH / 16; i++) {
            const Words4 x = load_matrices(tile.matrix_row(self.warp_row, i));
            UNROLL for (int c = 0; c < 4; c++) q_fragment[4 * i + c] = x.word[c];
        }
        if constexpr (FACTORED) fit_q_to_cache(work, tile);
    }

    // `unmasked` says that the lengths and the causal mask hide nothing in the tile.
    DEVICE void wait_k(bool unmasked) {
        k.wait_full();
        step = k.step(j - 1, unmasked);
        //% if has_bits and not streamed_mask then
        mask_bits.show_all();
        if (!step.unmasked) mask_bits.evaluate(params, bounds.site(params, step));
        //% end
        //% if tiling.stream > 0 then
        inputs.open(params, {k.count}, bounds.place, bounds.first, 64 * self.group + self.warp_row,
                    bounds.first_key + step.tile * BN, step.unmasked);
        if (BEFORE_12_3) read_inputs();
        //% end
    }

    //% if tiling.stream > 0 then
    DEVICE void read_inputs() {
        inputs.pipe.wait_full();
        //% if streamed_mask then
        inputs.evaluate(params, bounds.site(params, step), mask_bits);
        //% end
    }

    // The time for this is while QK runs. Before 12.3, it has too many branches for that.
    DEVICE void wait_inputs(bool starts) {
        if (!BEFORE_12_3) read_inputs();
        if (starts) inputs.start(params);
    }
    //% end

    // Small pages, and the end of a request's V, come straight from cp.async. The fence that they
    // need would wait for a pending product, so it goes before both.
    DEVICE void fence_gathered(bool with_v) {
        if (!CACHED || WIDENED || (params.cache.box_rows != 0 & (has_o | !with_v))) return;
        if (with_v) v.wait_full();
        fence_async();
    }

    DEVICE void issue_qk() {
        wgmma_fence();
        //% if tiling.q_regs then
        wgmma(s, q_fragment, k_tile(k).along());
        //% else
        wgmma(Depth<DEPTH>(), s, q_tile(q).along(), k_tile(k).along());
        //% end
        wgmma_commit();
    }

    DEVICE void issue_pv() {
        v.wait_full();
        wgmma_fence();
        wgmma_add(o, p, v_tile(v).down(), has_o);
        wgmma_commit();
    }

    DEVICE void issue_qk_and_pv() {
        if constexpr (CACHED) fence_gathered(true);
        pingpong.wait();
        issue_qk();
        issue_pv();
        pingpong.arrive();
    }

    DEVICE void wait_qk() {
        wgmma_wait<1>();
        pin(s);
    }

    DEVICE void wait_pv() {
        wgmma_wait<0>();
        pin(o);
    }

    // Before 12.3, ptxas serialises every wgmma if branches meet while PV is pending.
    DEVICE void before_branches_meet() {
        if (BEFORE_12_3) wait_pv();
    }

    DEVICE void release_k() {
        if constexpr (STREAMS) sync_warp();
        k.release(WARPS_RELEASE_K ? lane_id() == 0 : self.leader);
    }
    DEVICE void release_q() { q.release(self.leader, GROUPS); }
    DEVICE void release_v() { v.release(self.leader); }

    DEVICE void apply_key_scale() {
        if constexpr (FACTORED) scale_rows(s, {key_scale(0), key_scale(1)});
    }

    // That takes no instruction of its own if it may round otherwise, and no score is hidden.
    static constexpr bool FOLDS_KEY_SCALE = FACTORED && !INVARIANT && !MAPPED && !SCORED;
    DEVICE float row_scale(int r) const { return FOLDS_KEY_SCALE ? scale * key_scale(r) : scale; }

    // If HASTY, a key that a bias hides may get NaN, which makes speculation fail.
    template <bool HASTY = false> DEVICE void apply_score_function() {
        //% if tiling.stream > 0 and variant.scored then
        inputs.rescore<HASTY>(params, bounds.site(params, step), s);
        bounds.site(params, step).spoil_strays(params, s);
        //% elseif variant.scored and not (packs_heads or spec.invariant) then
        bounds.site(params, step).rescore_adjacent(params, s);
        //% else
        if constexpr (SCORED) bounds.site(params, step).rescore(params, s);
        //% end
    }

    // Frees K and turns the products into scores, in the order that the inputs allow.
    DEVICE void release_k_and_score(bool frees_q) {
        if (!(STREAMS && SCORED)) release_k();
        if (frees_q) release_q();
        apply_key_scale();
        apply_score_function();
        if (STREAMS && SCORED) release_k();
    }

    DEVICE void apply_mask_bits() {
        //% if has_bits then
        mask_bits.hide(s, -INF);
        //% end
    }

    DEVICE void apply_mask() {
        //% if has_bits then
        if (!step.unmasked) apply_mask_bits();
        //% else
        bounds.apply(params, s, step, -INF);
        //% end
    }

    template <int FIRST = 0, int END = SCORES> DEVICE void apply_dropout() {
        if (DROPOUT) bounds.site(params, step).drop<FIRST, END, true>(params, dropout, s);
    }

    // Fixes the softmax's offsets before the scores arrive, and says whether speculation may use
    // them. `partial` becomes whether the warp must also apply the mask bits.
    DEVICE bool prepare_speculation(bool &partial) {
        bool hidden[2] = {}; // all of this lane's scores in the row are
        partial = false;
        //% if has_bits then
        UNROLL for (int r = 0; r < 2; r++) {
            hidden[r] = !mask_bits.has<true>(r);
            partial |= !hidden[r] & mask_bits.has<false>(r);
        }
        partial = vote_any(partial);
        //% end
        // The general step releases Q, so it takes the last tile unless Q is in registers.
        return speculation.prepare(softmax, scale, hidden) & (MAPPED || step.unmasked) &
               (Q_IN_REGISTERS | (j > 1));
    }

    // Keeps the exponentials that are to overlap PV above its wait, and the others below it. ptxas
    // moves a wait to the top of its basic block, so this needs a branch.
    DEVICE void end_overlap() {
        apply_dropout<0, OVERLAPPED>();
        if constexpr (DROPOUT) pin(s);
        pin(sums);
        closing.pipe.wait_full(); // passes at once
        UNROLL for (int r = 0; OVERLAPPED < SCORES && r < 2; r++) {
            softmax.offset[r] = as_float(shuffle_xor(as_bits(softmax.offset[r]), 0));
        }
    }

    // Adds a speculative step's sums and releases K, unless the sums are `suspect`. Since there is
    // no branch between packing p and the loop's own, p needs no copying.
    DEVICE void accept_unless(bool suspect) {
        softmax.rows.add({suspect ? 0 : sums[0], suspect ? 0 : sums[1]});
        k.release(!suspect & (lane_id() == 0));
    }

    // For one warp, whose speculation has failed. Q and K must still be there.
    DEVICE void recompute_qk() {
        auto left = [&](int depth) {
            if (!Q_IN_REGISTERS) return load_matrices(q_tile(q).matrix_row(self.warp_row, depth));
            Words4 x = {};
            UNROLL for (int i = 0; i < DEPTH / 4; i++) x.word[i % 4] =
                i / 4 == depth ? q_fragment[i] : x.word[i % 4];
            return x;
        };
        warp_qk(s, left, k_tile(k));
    }

    // For a key tile that only other warpgroups see.
    DEVICE void skip_tile() {
        k.wait_full();
        //% if tiling.stream > 0 then
        Inputs::Pipe{k.count}.wait_full();
        //% end
        self.sync_group();
        release_k();
        pingpong.wait();
        pingpong.arrive();
        v.skip(self);
    }

    // Takes the next work tile. If there is none, j stays 0.
    DEVICE void begin_work() {
        const Work work = opening.wait_by_warp();
        j = work.steps;
        closed = softmax.rows;
        if (j <= 0) return;
        opening.pipe.next();
        bounds = MaskBounds(params, work, self);
        softmax.rows.reset();
        speculation.begin_work(j);
        wait_q(work);
        // With a PV pending, skipping could deadlock, so chained work tiles mask instead.
        ROLLED for (; !CHAIN && j > bounds.tiles; j--) skip_tile();
    }

    // The epilogue normalises O, and writes it and LSE. A split leaves its sums as they are.
    DEVICE void finish_work() {
        const Work work = closing.read();
        const int first = work.row + 64 * self.group + self.warp_row;
        const RowSums &sums = CHAIN ? closed : softmax.rows;
        //% if spec.cached or splits_keys then
        if (vote_any(work.pitch)) {
            store_partial_rows(params, work.partial, work.pitch, first - work.row,
                               rows_of(params, work.queries) - work.row, o, sums);
            return closing.release_by_warp();
        }
        //% end
        //% if packs_heads then
        if (vote_any(first < rows_of(params, work.queries))) {
            const Site<false> site = packed_site(params, work.place(params, work.head), first, 0);
            finish_packed_rows(params, site, sums, o, [&](const float(&factor)[2], bool again) {
                Out().store_packed(params, site,
                                   Row(params, work.batch, work.queries, work.head, first), o,
                                   factor, self);
                if (again && lane_id() == 0) bulk_wait();
            });
        }
        //% else
        const Slice slice = {work.batch, work.head, work.queries};
        float lse[2];
        const ClosedRows rows = close_rows(params, work.head, work.head, sums, o, lse);
        Out().store(params.o, params.map_out[0], slice, first, o, rows.factor, self);
        const int r = lane_id() % 4, row = first + own_row(r);
        if (params.lse.address && r < 2 && slice.has(row)) {
            store_global(slice.address(params.lse, row), r ? lse[1] : lse[0]);
        }
        if (rows.any_spoilt()) {
            if (lane_id() == 0) bulk_wait();
            repair_values(params, o, 0, Site<false>::at(work.place(params, work.head), first, 0),
                          rows);
        }
        //% end
        closing.release_by_warp();
    }
};
