//% include "common/prelude.cuh"
//% include "sm90/pipeline.cuh"
//% include "sm90/query_sweep.cuh"
//% include "common/softmax.cuh"
//% if spec.cached then include "sm90/paged.cuh" end

// Forward attention on Hopper. Queries stay resident; keys and values stream past, last tile
// first. While a warpgroup exponentiates tile j, its product with the values of tile j + 1 runs.
constexpr int BM = $(tiling.m), BN = $(tiling.n);
constexpr int STAGES = $(tiling.stages), Q_STAGES = $(tiling.q_stages);
constexpr bool Q_IN_REGISTERS = $(tiling.q_regs); // frees Q's buffer early, and saves its reads
constexpr bool Q_FREE_EARLY = Q_IN_REGISTERS || Q_STAGES > 1;
constexpr bool PINGPONG = $(tiling.pingpong);
constexpr bool CHAIN = $(tiling.chain); // issue the next tile's first QK with this tile's last PV
constexpr bool INTEGER_MAX = $(tiling.imax);

// A thread's scores of one tile, and how many of them it exponentiates before it waits for PV.
constexpr int SCORES = BN / 2,
              EARLY = BN * $(tiling.split) < 32 ? 4 : BN * $(tiling.split) / 32 * 4;

struct Forward : QuerySweep<BM / 64, BN, !CHAIN && BM == 192> {
    $(forward.constants)
    static constexpr int DEPTH = round_up(D_QK, 16);

    using Queue = WorkQueue<WORK_QUEUE>;
    using QRing = Ring<Q_BARRIERS, Q_STAGES>;
    using KRing = Ring<K_BARRIERS, STAGES>;
    using VRing = Ring<V_BARRIERS, STAGES>;

    DEVICE static QTile q_tile(QRing ring, int group) {
        return QTile{shared_base() + Q_TILES}[ring.stage() * GROUPS + group];
    }
    DEVICE static KTile k_tile(KRing ring) { return KTile{shared_base() + K_TILES}[ring.stage()]; }
    DEVICE static VTile v_tile(VRing ring) { return VTile{shared_base() + V_TILES}[ring.stage()]; }

    DEVICE static void init() {
        QRing::init(1, GROUPS);
        KRing::init(1, GROUPS);
        VRing::init(1, GROUPS);
    }

    DEVICE static void clear(const fg_params &params, Slice slice, int first, int count) {
        float lse = -INF;
        close_row(params, slice.head, lse);
        clear_results(params, slice, first, count, lse);
    }

    DEVICE static void clear_all_padding(const fg_params &params) { clear_result_padding(params); }

    DEVICE static void load_q(const fg_params &params, const Work &work, QRing &q) {
        q.reserve(GROUPS * QTile::BYTES);
        ROLLED for (int group = 0; group < GROUPS; group++) {
            q_tile(q, group).load(params.map_q, q.full(), {work.batch, work.head, work.queries},
                                  work.row + 64 * group);
        }
        q.next();
    }

    DEVICE static void prefetch_q(const fg_params &params, const Work &work) {
        ROLLED for (int group = 0; !Q_FREE_EARLY && group < GROUPS; group++) {
            QTile::prefetch(params.map_q, {work.batch, work.head, work.queries},
                            work.row + 64 * group);
        }
    }

