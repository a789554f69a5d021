//% include "tile/prelude.cuh"
//% include "ptx/barrier.cuh"
//% include "ptx/copy.cuh"
//% include "ptx/launch.cuh"
//% include "ptx/mma.cuh"
//% if decode.tma then include "ptx/tma.cuh" end
//% include "aux/combine.cuh"
//% include "kv/cache.cuh"
//% include "schedule/scan.cuh"
//% if decode.skips_bias then include "variant/streamed.cuh" end

// Attention for a few queries against a KV cache, which is bound by memory on every GPU. It is
// Flash-Decoding with a stream-K schedule: fg_decode computes splits of the keys, and
// fg_decode_combine reduces those that are not a whole work tile.
namespace decode {

constexpr int ROWS = $(decode.m), KEYS = $(decode.n), STAGES = $(decode.stages);
constexpr int WARPS_Q = ROWS / 16, WARPS_KV = $(decode.warps) / WARPS_Q;
constexpr int TILE_KEYS = WARPS_KV * KEYS;
constexpr bool BY_TMA = $(decode.tma);

// A block's warps form a grid of WARPS_Q by WARPS_KV. Each takes 16 rows, and KEYS keys of every
// key tile. Those that take the same keys have a pipeline of their own, so the whole block
// synchronises only at the end of a split.
struct Warp {
    int kv, q;

    DEVICE void sync_pipeline() const {
        if (WARPS_Q == 1) sync_warp();
        if (WARPS_Q > 1) named_sync(1 + kv, 32 * WARPS_Q);
    }
};

//% include "decode/stream_k.cuh"
//% include "decode/stage.cuh"
//% if decode.tma then include "decode/boxes.cuh" end
//% if variant.mapped then include "decode/scan.cuh" end
//% include "decode/producer.cuh"
//% include "decode/rows.cuh"
//% include "decode/queries.cuh"
//% include "decode/combine.cuh"
//% include "decode/epilogue.cuh"

// Finds the block's range and returns its length. That takes over a microsecond, in which memory
// would idle. So with programmatic dependent launch, a small batch is scheduled while the previous
// kernel may still run, and again only if that kernel turns out to have changed a length.
DEVICE u64 prologue(const fg_params &params, WorkIterator &work, Producer &producer,
                    Queries &queries, Warp warp) {
    bool waited = !$(decode.ahead) || INVARIANT || MASKED || params.batch > 32;
    if (waited) wait_for_earlier_kernels();
    ROLLED for (Sizes sizes = Sizes::of<true>(params, lane_id());; waited = true) {
        const u64 range_length = work.start(params, sizes);
        const Sizes assumed = sizes;
        if (!waited) {
            wait_for_earlier_kernels();
            sizes = Sizes::of<true>(params, lane_id());
        }
        if (work.valid) {
            producer.start(params, work, warp);
            if (Queries::IN_REGISTERS) queries.load(params, work, warp);
        }
        if (!vote_any(sizes.differ(assumed))) return range_length;
    }
}

// An additive mask is 0 in a tile that is wholly `visible`, so it is not read there. Those loads
// would wait behind the next stage's copies.
DEVICE void rescore(const fg_params &params, const Site<false> &site, float (&s)[KEYS / 2],
                    bool visible) {
    //% if decode.skips_bias then
    if (visible) {
        float slope;
        UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] =
            streamed_score<false>(params, site.place[row_of(i)], site.row[row_of(i)], site.column,
                                  0, column_of(i), s[i], slope, {});
        return site.spoil_strays(params, s);
    }
    //% end
    site.rescore(params, s);
}

