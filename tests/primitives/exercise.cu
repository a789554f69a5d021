//% include "tile/prelude.cuh"
//% include "ptx/mma.cuh"
//% include "ptx/semaphore.cuh"
//% include "sm90/pipeline.cuh"
//% include "writer.cuh"

// Uses each primitive of the Hopper kernels once, and writes what it gave to a section of its
// own. Inputs are small whole numbers, so that all sums are exact in any order.
// Q, K and V have 50 rows of 72 columns, so their tiles reach past both ends.
enum Section {
    CONVERSIONS,
    WARP,
    TMA_LOAD,
    BULK_LOAD,
    LDMATRIX,
    STMATRIX,
    MMA_SYNC,
    WGMMA_SHARED,
    WGMMA_TRANSPOSED,
    WGMMA_REGISTERS,
    WGMMA_ACCUMULATE,
    BARRIERS,
    BULK_ADD,
    APPROXIMATIONS
};
constexpr u32 Q_AT = 0, K_AT = 16384, V_AT = 32768, SCRATCH = 49152, BARRIER = 57344;
using Input = Tile<64, D_QK>;

DEVICE void arithmetic(const fg_params &params, u32 t) {
    Writer exact(params, CONVERSIONS), approximate(params, APPROXIMATIONS);
    ROLLED for (u32 i = 0; i < 16; i++) {
        // Every exponent, with ties and their neighbours in both formats.
        const u32 tail =
            i % 2 ? 0x8000 << i / 2 % 2 | (i & 4) << 14 : 0x1000 << i / 2 % 2 | (i & 4) << 11;
        const float x = as_float(min(2 * t + i % 2, 254u) << 23 | (tail + i / 8));
        const float y = as_float((t * 2654435761u + i * 40503) % 0x0f000000 + 0xb8000000);
        exact(pack_pair(x, y));
        exact(multiply_pairs(pack_pair(y, -3),
                             pack_pair(as_float((100 + 3 * i) << 23), i % 3 - 1.0f)));
        exact(as_bits(rounded_product(y, y) - 1));
    }
    const float x = (int)t * 0.37f + 0.01f;
    const float results[] = {
        x, fast_exp2(-x), fast_log2(x), fast_reciprocal(x), fast_exp2(-127 - x), fast_exp2(-INF)};
    approximate(results);
}

DEVICE void warp(const fg_params &params, u32 t) {
    Writer out(params, WARP);
    out(shuffle(t * t, (t * 7 + 3) % 32));
    out(shuffle_xor(t * t, 5));
    out(shuffle_up(t * t, 4));
    out(vote_any(t == 70));
    out(vote_first(t % 45 == 44));
    out(transpose_matrix(t * 2654435761u));
}

DEVICE void matrices(const fg_params &params, u32 t, Input q, Input k, Input v) {
    const int row = t / 32 * 16;
    Writer loaded(params, LDMATRIX), stored(params, STMATRIX);
    u32 a[16];
    UNROLL for (int step = 0; step < 4; step++) {
        const Words4 x = load_matrices(q.matrix_row(row, step));
        UNROLL for (int i = 0; i < 4; i++) a[4 * step + i] = x.word[i];
        loaded(x);
    }
    store_matrices(shared_base() + SCRATCH + t * 16, {{a[0], a[5], a[10], a[15]}});
    sync_warp();
    stored(load_shared4(shared_base() + SCRATCH + t * 16));
    stored(load_shared1(shared_base() + SCRATCH + (t ^ 1) * 16 + 4));

    float small[4] = {1, 2, 3, 4};
    const u32 left[4] = {a[0], a[1], a[2], a[3]}, right[2] = {a[4], a[9]};
    mma_sync(small, left, right);
    Writer(params, MMA_SYNC)(small);

    float s[32], transposed[36], from_registers[32], sum[36];
    UNROLL for (int i = 0; i < 36; i++) sum[i] = i;
    pin(sum), pin(a);
    wgmma_fence();
    wgmma(Depth<80>(), s, q.along(), k.along());
    wgmma_commit();
    wgmma(Depth<64>(), transposed, k.down(), v.down());
    wgmma(from_registers, a, k.along());
    wgmma_add(sum, a, v.down(), params.batch > 0);
    wgmma_commit();
    wgmma_wait<1>();
    pin(s);
    Writer(params, WGMMA_SHARED)(s);
    wgmma_wait<0>();
    pin(transposed), pin(from_registers), pin(sum), pin(a);
    Writer(params, WGMMA_TRANSPOSED)(transposed);
    Writer(params, WGMMA_REGISTERS)(from_registers);
    Writer(params, WGMMA_ACCUMULATE)(sum);
}

