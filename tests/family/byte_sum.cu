//% include "tile/prelude.cuh"
//% include "ptx/barrier.cuh"
//% include "ptx/tma.cuh"

constexpr int ROWS = $(tiling.n), TILE_BYTES = 128 * ROWS;

// Each block leaves the sum of a tile's bytes, and the size of its cluster.
extern "C" __global__ void sum_tiles(const __grid_constant__ fg_params params) {
    if (threadIdx.x > 0) return;
    const u32 tile = shared_base(), barrier = tile + TILE_BYTES;
    mbarrier_init(barrier, 1);
    fence_mbarrier_init();
    mbarrier_expect(barrier, TILE_BYTES);
    tma_load(tile, params.map_bytes, barrier, {0, (int)blockIdx.x * ROWS, 0, 0, 0});
    mbarrier_wait(barrier, 0);
    u32 sum = 0;
    ROLLED for (int at = 0; at < TILE_BYTES; at += 4) {
        const u32 word = load_shared1(tile + at);
        UNROLL for (int shift = 0; shift < 32; shift += 8) sum += word >> shift & 255;
    }
    store_global(params.tile_sums + 8 * blockIdx.x, sum);
    store_global(params.tile_sums + 8 * blockIdx.x + 4, (u32)__clusterSizeInBlocks());
}

// The first two words of O get the totals of both.
extern "C" __global__ void sum_all(const __grid_constant__ fg_params params) {
    if (threadIdx.x > 1) return;
    u32 total = 0;
    ROLLED for (int i = 0; i < params.tile_count; i++) {
        total += load_global<u32>(params.tile_sums + 8 * i + 4 * threadIdx.x);
    }
    store_global(params.o.address + 4 * threadIdx.x, total);
}
