// Forward attention on Hopper, warp-specialised as in FlashAttention-3. A persistent block keeps a
// tile of queries resident, while its producer streams K and V past them by TMA, last tile first.
// Each consumer warpgroup has 64 of the queries, and for each key tile it
//
//   1. issues S = Q K' for this tile, and O += P V for the tile before;
//   2. waits for S, and computes P = exp(S - max) while PV runs;
//   3. waits for O, releases V, and rescales O if the max has moved.
//
// With hope=1 the softmax is speculative: it keeps the old max, and checks the row sums afterwards.
// That is ForwardLoop::inner_loop, from sm90/forward_loop.cuh. The other tiles, such as the first
// and those that the causal mask cuts, take the general step of ForwardLoop::run.

//% include "tile/prelude.cuh"
//% include "sm90/pipeline.cuh"
//% include "sm90/query_loop.cuh"
//% include "aux/forward_repair.cuh"
//% if spec.cached then include "sm90/paged.cuh" end

constexpr int BM = $(tiling.m), BN = $(tiling.n);
constexpr int STAGES = $(tiling.stages), Q_STAGES = $(tiling.q_stages);
constexpr bool Q_IN_REGISTERS = $(tiling.q_regs); // frees Q's buffer at once, and saves its reads
constexpr bool Q_LOADS_AHEAD = Q_IN_REGISTERS || Q_STAGES > 1;
constexpr bool PINGPONG = $(tiling.pingpong), SPECULATIVE = $(tiling.hope);
constexpr bool CHAIN = $(tiling.chain); // a last PV goes out with the next work tile's first QK
constexpr bool INTEGER_MAX = $(tiling.imax);

// A thread's scores of one tile, and how many of them it exponentiates before it waits for PV.
constexpr int SCORES = BN / 2;
constexpr int OVERLAPPED = BN * $(tiling.split) < 32 ? 4 : BN * $(tiling.split) / 32 * 4;

// The higher the threshold, the less often speculation fails. fp16 weights end at 2^16.
constexpr int RESCALE_THRESHOLD = !SPECULATIVE          ? DEFAULT_RESCALE_THRESHOLD
                                  : SAME<Element, BF16> ? 40
                                                        : 15;

// The kernel's shared memory and its producer.
struct Forward : QueryLoop<BM / 64, BN, !CHAIN && BM >= 192> {
    $(forward.constants)
    static constexpr int DEPTH = round_up(D_QK, 16);

    using Queue = WorkQueue<WORK_QUEUE>;
    using QPipe = Pipeline<Q_BARRIERS, Q_STAGES * GROUPS>; // each warpgroup has its own buffers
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
        ROLLED for (int group = 0; !Q_LOADS_AHEAD && group < GROUPS; group++) {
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
            if (Q_LOADS_AHEAD) load_q(params, work, q);
            VisibleTileIterator iterator{work.end};
            ROLLED for (int j = work.steps - 1; j >= 0; j--) {
                if (j == min(work.steps - 1, 2)) Queue::ask_for_more();
                const Step step = next_step(params, work, iterator, j);
                k.acquire_for_tma(KTile::BYTES, step);
                k_tile(k).load(params.map_k, k.full(), keys, step.tile * BN);
                k.next();
                load_owed_v();
                owed_slice = keys, owed_row = step.tile * BN;
                if (!Q_LOADS_AHEAD && j == work.steps - 1) load_q(params, work, q);
            }
        }
        load_owed_v();
    }
    //% end

    DEVICE static void consume(const fg_params &params, Consumer self);
};

//% include "sm90/forward_loop.cuh"

extern "C" __global__ void __launch_bounds__($(forward.threads), 1)
    fg_forward(const __grid_constant__ fg_params params) {
    run_warp_specialised<Forward>(params);
}
