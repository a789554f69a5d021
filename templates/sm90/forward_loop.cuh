// While a warpgroup exponentiates tile j, its product with the values of tile j + 1 runs.
constexpr bool CHAIN = $(tiling.chain); // issue the next tile's first QK with this tile's last PV
constexpr bool INTEGER_MAX = $(tiling.imax);

// How many of its scores a thread exponentiates before it waits for PV.
constexpr int OVERLAPPED = BN * $(tiling.split) < 32 ? 4 : BN * $(tiling.split) / 32 * 4;

// Before 12.3, ptxas serialises every wgmma if paths join while PV is pending.
DEVICE void before_joining(float (&o)[D_V / 2]) {
    if (!BEFORE_12_3) return;
    wgmma_wait<0>();
    pin(o);
}

struct Forward : ForwardBase {
    // One loop serves all work tiles. A round issues QK for the next key tile and PV for the one
    // before. An item's first round has no PV and its last no QK, unless CHAIN merges the two.
    DEVICE static void consume(const fg_params &params, Consumer self) {
        const PingPongBarrier<GROUPS, PINGPONG> pingpong(self.group);
        Queue opening, closing; // the items of the next first QK, and of the next last PV
        QPipe q{(u32)self.group};
        KPipe k;
        VPipe v;
        MaskBounds bounds;
        Softmax<RESCALE_THRESHOLD> softmax;
        Speculation speculation;
        const float scale = binary_scale(params);
        RowSums closed; // of the closing item, once the next has begun

        // Before 12.9, ptxas serialises every wgmma if one has an operand that may be unset.
        float o[D_V / 2] = {};
        u32 p[BN / 4] = {}, q_fragment[DEPTH / 4] = {};
        int j = 0;            // key tiles that await their QK
        bool pv = false;      // p holds weights
        bool started = false; // o holds a sum

        for (;;) {
            float s[SCORES], sums[2] = {};
            Step step;
            MaskBits<SCORES> mask_bits;
            bool qk = true, last_pv = false, holds_v = true;

            // Short rounds, for the tiles that need no built-in mask. ptxas moves a wait to the top
            // of its basic block, so only a branch keeps exponentials above it.
            auto begin_short_round = [&] {
                k.wait_full();
                step = k.step(j - 1, true);
                if constexpr (USES_MASK_BITS) bounds.find_mask_bits(params, step, mask_bits);
                pingpong.wait();
                issue_qk(s, q, q_fragment, k, self);
                issue_pv(o, p, v, started);
                pingpong.arrive();
            };
            //% if tiling.hope then
            bool failed = false;
            for (bool more = (j > 0) & (j <= bounds.unmasked_tiles); more;) {
                begin_short_round();
                bool blind[2] = {}, cut = false; // a row is hidden from this lane, or a part of one
                UNROLL for (int r = 0; USES_MASK_BITS && r < 2; r++) {
                    blind[r] = !mask_bits.has<true>(r);
                    cut |= !blind[r] & mask_bits.has<false>(r);
                }
                if (USES_MASK_BITS) cut = vote_any(cut);
                const bool speculates = speculation.allows(softmax, scale, blind) &
                                        (USES_MASK_BITS || step.unmasked) &
                                        (Q_IN_REGISTERS | (j > 1));
                wgmma_wait<1>();
                pin(s);
                if (!speculates) {
                    before_joining(o);
                    goto scored;
                }
                if (cut) mask_bits.hide(s, -INF);

                sums[0] = sums[1] = 0;
                softmax.exponentiate<0, OVERLAPPED>(s, scale, sums);
                pin(sums);
                closing.pipe.wait_full(); // passes at once, and is that branch
                UNROLL for (int r = 0; OVERLAPPED < SCORES && r < 2;
                            r++) { // and these stay below it
                    softmax.offset[r] = as_float(shuffle_xor(as_bits(softmax.offset[r]), 0));
                }
                wgmma_wait<0>();
                pin(o), pin(s);
                v.release(self.leader);
                softmax.exponentiate<OVERLAPPED, SCORES>(s, scale, sums);
                if constexpr (DROPOUT) bounds.site(step).drop(params, s);
                pack_fragment(p, s);

                // With no branch before the loop's own, p needs no copying.
                failed = any_dominant(softmax.rows, sums);
                softmax.rows.add({failed ? 0 : sums[0], failed ? 0 : sums[1]});
                k.release(!failed & (lane_id() == 0));
                j--, started = true, more = !failed & (j > 0);
            }
            if (failed) {
                k.back();
                if (!speculation.held(sums) || !WATCHES_ROUNDING) {
                    j++;
                    recompute_qk(s, q, q_fragment, k, self);
                    holds_v = false;
                    goto scored;
                }
                release_k(k, self);
                add_rounded(softmax.rows, sums, p, scale);
                softmax.rows.add(sums);
            }
            //% else
            for (; j > 0 && j <= bounds.unmasked_tiles; j--, started = true) {
                begin_short_round();
                wgmma_wait<1>();
                pin(s);
                release_k(k, self);
                if (!Q_IN_REGISTERS && j == 1) release_q(q, self);
                if constexpr (SCORED) bounds.site(step).rescore(params, s);
                if constexpr (MASKED) bounds.hide(params, s, step, -INF);
                softmax.update_max<0, OVERLAPPED, INTEGER_MAX>(s, scale);
                softmax.exponentiate<0, OVERLAPPED>(s, scale);
                pin(softmax.rows.sum); // or the exponentials sink below the wait
                softmax.update_max<OVERLAPPED, SCORES, INTEGER_MAX>(s, scale);

                wgmma_wait<0>();
                pin(o);
                v.release(self.leader);
                softmax.exponentiate<OVERLAPPED, SCORES>(s, scale);
                if constexpr (DROPOUT) bounds.site(step).drop(params, s);
                pack_fragment(p, s);
                if (__builtin_expect(softmax.moved, 0)) scale_rows(o, softmax.correction);
            }
            //% end

            last_pv = pv && j == 0, holds_v = pv;
            if (j == 0 && (CHAIN || !pv)) {
                const Work work = opening.wait_by_warp();
                j = work.steps;
                closed = softmax.rows;
                if (j == 0 && !pv) return;
                if (j > 0) {
                    opening.pipe.next();
                    bounds = MaskBounds(params, work, self);
                    softmax.rows.reset();
                    speculation = {};
                    take_q(params, q, q_fragment, self);
                }
                // With a PV pending, skipping could deadlock, so chained items mask instead.
                ROLLED for (; !CHAIN && j > bounds.tiles; j--) skip_tile(k, v, pingpong, self);
            }

            qk = j > 0;
            if (qk) {
                k.wait_full();
                step = bounds.step(k, j - 1);
                if constexpr (USES_MASK_BITS) bounds.find_mask_bits(params, step, mask_bits);
                if (pv) pingpong.wait();
                issue_qk(s, q, q_fragment, k, self);
                if (pv) {
                    issue_pv(o, p, v, started);
                    pingpong.arrive();
                    wgmma_wait<1>();
                    before_joining(o);
                } else {
                    wgmma_wait<0>();
                }
                pin(s);
            scored:
                j--;
                release_k(k, self);
                if (Q_IN_REGISTERS ? last_pv || !pv : j == 0) release_q(q, self);
                if constexpr (SCORED) bounds.site(step).rescore(params, s);
                if constexpr (USES_MASK_BITS) {
                    if (!step.unmasked) mask_bits.hide(s, -INF);
                } else {
                    bounds.hide(params, s, step, -INF);
                }
                softmax.update_max<0, SCORES, false>(s, scale);
                sums[0] = sums[1] = 0; // as a short round adds them up
                softmax.exponentiate<0, SCORES>(s, scale, sums);
                if constexpr (DROPOUT) bounds.site(step).drop(params, s);
                pin(sums); // or the exponentials sink below the wait
            } else {
                issue_pv(o, p, v, started);
                before_joining(o);
                UNROLL for (int i = 0; i < SCORES; i++) s[i] = 0; // or they would stay live
                sums[0] = sums[1] = 0;
            }

            wgmma_wait<0>();
            pin(o);
            if (holds_v) v.release(self.leader);
            pack_fragment(p, s);
            if (WATCHES_ROUNDING && any_dominant(softmax.rows, sums))
                add_rounded(softmax.rows, sums, p, scale);
            softmax.rows.add(sums);

            started = pv && !last_pv;
            if (last_pv) {
                store(params, closing.read(), o, CHAIN ? closed : softmax.rows, self);
                closing.release_by_warp();
            } else if (started && softmax.moved) {
                scale_rows(o, softmax.correction);
            }
            pv = qk;
        }
    }
};