    //% if spec.cached then
    // Pages take many copies, so K, Q and V have a warp each. The decode kernel clears the padding.
    DEVICE static void load(const fg_params &params, int warp) {
        Queue queue;
        QRing q;
        KRing k;
        VRing v;
        for (Work work; (work = queue.take()).steps;) {
            if (warp == 2) {
                prefetch_q(params, work);
                load_q(params, work, q);
                continue;
            }
            const Slice keys = {work.batch, (int)((u32)work.head / params.group), work.keys};
            TileWalk walk{work.end};
            ROLLED for (int j = work.steps - 1; j >= 0; j--) {
                if (warp == 0 && j == min(work.steps - 1, 2)) Queue::ask_for_more();
                const Step step = next_step(params, work, walk, j);
                if (warp == 0)
                    load_pages(k_tile(k), k, params.cache, params.cache.k, params.map_k, keys,
                               step);
                if (warp != 0)
                    load_pages(v_tile(v), v, params.cache, params.cache.v, params.map_v, keys,
                               step);
            }
        }
    }
    //% else
    // The loader. K runs one tile ahead of V, from one work item into the next too.
    DEVICE static void load(const fg_params &params, int) {
        Queue queue;
        QRing q;
        KRing k;
        VRing v;
        Slice owed_slice = {};
        int owed_row = -1;
        auto load_owed_v = [&] {
            if (owed_row < 0) return;
            v.reserve(VTile::BYTES);
            v_tile(v).load(params.map_v, v.full(), owed_slice, owed_row);
            v.next();
        };

        for (Work work; (work = queue.take()).steps;) {
            const Slice keys = {work.batch, (int)((u32)work.head / params.group), work.keys};
            prefetch_q(params, work);
            if (Q_FREE_EARLY) load_q(params, work, q);
            TileWalk walk{work.end};
            ROLLED for (int j = work.steps - 1; j >= 0; j--) {
                if (j == min(work.steps - 1, 2)) Queue::ask_for_more();
                const Step step = next_step(params, work, walk, j);
                k.reserve(KTile::BYTES, step);
                k_tile(k).load(params.map_k, k.full(), keys, step.tile * BN);
                k.next();
                load_owed_v();
                owed_slice = keys, owed_row = step.tile * BN;
                if (!Q_FREE_EARLY && j == work.steps - 1) load_q(params, work, q);
            }
        }
        load_owed_v();
    }
    //% end

    // Multiplies a warpgroup's queries by params.q_factor, where they lie.
    DEVICE static void rescale_q(QTile tile, float factor, Consumer self) {
        const u32 factors = pack_pair(factor, factor);
        ROLLED for (u32 at = threadIdx.x % 128 * 16; at < QTile::BYTES; at += 128 * 16) {
            Words4 x = load_shared4(tile.address + at);
            UNROLL for (int i = 0; i < 4; i++) x.word[i] = multiply_pairs(x.word[i], factors);
            store_shared4(tile.address + at, x);
        }
        fence_async();
        self.sync_group();
    }

    // Waits for a work item's queries, and moves them to registers if that is where they live.
    DEVICE static void take_q(const fg_params &params, QRing q, u32 (&fragment)[DEPTH / 4],
                              Consumer self) {
        const QTile tile = q_tile(q, self.group);
        q.wait_full();
        if (params.q_factor != 1) rescale_q(tile, params.q_factor, self);
        if constexpr (Q_IN_REGISTERS) {
            UNROLL for (int i = 0; i < DEPTH / 16; i++) {
                const Words4 x = load_matrices(tile.matrix_row(self.warp_row, i));
                UNROLL for (int c = 0; c < 4; c++) fragment[4 * i + c] = x.word[c];
            }
        }
    }

    DEVICE static void store(const fg_params &params, const Work &work, float (&o)[D_V / 2],
                             const RowSums &rows, Consumer self) {
        const Slice slice = {work.batch, work.head, work.queries};
        const int first = work.row + 64 * self.group + self.warp_row;
        float lse[2], normaliser[2];
        UNROLL for (int r = 0; r < 2; r++) {
            normaliser[r] = rows.finish(r, natural_scale(params), lse[r]);
            normaliser[r] *= close_row(params, work.head, lse[r]);
        }
        Out().store(params.o, params.map_out[0], slice, first, o, normaliser, self);
        const int r = lane_id() % 4, row = first + own_row(r);
        if (params.lse.address && r < 2 && slice.has(row)) {
            store_global(slice.address(params.lse, row), r ? lse[1] : lse[0]);
        }
    }

