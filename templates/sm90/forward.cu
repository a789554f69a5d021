//% include "common/prelude.cuh"
//% include "sm90/pipeline.cuh"
//% include "common/softmax.cuh"

// Forward attention on Hopper. Queries stay resident; keys and values stream past, last tile
// first. While a warpgroup exponentiates tile j, its product with the values of tile j + 1 runs.
constexpr int BM = $(tiling.m), BN = $(tiling.n);
constexpr int STAGES = $(tiling.stages), Q_STAGES = $(tiling.q_stages);
constexpr bool Q_IN_REGISTERS = $(tiling.q_regs); // frees Q's buffer early, and saves its reads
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
    using QTile = Tile<64, D_QK>; // one for each warpgroup
    using KTile = Tile<BN, D_QK>;
    using VTile = Tile<BN, D_V>;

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
        clear_rows<D_V>(params.o, slice, first, count);
        ROLLED for (int row = first + lane_id(); row < first + count; row += 32) {
            if (params.lse.address && slice.has(row))
                store_global(slice.address(params.lse, row), -INF);
        }
    }

    DEVICE static void clear_all_padding(const fg_params &params) {
        clear_padding(params.queries, params.batch, [&](Slice slice, int first, int count) {
            clear(params, slice, first, count);
        });
    }

    // The loader. K runs one tile ahead of V, from one work item into the next too.
    DEVICE static void load(const fg_params &params) {
        constexpr bool Q_FREE_EARLY = Q_IN_REGISTERS || Q_STAGES > 1;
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
            const Slice queries = {work.batch, work.head, work.queries};
            const Slice keys = {work.batch, (int)((u32)work.head / params.group), work.keys};
            ROLLED for (int group = 0; !Q_FREE_EARLY && group < GROUPS; group++) {
                QTile::prefetch(params.map_q, queries, work.row + 64 * group);
            }
            auto load_q = [&] {
                q.reserve(GROUPS * QTile::BYTES);
                ROLLED for (int group = 0; group < GROUPS; group++) {
                    q_tile(q, group).load(params.map_q, q.full(), queries, work.row + 64 * group);
                }
                q.next();
            };

            if (Q_FREE_EARLY) load_q();
            ROLLED for (int j = work.steps - 1; j >= 0; j--) {
                if (j == min(work.steps - 1, 2)) Queue::ask_for_more();
                k.reserve(KTile::BYTES);
                k_tile(k).load(params.map_k, k.full(), keys, j * BN);
                k.next();
                load_owed_v();
                owed_slice = keys, owed_row = j * BN;
                if (!Q_FREE_EARLY && j == work.steps - 1) load_q();
            }
        }
        load_owed_v();
    }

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
        float lse[2];
        const float normaliser[2] = {rows.finish(0, params.scale, lse[0]),
                                     rows.finish(1, params.scale, lse[1])};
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
                reach.hide(s, j, -INF);
                softmax.follow<0, SCORES, false>(s, params.scale_log2);
                softmax.exponentiate<0, SCORES>(s, params.scale_log2);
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

            // The same round for the tiles that need no mask. ptxas moves a wait to the top of its
            // basic block, so the branch in `follow` is what keeps the early part above it.
            for (; j > 0 && j <= reach.open_tiles; j--, started = true) {
                k.wait_full();
                turns.take();
                issue_qk();
                issue_pv();
                turns.pass();
                wgmma_wait<1>();
                pin(s);
                k.release(self.leader);
                if (!Q_IN_REGISTERS && j == 1) q.release(self.leader);
                softmax.follow<0, EARLY, INTEGER_MAX>(s, params.scale_log2);
                softmax.exponentiate<0, EARLY>(s, params.scale_log2);
                pin(softmax.rows.sum); // or the exponentials sink below the wait
                softmax.follow<EARLY, SCORES, INTEGER_MAX>(s, params.scale_log2);

                wgmma_wait<0>();
                pin(o);
                v.release(self.leader);
                softmax.exponentiate<EARLY, SCORES>(s, params.scale_log2);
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
