// Ahead of a forward kernel without a KV cache: writes V's transposed tiles to the workspace, and
// with the quantiser Q, K and all scales too. A block takes one tile of one head of one tensor.
//% include "fp8/tiles.cuh"
//% include "schedule/query_tiles.cuh"

constexpr u32 PREPARE_THREADS = $(prepare_threads);

//% if spec.quantize then include "fp8/quantize.cuh" end

namespace preparing {

using Transposed = Tile<V_WIDTH, BN / 2>;
constexpr u32 TRANSPOSED = VRows::BYTES, SCRATCH = TRANSPOSED + Transposed::BYTES;

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * BOX_ROW_BYTES + 16 * (chunk ^ row % 8); }

// Keys past the sequence become zeros.
DEVICE void write_v(const fg_params &params, Slice keys, int first) {
    constexpr u32 STRIPS = V_WIDTH / 16, TURNS = (BN * STRIPS - 1) / PREPARE_THREADS + 1;
    const VRows rows{shared_base()};
    const Transposed transposed{shared_base() + TRANSPOSED};
    //% if spec.quantize then
    const float factor = choose_v_scale(params, keys, first, shared_base() + SCRATCH);
    //% end
    Words4 strips[TURNS];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        const u32 i = turn * PREPARE_THREADS + threadIdx.x;
        const u64 row = i < BN * STRIPS ? keys.find(params.v, first + i / STRIPS) : 0;
        //% if spec.quantize then
        strips[turn] = Strip::load<D_V>(row, i % STRIPS * 16).to_e4m3(factor);
        //% else
        strips[turn] = row ? load_global<Words4>(row + i % STRIPS * 16) : Words4{};
        //% end
    }
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        const u32 i = turn * PREPARE_THREADS + threadIdx.x, strip = i % STRIPS;
        const u32 at = rows.address + strip / 8 * rows.BOX_BYTES + swizzled(i / STRIPS, strip % 8);
        if (i < BN * STRIPS) store_shared4(at, strips[turn]);
    }
    sync_block();
    transpose_v(rows, transposed, threadIdx.x / 32, PREPARE_THREADS / 32);
    sync_block();
    const u64 tiles = SequenceTile<BN, true>::count(params, params.batch);
    const u64 to =
        params.v_tiles + (keys.head * tiles + tile_number(keys, first)) * Transposed::BYTES;
    UNROLL for (u32 base = 0; base < Transposed::BYTES / 16; base += PREPARE_THREADS) {
        const u32 i = base + threadIdx.x, key = i / (8 * V_WIDTH) * 128 + i % 8 * 16;
        if (key < BN)
            store_global(to + 16 * i, load_shared4(transposed.address + swizzled(i / 8, i % 8)));
    }
}

// Calls write(slice, first) for the tile that `index` stands for. Heads vary fastest, as they
// mostly do in memory.
template <bool OF_KEYS, class Write>
DEVICE void with_tile(const fg_params &params, u32 index, Write write) {
    const u32 heads = SequenceTile<BN, OF_KEYS>::side(params).heads;
    const SequenceTile<BN, OF_KEYS> tile(params, index / heads);
    if (tile.has(0)) write(Slice{tile.batch, (int)(index % heads), tile.span}, (int)tile.first);
}

// Where offsets are out of order, tiles cannot be found by their numbers. All rows then become NaN.
DEVICE void check_offsets(const fg_params &params) {
    bool any = false;
    ROLLED for (int i = lane_id(); i < params.batch; i += 32) any |= overruns(params, i);
    any = vote_any(any);
    if (lane_id() == 0) store_global<u32>(params.disordered, any);
}

DEVICE void run(const fg_params &params) {
    if (PACKED && blockIdx.x == 0 && threadIdx.x < 32) check_offsets(params);
    const u32 each = SequenceTile<BN, true>::count(params, params.batch) * params.keys.heads;
    if (blockIdx.x < each) {
        return with_tile<true>(params, blockIdx.x,
                               [&](Slice keys, int first) { write_v(params, keys, first); });
    }
    //% if spec.quantize then
    if (blockIdx.x < 2 * each) {
        return with_tile<true>(params, blockIdx.x - each,
                               [&](Slice keys, int first) { quantize_k(params, keys, first); });
    }
    with_tile<false>(params, blockIdx.x - 2 * each,
                     [&](Slice queries, int first) { quantize_q(params, queries, first); });
    //% end
}

} // namespace preparing

extern "C" __global__ void __launch_bounds__(PREPARE_THREADS, 2)
    fg_prepare(const __grid_constant__ fg_params params) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    preparing::run(params);
}