    // One loop serves all work items. A round issues QK for the next key tile and PV for the one
    // before. An item's first round has no PV and its last no QK, unless CHAIN merges the two.
    DEVICE static void consume(const fg_params &params, Consumer self) {
        const Turns<GROUPS, PINGPONG> turns(self.group);
        Queue opening, closing; // the items of the next first QK, and of the next last PV
        QRing q;
        KRing k;
        VRing v;
        Reach reach;
        Softmax softmax;
        const float scale = binary_scale(params);
        RowSums closed; // of the closing item, once the next has begun
        float s[SCORES], o[D_V / 2];
        u32 p[BN / 4], q_fragment[DEPTH / 4];
        int j = 0;            // key tiles that await their QK
        bool pv = false;      // p holds weights
        bool started = false; // o holds a sum

        auto issue_qk = [&] {
            wgmma_fence();
            //% if tiling.q_regs then
            wgmma(s, q_fragment, k_tile(k).along());
            //% else
            wgmma(Depth<DEPTH>(), s, q_tile(q, self.group).along(), k_tile(k).along());
            //% end
            wgmma_commit();
        };
        auto issue_pv = [&] {
            v.wait_full();
            wgmma_fence();
            wgmma_add(o, p, v_tile(v).down(), started);
            wgmma_commit();
        };

        for (;;) {
            const bool last_pv = pv && j == 0;
            if (j == 0 && (CHAIN || !pv)) {
                const Work work = opening.wait_by_warp();
                j = work.steps;
                closed = softmax.rows;
                if (j == 0 && !pv) return;
                if (j > 0) {
                    opening.ring.next();
                    reach = Reach(params, work, self);
                    softmax.rows.reset();
                    take_q(params, q, q_fragment, self);
                }
                // Key tiles that only other warpgroups see. With a PV pending, skipping them could
                // deadlock, so chained items mask them instead.
                ROLLED for (; !CHAIN && j > reach.tiles; j--) {
                    k.skip(self);
                    turns.take();
                    turns.pass();
                    v.skip(self);
                }
            }

            const bool qk = j > 0;
            if (qk) {
                k.wait_full();
                const Step step = reach.step(k, j - 1);
                if (pv) turns.take();
                issue_qk();
                if (pv) {
                    issue_pv();
                    turns.pass();
                    wgmma_wait<1>();
                } else {
                    wgmma_wait<0>();
                }
                pin(s);
                j--;
                k.release(self.leader);
                if (Q_IN_REGISTERS ? last_pv || !pv : j == 0) q.release(self.leader);
                if constexpr (SCORED) reach.site(step).rescore(params, s);
                reach.hide(params, s, step, -INF);
                softmax.follow<0, SCORES, false>(s, scale);
                softmax.exponentiate<0, SCORES>(s, scale);
                if constexpr (DROPOUT) reach.site(step).drop(params, s);
                pin(softmax.rows.sum); // or the exponentials sink below the wait
            } else {
                issue_pv();
            }

            wgmma_wait<0>();
            pin(o);
            if (pv) v.release(self.leader);
            pack_fragment(p, s);

            started = pv && !last_pv;
            if (last_pv) {
                store(params, closing.read(), o, CHAIN ? closed : softmax.rows, self);
                closing.release_by_warp();
            } else if (started && softmax.moved) {
                scale_rows(o, softmax.correction);
            }
            pv = qk;

            // The same round for the tiles that need no built-in mask. ptxas moves a wait to the
            // top of its basic block, so the branch in `follow` is what keeps the early part above
            // it.
            for (; j > 0 && j <= reach.open_tiles; j--, started = true) {
                k.wait_full();
                const Step step = k.step(j - 1, true);
                turns.take();
                issue_qk();
                issue_pv();
                turns.pass();
                wgmma_wait<1>();
                pin(s);
                k.release(self.leader);
                if (!Q_IN_REGISTERS && j == 1) q.release(self.leader);
                if constexpr (SCORED) reach.site(step).rescore(params, s);
                if constexpr (MASKED) reach.hide(params, s, step, -INF);
                softmax.follow<0, EARLY, INTEGER_MAX>(s, scale);
                softmax.exponentiate<0, EARLY>(s, scale);
                pin(softmax.rows.sum); // or the exponentials sink below the wait
                softmax.follow<EARLY, SCORES, INTEGER_MAX>(s, scale);

                wgmma_wait<0>();
                pin(o);
                v.release(self.leader);
                softmax.exponentiate<EARLY, SCORES>(s, scale);
                if constexpr (DROPOUT) reach.site(step).drop(params, s);
                pack_fragment(p, s);
                if (__builtin_expect(softmax.moved, 0)) scale_rows(o, softmax.correction);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__($(forward.threads), 1)
    fg_forward(const __grid_constant__ fg_params params) {
    run_sweep<Forward>(params);
}
