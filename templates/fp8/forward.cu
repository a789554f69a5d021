// Forward attention with Hopper's FP8 products. The block and its producer are those of
// sm90/forward.cu. Each consumer warpgroup has 64 queries, and for each key tile it
//
//   1. computes S = Q K', in integers if the quantiser has made them;
//   2. turns that into weights P, as fp8/softmax.cuh describes;
//   3. computes P V, some columns at a time, and adds those to O in fp32.
//
// O, S and P V do not fit its registers at once, so these follow one another, and only the other
// warpgroups' products overlap its softmax.

//% spec.cache_dtype, spec.v_dtype = "e4m3", "e4m3" -- which the quantiser's copies are too
//% include "tile/prelude.cuh"
//% include "sm90/pipeline.cuh"
//% include "sm90/query_loop.cuh"
//% include "kv/cache.cuh"
//% include "fp8/tiles.cuh"
//% include "fp8/softmax.cuh"
//% include "fp8/repair.cuh"
//% if packs_heads then include "sm90/gather.cuh" end
//% if spec.cached then
//% include "launch/warm.cuh"
//% include "schedule/work_tile.cuh"
//% include "sm90/paged.cuh"
//% end

constexpr int BM = $(tiling.m), STAGES = $(tiling.stages), Q_STAGES = $(tiling.q_stages);
constexpr bool Q_LOADS_AHEAD = Q_STAGES > 1;
constexpr bool STREAMS = false; // a bias is read from global memory

// The kernel's shared memory and its producer.
struct Forward : QueryLoop<BM / 64, BN, BM >= 192> {
    $(forward.constants)

    using QTile = Tile<64, (QUANTIZED ? DEPTH : D_QK) / 2>;
    using KTile = KBuffer;
    using VTile = VBuffer;
    using Queue = WorkQueue<WORK_QUEUE>;
    using QPipe = Pipeline<Q_BARRIERS, Q_STAGES * GROUPS>; // each warpgroup has its own buffers
    using KPipe = Pipeline<K_BARRIERS, STAGES>;
    using VPipe = Pipeline<V_BARRIERS, STAGES>;

    DEVICE static QTile q_tile(QPipe pipe) { return QTile{shared_base() + Q_TILES}[pipe.stage()]; }
    DEVICE static KTile k_tile(KPipe pipe) {
        return KTile{{shared_base() + K_TILES}}[pipe.stage()];
    }
    DEVICE static VTile v_tile(VPipe pipe) { return VTile{shared_base() + V_TILES}[pipe.stage()]; }

    DEVICE static void init() {
        QPipe::init(1, 1);
        KPipe::init(1, GROUPS);
        VPipe::init(1, GROUPS);
    }

    static constexpr bool DYNAMIC = $(tiling.dynamic);

    //% include "sm90/forward_producer.cuh"

    DEVICE static void consume(const fg_params &params, Consumer self);
};

//% include "fp8/forward_loop.cuh"

extern "C" __global__ void __launch_bounds__($(forward.threads), 1)
    fg_forward(const __grid_constant__ fg_params params) {
    UNROLL for (u32 stage = 0; stage < STAGES; stage++) Forward::v_tile({stage}).write_ones();
    fence_async();
    run_warp_specialised<Forward>(params);
}
