// What kernels call in the emulator library. This includes nothing, so that kernels compile
// quickly.
#ifndef EMULATOR_PRIMITIVES_H
#define EMULATOR_PRIMITIVES_H

#pragma GCC visibility push(default)
namespace emulator {

using u32 = unsigned int;
using u64 = unsigned long long;

struct Index {
    u32 x;
};
struct Indices {
    Index thread, block, grid;
    u32 cluster; // blocks in each
};
const Indices &indices();

// numbers.cpp
u32 encode(bool bf16, float x);
float decode(bool bf16, u32 bits);
u32 encode_e4m3(float x);

// warp.cpp
u32 shuffle(u32 x, int lane);
u32 ballot(bool x);
void sync_warp();
void load_matrices(u32 row_address, u32 *words);
void load_matrices_transposed(u32 row_address, u32 *words);
void store_matrices(u32 row_address, const u32 *words);
void mma_sync(bool bf16, float *d, const u32 *a, const u32 *b);

// memory.cpp
constexpr u32 SHARED_BASE = 1024;
void load_shared(u32 address, void *to, u32 bytes);
void store_shared(u32 address, const void *from, u32 bytes);
void load_global(u64 address, void *to, u32 bytes);
void store_global(u64 address, const void *from, u32 bytes);
u64 count_up(u64 address);
int peek_global(u64 address);
void wait_for_earlier_kernels();
void add_global(u64 address, float x);
void fence_async();
void copy_async(u32 to, u64 from, bool present);
void copy_arrive(u32 barrier);
void leave_fence_to_reader();
void copy_commit();
void copy_wait(int pending);

// barrier.cpp
void sync_block();
void named_barrier(int id, int threads, bool wait);
void mbarrier_init(u32 barrier, int arrivals);
void mbarrier_arrive(u32 barrier, u32 bytes);
void mbarrier_wait(u32 barrier, u32 parity);
void set_registers(int count, bool grow);

// tma.cpp
void tma_load(u32 to, const void *opaque, u32 barrier, const int *coordinates);
void tma_store(const void *opaque, u32 from, const int *coordinates);
void tma_prefetch(const void *map);
void bulk_load(u32 to, u64 from, u32 bytes, u32 barrier);
void bulk_add(u64 to, u32 from, u32 bytes);
void bulk_store(u64 to, u32 from, u32 bytes);
void bulk_wait_read();
void bulk_wait();
void semaphore_wait(u64 address, u32 count);
void semaphore_signal(u64 address);

// cluster.cpp
void sync_cluster();
void mbarrier_arrive_in(u32 rank, u32 barrier);
void tma_multicast(u32 to, const void *opaque, u32 barrier, const int *coordinates, u32 blocks);

// wgmma.cpp
constexpr int MOST_STEPS = 16;
struct Descriptors {
    u64 of_step[MOST_STEPS];
    bool transposed;
};
struct Product {
    bool bf16, keep;
    int n, steps;
    void *d;
    const u32 *a_registers; // null: a is in shared memory
    Descriptors a, b;
    enum { NONE, E4M3, S8 } bytes = NONE; // a step has 32 of those; with S8, d holds integers
};
void wgmma_fence();
void wgmma_issue(const Product &product);
void wgmma_commit();
void wgmma_wait(int pending);

} // namespace emulator
#pragma GCC visibility pop

#endif
