//% include "tile/prelude.cuh"
//% include "sm90/pipeline.cuh"
//% include "sm90/query_loop.cuh"
//% include "aux/forward_repair.cuh"
//% if spec.cached then include "sm90/paged.cuh" end

// Forward attention on Hopper. Queries stay resident; keys and values stream past, last tile first.
constexpr int BM = $(tiling.m), BN = $(tiling.n);
constexpr int STAGES = $(tiling.stages), Q_STAGES = $(tiling.q_stages);
constexpr bool Q_IN_REGISTERS = $(tiling.q_regs); // frees Q's buffer early, and saves its reads
constexpr bool Q_FREE_EARLY = Q_IN_REGISTERS || Q_STAGES > 1;
constexpr bool PINGPONG = $(tiling.pingpong);
constexpr bool SPECULATIVE = $(tiling.hope);
constexpr bool USES_MASK_BITS = SPECULATIVE && MAPPED; // the mask, ahead of the scores
constexpr int SCORES = BN / 2;                         // a thread's, of one tile

// The further a reference may lag, the rarer is a false hope. fp16 weights end at 2^16.
constexpr int RESCALE_THRESHOLD = !SPECULATIVE          ? DEFAULT_RESCALE_THRESHOLD
                                  : SAME<Element, BF16> ? 40
                                                        : 15;

//% include "sm90/speculation.cuh"

// All but the consumers' loop.
struct ForwardBase : QueryLoop<BM / 64, BN, $(not tiling.chain) && BM >= 192> {
    $(forward.constants)
    static constexpr int DEPTH = round_up(D_QK, 16);

    using Queue = WorkQueue<WORK_QUEUE>;
    using QPipe =
        Pipeline<Q_BARRIERS, Q_STAGES * GROUPS>; // the warpgroups take its buffers in turn
    using KPipe = Pipeline<K_BARRIERS, STAGES + $(tiling.spare_k)>;
    using VPipe = Pipeline<V_BARRIERS, STAGES>;

    DEVICE static QTile q_tile(QPipe pipe) { return QTile{shared_base() + Q_TILES}[pipe.stage()]; }
    DEVICE static KTile k_tile(KPipe pipe) { return KTile{shared_base() + K_TILES}[pipe.stage()]; }
    DEVICE static VTile v_tile(VPipe pipe) { return VTile{shared_base() + V_TILES}[pipe.stage()]; }

    DEVICE static void init() {
        QPipe::init(1, 1);
        KPipe::init(1, SPECULATIVE ? 4 * GROUPS : GROUPS);
        VPipe::init(1, GROUPS);
    }

    DEVICE static void place(const fg_params &params, Position at, Work &work) {
        QueryLoop::place(params, at, work);
        if (overruns(params, work.batch)) work.steps = 0;
    }

    DEVICE static void clear(const fg_params &params, Slice slice, int first, int count) {
        float lse = -INF;
        close_row(params, slice.head, lse);
        clear_results(params, slice, first, count, overruns(params, slice.batch) ? QUIET_NAN : lse);
    }

    DEVICE static void clear_all_padding(const fg_params &params) { clear_result_padding(params); }