DEVICE void copies(const fg_params &params, u32 t, Input q, u32 barrier) {
    Writer tile(params, TMA_LOAD);
    ROLLED for (u32 at = t * 16; at < Input::BYTES; at += 128 * 16)
        tile(load_shared4(q.address + at));

    // The test has put zeros in this section. Add to them twice.
    const u32 scratch = shared_base() + SCRATCH + 4096;
    const u64 sums = params.lse.address + BULK_ADD * SECTION_BYTES;
    store_shared4(scratch + t * 16, {{as_bits(t), as_bits(1), as_bits(-2.0f * t), as_bits(0.5f)}});
    fence_async();
    named_sync(2, 128);
    if (t < 32 && elected()) {
        bulk_add(sums, scratch, 2048);
        bulk_add(sums + 512, scratch, 1024);
        tma_store(params.map_out[0], q.address, {0, 40, 0, 0, 0});        // clipped below
        tma_store(params.map_out[0], q.address + 2048, {64, 0, 0, 0, 0}); // and on the right
        bulk_wait_read();
        bulk_wait();
        semaphore_signal(sums + 8192);
        mbarrier_expect(barrier, 2048);
        bulk_load(scratch, sums + 16384, 1024, barrier);
        bulk_load_once(scratch + 1024, sums + 16384 + 1024, 1024, barrier);
    }
    if (t == 32) { // in its turn, another warp overwrites some of those sums
        semaphore_wait(sums + 8192, 1);
        bulk_store(sums + 1024, q.address + 1024, 256);
        bulk_wait();
    }
    mbarrier_wait(barrier, 1);
    Writer(params, BULK_LOAD)(load_shared4(scratch + t * 16));
    store_global_once(params.lse.address + BULK_LOAD * SECTION_BYTES + 8192 + t * 16,
                      {{t, 1, 2, 3}});
}

extern "C" __global__ void __launch_bounds__(384, 1)
    exercise(const __grid_constant__ fg_params params) {
    wait_for_earlier_kernels();
    const u32 t = threadIdx.x % 128, full = shared_base() + BARRIER, fresh = full + 8,
              handover = full + 16;
    const Input q{shared_base() + Q_AT}, k{shared_base() + K_AT}, v{shared_base() + V_AT};
    const int group = shuffle(threadIdx.x / 128, 0);
    if (threadIdx.x == 0) mbarrier_init(full, 1), mbarrier_init(fresh, 128), fence_mbarrier_init();
    sync_block();

    if (group == 0) {
        shrink_registers<40>();
        if (t == 0) {
            const Slice slice = {0, 0, {0, params.queries.rows}};
            Input::prefetch(params.map_v, slice, 0);
            mbarrier_expect(full, 3 * Input::BYTES);
            q.load(params.map_q, full, slice, -3);
            UNROLL for (int box = 0; box < 2; box++)
                tma_load_once(k.address + box * k.BOX_BYTES, params.map_k, full, {64 * box});
            v.load(params.map_v, full, slice, 5);
        }
        sync_warp();
        store_shared4(handover + t * 16, {{t, 2 * t, 3 * t, 4 * t}});
        named_arrive(1, 256);
        mbarrier_wait(fresh, 1); // passes at once
        named_arrive(3, 256);
    } else {
        grow_registers<232>();
        if (group == 1) {
            mbarrier_wait(full, 0);
            named_sync(2, 128);
            arithmetic(params, t);
            warp(params, t);
            matrices(params, t, q, k, v);
            copies(params, t, q, full);
        } else {
            Writer out(params, BARRIERS);
            const u64 counter = params.lse.address + APPROXIMATIONS * SECTION_BYTES + 8192; // is 0
            named_sync(1, 256);
            out(load_shared4(handover + (127 - t) * 16));
            named_sync(3, 256);
            const u32 tally = handover + 16 * 5; // thread 5 has left 5 and 10 there
            named_sync(4, 128);
            const u32 before = add_shared(tally, t);
            max_shared(tally + 4, 200 - t);
            count_up(counter);
            mbarrier_arrive(fresh);
            mbarrier_wait(fresh, 0);
            out(t == 0 ? count_up(counter) : 0);
            out(before + t <= load_shared1(tally));
            out(load_shared4(tally));
        }
    }
}
