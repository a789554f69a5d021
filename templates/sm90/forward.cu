//% include "common/prelude.cuh"
//% include "sm90/pipeline.cuh"
//% include "common/softmax.cuh"

// Forward attention on Hopper. Queries stay resident; keys and values stream past, last tile
// first. While a warpgroup exponentiates tile j, its product with the values of tile j + 1 runs.
constexpr int BM = $(tiling.m), BN = $(tiling.n);
constexpr int STAGES = $(tiling.stages), Q_STAGES = $(tiling.q_stages);
constexpr bool Q_IN_REGISTERS = $(tiling.q_regs); // frees Q's buffer at once, and saves its reads
constexpr bool PINGPONG = $(tiling.pingpong);
constexpr bool CHAIN = $(tiling.chain);    // issue the next tile's first QK with this tile's last PV
constexpr bool HOLD_WAIT = $(tiling.hold); // keep the wait for PV below the exponentials
constexpr bool INTEGER_MAX = $(tiling.imax);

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
        QRing::init(1, Q_IN_REGISTERS ? 4 * GROUPS : GROUPS);
        KRing::init(1, GROUPS);
        VRing::init(1, GROUPS);
        mbarrier_init(shared_base() + IDLE_BARRIER, 1);
    }

    DEVICE static void clear(const fg_params &params, Slice slice, int first, int count) {
        clear_rows<D_V>(params.o, slice, first, count);
        ROLLED for (int row = first + lane_id(); row < first + count; row += 32) {
            if (params.lse.address && slice.has(row)) store_global(slice.address(params.lse, row), -INF);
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
                if (j == min(work.steps - 1, 1)) Queue::ask_for_more();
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

    DEVICE static void consume(const fg_params &params, Consumer self) {
        const Turns<GROUPS, PINGPONG> turns(self.group);
        Queue queue;
        QRing q;
        KRing k;
        VRing v;
        Reach reach;
        Softmax<INTEGER_MAX> softmax;
        float s[BN / 2], o[D_V / 2];
        u32 p[BN / 4], q_fragment[DEPTH / 4];
        int j;        // the key tile in s
        bool started; // whether o holds a sum yet

        auto begin = [&](const Work &work) {
            reach = Reach(params, work, self);
            j = work.steps - 1;
            q.wait_full();
            if (params.q_factor != 1) rescale_q(q_tile(q, self.group), params.q_factor, self);
            if constexpr (Q_IN_REGISTERS) {
                UNROLL for (int i = 0; i < DEPTH / 16; i++) {
                    const Words4 x = load_matrices(q_tile(q, self.group).matrix_row(self.warp_row, i));
                    UNROLL for (int c = 0; c < 4; c++) q_fragment[4 * i + c] = x.word[c];
                }
                fence_async();
                sync_warp();
                q.release(lane_id() == 0);
            }
        };
        auto issue_qk = [&] {
            wgmma_fence();
            //% if tiling.q_regs then
            wgmma(s, q_fragment, k_tile(k).along());
            //% else
            wgmma(Depth<DEPTH>(), s, q_tile(q, self.group).along(), k_tile(k).along());
            //% end
            wgmma_commit();
        };
        auto finish_qk = [&] {
            pin(s);
            k.release(self.leader);
            if (!Q_IN_REGISTERS && j == 0) q.release(self.leader);
            reach.hide(s, j, -INF);
        };
        auto issue_pv = [&] {
            v.wait_full();
            wgmma_fence();
            wgmma_add(o, p, v_tile(v).down(), started);
            wgmma_commit();
        };
        auto finish_pv = [&] {
            // ptxas moves a bare wait above the exponentials. It cannot move it above a poll.
            if (HOLD_WAIT) mbarrier_wait(shared_base() + IDLE_BARRIER, 1);
            wgmma_wait<0>();
            pin(o), pin(p);
            v.release(self.leader);
        };
        auto issue_both = [&] {
            k.wait_full();
            pin(o), pin(p);
            turns.take();
            issue_qk();
            issue_pv();
            turns.pass();
            wgmma_wait<1>();
            finish_qk();
        };
        auto store = [&](const Softmax<INTEGER_MAX> &state) {
            const Work work = queue.read();
            const Slice slice = {work.batch, work.head, work.queries};
            UNROLL for (int r = 0; r < 2; r++) {
                const int row = work.row + 64 * self.group + self.warp_row + own_row(r);
                float lse;
                const float normaliser = state.finish(r, params.scale, lse);
                store_row(slice.address(params.o, row), o, r, normaliser, slice.has(row) ? D_V : 0);
                if (params.lse.address && slice.has(row) && first_column() == 0) {
                    store_global(slice.address(params.lse, row), lse);
                }
            }
            queue.release_by_warp();
        };

        for (Work work; (work = queue.wait()).steps;) {
            begin(work);
            // Key tiles that only other warpgroups see. Skipping them here is safe because no PV
            // is pending; chained tiles mask them instead.
            for (; !CHAIN && j >= reach.tiles; j--) {
                k.skip(self);
                turns.take();
                turns.pass();
                v.skip(self);
            }
            k.wait_full();
            issue_qk();
            wgmma_wait<0>();
            finish_qk();
            softmax.step<true>(s, params.scale_log2);

            for (bool chained = true; chained;) {
                pack_fragment(p, s);
                for (started = false; j-- > 0; started = true) {
                    issue_both();
                    softmax.step<false>(s, params.scale_log2);
                    finish_pv();
                    pack_fragment(p, s);
                    if (softmax.moved) scale_rows(o, softmax.correction);
                }

                const Softmax<INTEGER_MAX> done = softmax;
                Queue ahead = queue;
                ahead.ring.next();
                chained = CHAIN && (work = ahead.wait()).steps;
                if (chained) {
                    begin(work);
                    issue_both();
                    softmax.step<true>(s, params.scale_log2);
                    finish_pv();
                } else {
                    pin(o), pin(p);
                    issue_pv();
                    finish_pv();
                }
                store(done);
            }
            if (CHAIN) break;
        }
    }
};

extern "C" __global__ void __launch_bounds__($(forward.threads), 1)
    fg_forward(const __grid_constant__ fg_params params) {
    run_sweep<Forward>(params);
}
