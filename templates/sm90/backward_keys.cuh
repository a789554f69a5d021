// dK and dV, with 64 keys to each warpgroup. If FUSED, dS also goes to shared memory, where the
// warpgroups multiply it by K for their halves of the tile's dQ.
struct KeyGradients : KeySweep {
    static constexpr bool EARLY_DV = $(tiling.early_dv); // issue dV before dS is computed
    static constexpr bool DK_LAST = $(tiling.dk_last);   // issue dK after dQ, to hide dQ's way out
    //% if tiling.fused then

    // A warpgroup's half of dQ is 64 of 128 queries, or 64 columns of 64 queries.
    static constexpr bool BY_ROWS = BM == 128;
    static constexpr int DQ_WIDTH = BY_ROWS ? D_QK : 64;

    // Nobody frees a dS buffer. Whoever writes it again has seen the next one full, and every warp
    // fills that only after its product with this one is complete.
    using DsRing = Ring<DS_BARRIERS, 2>;
    using DsTile = Tile<ROWS, BM>;
    DEVICE static DsTile ds_tile(DsRing ring) { return DsTile{shared_base() + DS_TILES}[ring.stage()]; }

    DEVICE static void share_ds(DsRing ring, const u32 (&ds)[BM / 4], Consumer self) {
        UNROLL for (int k = 0; k < BM / 16; k++) {
            store_matrices(ds_tile(ring).matrix_row(64 * self.group + self.warp_row, k),
                           {{ds[4 * k], ds[4 * k + 1], ds[4 * k + 2], ds[4 * k + 3]}});
        }
        fence_async();
        sync_warp();
        if (lane_id() == 0) mbarrier_arrive(ring.full());
    }

    // Each warp stages its strip of dQ and has TMA add it to the sum.
    DEVICE static void add_dq(const fg_params &params, i64 slot, const float (&dq)[DQ_WIDTH / 2],
                              Consumer self) {
        const int warp = self.warp_row / 16;
        const u32 staging = shared_base() + DQ_STAGING + (4 * self.group + warp) * DQ_WIDTH / 8 * CHUNK_BYTES;
        if (lane_id() == 0) bulk_wait_read();
        sync_warp();
        UNROLL for (int c = 0; c < DQ_WIDTH / 8; c++) store_shared4(staging + chunk_offset(c), chunk_of(dq, c));
        fence_async();
        sync_warp();
        const int strip = BY_ROWS ? 4 * self.group + warp : warp, column = BY_ROWS ? 0 : 64 * self.group;
        const u64 sums = params.dq_sums + (slot * STRIPS + strip) * STRIP_SUM_BYTES;
        if (lane_id() == 0) {
            bulk_add(sums + column / 8 * CHUNK_BYTES, staging, min(DQ_WIDTH, D_QK - column) / 8 * CHUNK_BYTES);
        }
    }
    //% end

    DEVICE static void init() {
        init_rings();
        //% if tiling.fused then
        DsRing::init(4 * GROUPS, 1);
        //% end
    }

    DEVICE static void consume(const fg_params &params, Consumer self) {
        const Turns<GROUPS, PINGPONG> turns(self.group);
        Queue queue;
        KeyRing resident;
        QueryRing ring;
        //% if tiling.fused then
        DsRing ds_ring;
        //% end

        for (Work work; (work = queue.wait_by_warp()).steps;) {
            const Reach reach(params, work, work.row + 64 * self.group, self);
            float dk[D_QK / 2], dv[D_V / 2];
            bool started = false;
            resident.wait_full();

            for (Cursor at(params, work); at.more(); at.next(), started = true) {
                float s[BM / 2], dp[BM / 2];
                u32 p[BM / 4], ds[BM / 4];
                auto issue_dv = [&] { wgmma_add(dv, p, do_tile(ring).down(), started); };
                auto issue_dk = [&] { wgmma_add(dk, ds, q_tile(ring).down(), started); };

                ring.wait_full();
                turns.take();
                wgmma_fence();
                wgmma(Depth<DEPTH_QK>(), s, k_tile(resident).along(64 * self.group), q_tile(ring).along());
                wgmma_commit();
                wgmma(Depth<DEPTH_V>(), dp, v_tile(resident).along(64 * self.group), do_tile(ring).along());
                wgmma_commit();
                turns.pass();
                const bool large = has_large(stats(ring));

                wgmma_wait<1>();
                pin(s);
                exponentiate(params, s, stats(ring), large, reach, at.tile);
                if (EARLY_DV) {
                    pack_fragment(p, s);
                    wgmma_fence();
                    issue_dv();
                    wgmma_commit();
                }

                wgmma_wait<EARLY_DV>();
                pin(dp);
                for_each_column(stats(ring) + Stats::DELTA,
                                [&](int i, float delta) { dp[i] = s[i] * (dp[i] - delta); });
                if (!EARLY_DV) pack_fragment(p, s);
                pack_fragment(ds, dp);
                wgmma_fence();
                if (!EARLY_DV) issue_dv();
                //% if tiling.fused then
                if (!DK_LAST) issue_dk();
                wgmma_commit();
                share_ds(ds_ring, ds, self);

                float dq[DQ_WIDTH / 2];
                ds_ring.wait_full();
                wgmma_fence();
                wgmma(Depth<ROWS>(), dq, ds_tile(ds_ring).down(BY_ROWS ? self.group : 0),
                      k_tile(resident).down(BY_ROWS ? 0 : self.group));
                wgmma_commit();
                ds_ring.next();
                if (DK_LAST) issue_dk(), wgmma_commit();

                wgmma_wait<1>();
                if (!DK_LAST) ring.release(self.leader), wgmma_wait<0>();
                pin(dq);
                if (at.at_end()) resident.release(self.leader);
                add_dq(params, slot_of(params, {work.batch, at.head, work.queries}, at.tile), dq, self);
                if (DK_LAST) wgmma_wait<0>(), ring.release(self.leader);
                //% else
                issue_dk();
                wgmma_commit();
                if (at.at_end()) resident.release(self.leader);
                wgmma_wait<0>();
                ring.release(self.leader);
                //% end
                pin(dk), pin(dv), pin(p), pin(ds);
            }

            work = queue.read();
            const Slice keys = {work.batch, work.head, work.keys};
            const int row = work.row + 64 * self.group + self.warp_row;
            store_rows(params.dv, keys, row, dv, 1);
            store_rows(params.dk, keys, row, dk, params.scale);
            queue.release_by_warp();
        }
        if (FUSED && lane_id() == 0) bulk_wait_read();
    }
};