    DEVICE static void load_q(const fg_params &params, const Work &work, QPipe &q) {
        ROLLED for (int group = 0; group < GROUPS; group++) {
            q.acquire_for_tma(QTile::BYTES);
            q_tile(q).load(params.map_q, q.full(), {work.batch, work.head, work.queries},
                           work.row + 64 * group);
            q.next();
        }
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
        QPipe q;
        KPipe k;
        VPipe v;
        for (Work work; (work = queue.take()).steps;) {
            if (warp == 2) {
                prefetch_q(params, work);
                load_q(params, work, q);
                continue;
            }
            const Slice keys = {work.batch, (int)((u32)work.head / params.group), work.keys};
            VisibleTileIterator iterator{work.end};
            ROLLED for (int j = work.steps - 1; j >= 0; j--) {
                if (warp == 0 && j == min(work.steps - 1, 2)) Queue::ask_for_more();
                const Step step = next_step(params, work, iterator, j);
                if (warp == 0)
                    load_pages<true>(k_tile(k), k, params.cache, params.cache.k, params.map_k, keys,
                                     step);
                if (warp != 0)
                    load_pages<false>(v_tile(v), v, params.cache, params.cache.v, params.map_v,
                                      keys, step);
            }
        }
    }
    //% else
    // The loader. K runs one tile ahead of V, from one work tile into the next too.
    DEVICE static void load(const fg_params &params, int) {
        Queue queue;
        QPipe q;
        KPipe k;
        VPipe v;
        Slice owed_slice = {};
        int owed_row = -1;
        auto load_owed_v = [&] {
            if (owed_row < 0) return;
            v.acquire_for_tma(VTile::BYTES);
            v_tile(v).load(params.map_v, v.full(), owed_slice, owed_row);
            v.next();
        };

        for (Work work; (work = queue.take()).steps;) {
            const Slice keys = {work.batch, (int)((u32)work.head / params.group), work.keys};
            prefetch_q(params, work);
            if (Q_FREE_EARLY) load_q(params, work, q);
            VisibleTileIterator iterator{work.end};
            ROLLED for (int j = work.steps - 1; j >= 0; j--) {
                if (j == min(work.steps - 1, 2)) Queue::ask_for_more();
                const Step step = next_step(params, work, iterator, j);
                k.acquire_for_tma(KTile::BYTES, step);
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

    // Waits for a work tile's queries, and moves them to registers if that is where they live.
    DEVICE static void take_q(const fg_params &params, QPipe q, u32 (&fragment)[DEPTH / 4],
                              Consumer self) {
        const QTile tile = q_tile(q);
        q.wait_full();
        if (params.q_factor != 1) rescale_q(tile, params.q_factor, self);
        UNROLL for (int i = 0; Q_IN_REGISTERS && i < DEPTH / 16; i++) {
            const Words4 x = load_matrices(tile.matrix_row(self.warp_row, i));
            UNROLL for (int c = 0; c < 4; c++) fragment[4 * i + c] = x.word[c];
        }
    }

    DEVICE static void store(const fg_params &params, const Work &work, float (&o)[D_V / 2],
                             const RowSums &rows, Consumer self) {
        const Slice slice = {work.batch, work.head, work.queries};
        const int first = work.row + 64 * self.group + self.warp_row;
        float lse[2];
        const ClosedRows closed = close_rows(params, work.head, rows, o, lse);
        Out().store(params.o, params.map_out[0], slice, first, o, closed.factor, self);
        const int r = lane_id() % 4, row = first + own_row(r);
        if (params.lse.address && r < 2 && slice.has(row)) {
            store_global(slice.address(params.lse, row), r ? lse[1] : lse[0]);
        }
        if (closed.any_spoilt()) {
            if (lane_id() == 0) bulk_wait();
            repair_values(params, o, 0, Site<false>::at(work.place(params, work.head), first, 0),
                          closed);
        }
    }

    DEVICE static void issue_qk(float (&s)[SCORES], QPipe q, const u32 (&q_fragment)[DEPTH / 4],
                                KPipe k, Consumer self) {
        wgmma_fence();
        //% if tiling.q_regs then
        wgmma(s, q_fragment, k_tile(k).along());
        //% else
        wgmma(Depth<DEPTH>(), s, q_tile(q).along(), k_tile(k).along());
        //% end
        wgmma_commit();
    }

    DEVICE static void issue_pv(float (&o)[D_V / 2], const u32 (&p)[BN / 4], VPipe v, bool keep) {
        v.wait_full();
        wgmma_fence();
        wgmma_add(o, p, v_tile(v).down(), keep);
        wgmma_commit();
    }

    DEVICE static void release_q(QPipe &q, Consumer self) { q.release(self.leader, GROUPS); }

    // A hopeful warp may read K again on its own, so each says when it is done.
    DEVICE static void release_k(KPipe &k, Consumer self) {
        k.release(SPECULATIVE ? lane_id() == 0 : self.leader);
    }

    // For key tiles that only other warpgroups see.
    DEVICE static void skip_tile(KPipe &k, VPipe &v, PingPongBarrier<GROUPS, PINGPONG> pingpong,
                                 Consumer self) {
        k.wait_full();
        self.sync_group();
        release_k(k, self);
        pingpong.wait();
        pingpong.arrive();
        v.skip(self);
    }

    // Q and K must still be there.
    DEVICE static void recompute_qk(float (&s)[SCORES], QPipe q, const u32 (&q_fragment)[DEPTH / 4],
                                    KPipe k, Consumer self) {
        auto left = [&](int step) {
            if (!Q_IN_REGISTERS) return load_matrices(q_tile(q).matrix_row(self.warp_row, step));
            Words4 x = {};
            UNROLL for (int i = 0; i < DEPTH / 4; i++) x.word[i % 4] =
                i / 4 == step ? q_fragment[i] : x.word[i % 4];
            return x;
        };
        warp_qk(s, left, k_tile(k));
    }
};

//% include "sm90/forward_loop.cuh"

extern "C" __global__ void __launch_bounds__($(forward.threads), 1)
    fg_forward(const __grid_constant__ fg_params params) {
    run_warp_specialised<Forward>(params);
}