// The outer loop takes a split, and the inner one a key tile. The producer's copies run on into the
// next split while this one ends.
DEVICE void main_loop(const fg_params &params) {
    const int index = shuffle(threadIdx.x / 32, 0);
    const Warp warp = {index / WARPS_Q, index % WARPS_Q};
    const float scale = binary_scale(params);
    WorkIterator work;
    Producer producer;
    Queries queries;
    if constexpr (BY_TMA) Boxes::init();
    // No work tile is as long as this bound, so a longer range would give the same splits.
    const u32 range_length = min(prologue(params, work, producer, queries, warp), (u64)1 << 31);
    ROLLED for (int stage = 0; work.valid && stage < STAGES; stage++)
        producer.load_next(params, stage, warp);
    //% if variant.mapped then
    if (work.valid) producer.scan.catch_up(params, work, warp);
    //% end
    if (threadIdx.x == 0) SplitHeader{}.write(Partial(params, 2 * blockIdx.x + 1));
    if (index == 0) clear_result_padding(params);

    bool spoilt = false;
    for (int stage = 0, phase = 0; work.valid;) {
        if (!Queries::IN_REGISTERS) queries.load(params, work, warp);
        queries.prepare(params, warp);
        const TileMask mask(params, work);
        const int first_tile = work.key_tile;
        Softmax<> softmax;
        softmax.rows.reset();
        float o[8 * GROUPS] = {};

        for (bool last = false; !last; stage = stage + 1 == STAGES ? 0 : stage + 1) {
            const int key = work.first_key(warp);
            Verdict visible = MAPPED ? Verdict() : mask.judge(params, work, key);
            copy_wait<STAGES - 1>();
            if constexpr (BY_TMA) mbarrier_wait(Boxes::barrier(warp.kv, stage), phase);
            phase ^= stage + 1 == STAGES;
            warp.sync_pipeline();
            //% if variant.mapped then
            visible = MaskScan::verdict(warp.kv, stage);
            //% end
            if (visible.some && queries.count > 0) {
                // S = Q K^T, then the variant's score function and the mask.
                float s[KEYS / 2];
                u32 p[KEYS / 4];
                Stage::of(warp.kv, stage).multiply_keys(s, queries);
                if (Queries::FACTORED) scale_rows(s, queries.factor);
                queries.site.column = key + first_column();
                rescore(params, queries.site, s, visible.all);
                if (!visible.all) queries.site.hide(params, s, -INF);

                // The online softmax, then O += P V.
                softmax.update_max<0, KEYS / 2, false>(s, scale);
                softmax.exponentiate<0, KEYS / 2>(s, scale);
                if (softmax.moved) scale_rows(o, softmax.correction);
                pack_fragment<ProductV>(p, s);
                Stage::of(warp.kv, stage).add_values(o, p);
            }
            warp.sync_pipeline();

            last = work.ends_split();
            if (last) {
                const WorkIterator done = work;
                const int count = queries.count;
                work.next(params);
                // Where registers have room, the next queries arrive during the epilogue.
                if (Queries::IN_REGISTERS && !FP32_ENDS && work.valid)
                    queries.load(params, work, warp);
                const int rest = done.request.key_tiles - 1 - done.key_tile;
                const Partial partial(params, 2 * blockIdx.x + (first_tile == 0));
                // A work tile's first split tells the combine kernel how many there are.
                if (first_tile == 0 && rest > 0 && threadIdx.x == 0) {
                    const int splits = 2 + (rest - 1u) / range_length;
                    SplitHeader{splits, done.request.number, done.head, done.row,
                                done.request.queries}
                        .write(partial);
                }
                spoilt |= epilogue(params, done, o, softmax.rows, count,
                                   first_tile == 0 && rest == 0, partial, stage, warp);
            } else {
                work.next_in_split();
            }
            producer.load_next(params, stage, warp);
        }
        if (!Queries::IN_REGISTERS || !FP32_ENDS) continue;
        if (!work.valid) break;
        queries.load(params, work, warp);
    }
    if (__builtin_expect(vote_any(spoilt), 0))
        repair_range(params, 16 * warp.q, 16 * warp.kv, 16 * WARPS_KV);
}

} // namespace decode

extern "C" __global__ void __launch_bounds__(32 * $(decode.warps), $(decode.blocks))
    fg_decode(const __grid_constant__ fg_params params) {
    let_later_kernels_start();
    decode::main_loop(params);
}

extern "C" __global__ void __launch_bounds__($(decode.combine_threads), 1)
    fg_decode_combine(const __grid_constant__ fg_params params) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    decode::combine(params);
    spoil_overruns<$(decode.combine_threads)>(params);
}
