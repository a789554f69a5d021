//% if tiling.fused then include "sm90/fused_dq.cuh" end

// dK and dV, with 64 keys to each warpgroup.
struct KeyGradients : KeyLoop {
    // A wide tile has no registers for two forms of P beside dP. It then waits for dP too, and
    // makes dS of each element at once.
    static constexpr bool AT_ONCE = KeyWeights::TWO_FORMS && BM > 64;

    DEVICE static void init() {
        init_pipelines();
        //% if tiling.fused then
        FusedDq::init();
        //% end
    }

    //% if ordered then
    using DqWriter = OrderedDq;
    //% end

    // These are two groups, so that P can be computed while dP runs.
    DEVICE static void issue_s_and_dp(float (&s)[BM / 2], float (&dp)[BM / 2], KeyPipe resident,
                                      QueryPipe pipe, Consumer self) {
        wgmma_fence();
        wgmma(Depth<DEPTH_QK>(), s, k_tile(resident).along(64 * self.group), q_tile(pipe).along());
        wgmma_commit();
        wgmma(Depth<DEPTH_V>(), dp, v_tile(resident).along(64 * self.group), do_tile(pipe).along());
        wgmma_commit();
    }

    DEVICE static void issue_dv_and_dk(float (&dv)[D_V / 2], float (&dk)[D_QK / 2],
                                       const u32 (&p)[BM / 4], const u32 (&ds)[BM / 4],
                                       QueryPipe pipe, bool keep) {
        wgmma_fence();
        wgmma_add(dv, p, do_tile(pipe).down(), keep);
        wgmma_add(dk, ds, q_tile(pipe).down(), keep);
        wgmma_commit();
    }

    DEVICE static void consume(const fg_params &params, Consumer self) {
        const PingPongBarrier<GROUPS, PINGPONG> pingpong(self.group);
        Queue queue;
        KeyPipe resident;
        QueryPipe pipe;
        InputReader inputs;
        const DropoutMask dropout(params);
        //% if tiling.fused then
        FusedDq fused{{}, self};
        //% end

        for (Work work; (work = queue.wait_by_warp()).steps;) {
            const MaskBounds bounds(params, work, work.row + 64 * self.group, self);
            float dk[D_QK / 2] = {}, dv[D_V / 2] = {};
            bool started = false;
            //% if tiling.fused then
            fused.slot = 0;
            //% end
            resident.wait_full();

            for (Cursor at(params, work); at.more(); at.next(), started = true) {
                float s[BM / 2], dp[BM / 2];
                u32 p[BM / 4], ds[BM / 4];
                pipe.wait_full();
                const Step step = bounds.step(pipe, at);
                const Site<true> site = bounds.site(params, work, at, step);
                //% if tiling.stream > 0 then
                inputs.open(params, site, bounds.row, 64 * self.group + self.warp_row, step);
                //% end
                inputs.shown.show_all();
                if (MASK_FIRST && !step.unmasked) inputs.shown.try_each(params, site);
                const u32 large = large_flag(stats(pipe));
                Columns<(AT_ONCE ? 1 : 2) * STRIPS> columns{stats(pipe)};
                Columns<2 * STRIPS> deltas{stats(pipe)};
                columns.start(0);
                if (AT_ONCE) deltas.start(STRIPS);

                pingpong.wait();
                issue_s_and_dp(s, dp, resident, pipe, self);
                pingpong.arrive();
                //% if tiling.fused then
                if (FusedDq::LATE && started) fused.send(true);
                //% end
                //% if tiling.stream > 0 then
                if (!BEFORE_12_3) inputs.read(params, site);
                //% end

                wgmma_wait<!AT_ONCE>();
                pin(s);
                if (AT_ONCE) pin(dp);
                KeyWeights weights(params, dropout, site, DROPOUT && !SIGNED && vote_any(large));
                compute_p(params, s, p, weights, columns, large, bounds, step, inputs, [&](int i) {
                    if (AT_ONCE) s[i] = weights.gradient(s, i, dp[i], deltas.next(STRIPS, i));
                    // This passes at once, but keeps ptxas from running so far ahead that it
                    // spills.
                    if (AT_ONCE && i < 32 && (i + 1) % (DROPOUT ? 8 : 16) == 0)
                        pin(s), pipe.wait_full();
                });
                if constexpr (!AT_ONCE) {
                    const SignedWeights<BM / 2> marked{params};
                    wgmma_wait<0>();
                    pin(dp);
                    columns.take(STRIPS, [&](int i, float delta) {
                        dp[i] = SIGNED ? marked.gradient(s, p, i, dp[i], delta)
                                       : weights.gradient(s, i, dp[i], delta);
                    });
                    SIGNED ? marked.finish(dp, p) : weights.finish(s, p);
                }
                pack_fragment(ds, AT_ONCE ? s : dp);

                //% if tiling.fused then
                if (started) {
                    float dq[FusedDq::WIDTH / 2];
                    fused.issue(dq, k_tile(resident));
                    fused.write_ds(params, ds, queue, at.head, step.tile);
                    issue_dv_and_dk(dv, dk, p, ds, pipe, started);
                    wgmma_wait<1>();
                    fused.stage(params, dq);
                } else {
                    issue_dv_and_dk(dv, dk, p, ds, pipe, started);
                    fused.write_ds(params, ds, queue, at.head, step.tile);
                }
                if (!FusedDq::LATE) fused.send(true);
                fused.slot = slot_of(params, {work.batch, at.head, work.queries}, step.tile);
                //% else
                issue_dv_and_dk(dv, dk, p, ds, pipe, started);
                //% if tiling.saved then
                SavedBlock::save(params, work.batch, at.head, step.tile, bounds.row, ds);
                //% end
                if (at.at_end()) resident.release(self.leader);
                //% end
                wgmma_wait<0>();
                pin(dk), pin(dv), pin(p), pin(ds);
                pipe.release(self.leader);
            }

            //% if tiling.fused then
            float dq[FusedDq::WIDTH / 2];
            if (FusedDq::LATE) fused.send(true);
            fused.issue(dq, k_tile(resident));
            wgmma_wait<0>();
            resident.release(self.leader);
            fused.stage(params, dq);
            fused.send(false);
            fused.wait_until_sent();

            //% end
            work = queue.read();
            const int row = work.row + 64 * self.group + self.warp_row;
            const float factor = SignedWeights<BM / 2>::dv_factor(params);
            if constexpr (SIGNED) scale_rows(dv, {factor, factor});
            Out out;
            store<false>(params, work, row, dk, out, self);
            store<true>(params, work, row, dv, out, self);
            queue.release_by_warp();
        }
    }
};
