// The emulated GPU: blocks whose threads are fibers, run one step at a time in a seeded order.
#ifndef EMULATOR_MACHINE_H
#define EMULATOR_MACHINE_H

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/emulator/primitives.h"

namespace emulator {

constexpr int LANES = 32, GROUP_THREADS = 128, PROCESSORS = 3;
constexpr u32 CHUNK = 16; // shared memory is watched in chunks of this size
constexpr unsigned char POISON = 0xff;

// Something that a GPU would punish, or might.
struct Fault : std::runtime_error {
    using std::runtime_error::runtime_error;
};
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
std::string text(const char *format, ...) __attribute__((format(printf, 1, 2)));

struct Thread;
using Waiters = std::vector<Thread *>;

// For each warpgroup of a cluster, a count of its products. Barriers carry these from thread to
// thread, so that a buffer that is released too early fails in every order of threads, not just in
// an unlucky one.
struct Progress {
    std::array<u32, 8> products{};

    void learn(const Progress &other) {
        for (size_t i = 0; i < products.size(); i++)
            products[i] = std::max(products[i], other.products[i]);
    }
    bool covers(const Progress &other) const {
        return std::equal(products.begin(), products.end(), other.products.begin(),
                          std::greater_equal<>());
    }
};

// A load that has been issued. It lands when someone waits for it.
struct Copy {
    u32 address;
    std::vector<unsigned char> bytes;
    bool ordinary = false; // by cp.async, which unlike TMA needs a fence_async
};

struct Mbarrier {
    int expected = 0, missing = 0; // arrivals
    long bytes_due = 0;            // announced, less issued
    u32 parity = 0;                // of the phase under way
    std::vector<Copy> copies;
    Progress offered, published; // by all arrivals, and by those of completed phases
    Waiters waiters;
};

struct NamedBarrier {
    int expected = 0, arrived = 0;
    Progress offered;
    Waiters waiters;
};

struct Warp {
    using Words = std::array<u32, 6>;
    std::array<std::array<Words, LANES>, 2> offers; // by the parity of the exchange
    const char *operation = nullptr;
    int arrived = 0;
    u64 exchanges = 0;
    int registers = 0;
    Waiters waiters, ready; // its lanes that wait for the others, and those that can run
    int number = 0;         // in its block
};

// One product of a warpgroup, from its first thread's issue to its last thread's wait.
struct PendingProduct {
    Product shape;
    std::vector<float> a, d;                 // 64 rows each
    std::shared_ptr<PendingProduct> earlier; // still pending when this one was added to it
    int issued = 0;
    bool computed = false;
};

struct Warpgroup {
    std::map<u64, std::shared_ptr<PendingProduct>> being_issued; // by number
    Waiters waiters;
};

struct ChunkState {
    Progress read_by;      // these products must be complete before it is written
    int readers = 0;       // pending bulk stores
    bool arriving = false; // a load is on its way
    int unfenced = 0;      // ordinary stores that no fence_async has followed
};

struct Block {
    int threads = 0;
    std::vector<unsigned char> shared; // from address 0
    std::vector<ChunkState> chunks;
    std::vector<u32> unfenced_chunks; // for which any thread's fence will do
    std::map<u32, Mbarrier> mbarriers;
    std::array<NamedBarrier, 16> named;
    std::vector<Warp> warps;
    std::vector<Warpgroup> groups;
    int spare_registers = 0;
    Waiters register_waiters;
    std::vector<Block *> cluster; // its blocks, by rank
    NamedBarrier of_cluster;      // counted in the first of them
    int exited = 0;               // threads
};

struct Thread {
    Indices indices{};
    Block *block = nullptr;
    boost::context::fiber fiber; // while it is suspended
    const std::function<std::string()> *waiting_for = nullptr;

    std::vector<u32> unfenced_chunks;
    std::vector<std::function<void()>> bulk_stores; // they happen when they are waited for
    bool writes_pending = false; // it has waited only until they had read shared memory

    std::vector<Copy> uncommitted_copies;
    std::deque<std::vector<Copy>> committed_copies;

    struct Issued {
        std::shared_ptr<PendingProduct> product;
        u32 number;
        float *d;
        const u32 *a;
        std::vector<u32> a_at_issue;
    };
    std::vector<Issued> uncommitted;
    std::deque<std::vector<Issued>> committed;
    u32 products = 0;  // that it has issued
    Progress complete; // as far as it can know
    bool fenced = false;
    bool waited = true; // for earlier kernels

    int id() const { return static_cast<int>(indices.thread.x); }
    int lane() const { return id() % LANES; }
    Warp &warp() const { return block->warps[id() / LANES]; }
};

inline Thread *running;
inline Thread &self() { return *running; }

// Lets other threads run.
void yield();

// Sleeps until `waiters` is woken. `what` describes the wait if it turns out to be a deadlock.
void sleep_on(Waiters &waiters, const std::function<std::string()> &what);
void wake(Waiters &waiters);
Waiters &semaphore_waiters(); // of all the blocks that run

// The most that a kernel can take. One that declares less reads the start of it.
struct alignas(128) Argument {
    unsigned char bytes[4096];
};
using Kernel = void (*)(Argument);

struct Grid {
    u32 blocks;
    int threads;
    u32 shared_bytes;
    u32 cluster;       // blocks in each
    bool programmatic; // it may start before the kernel ahead of it ends
};

// Runs a grid to its end, or throws a Fault.
void run_grid(Kernel kernel, const Argument &argument, const Grid &grid, u64 seed);

// Across the primitives' files:

// Every lane offers some words, and sees everyone's. `operation` must be the same in all.
const std::array<Warp::Words, LANES> &exchange(const char *operation, const Warp::Words &offer);

// Checked views of memory.
unsigned char *shared_at(u32 address, u32 bytes, u32 alignment);
unsigned char *global_at(u64 address, u64 bytes, u32 alignment);
unsigned char *settled_global_at(u64 address, u64 bytes, u32 alignment); // for a kernel's thread

// Checks that wgmma or TMA may read a chunk, which the caller then marks as being read.
ChunkState &begin_async_read(u32 chunk, const char *who);

// Issues a load, which completes `barrier` by its size.
void begin_copy(Copy copy, u32 barrier);

Mbarrier &mbarrier_at(u32 address);
void wake_if_due(Mbarrier &barrier);

// Where the byte at `address` lies under a swizzle of `span` bytes.
inline u32 swizzled(u32 address, u32 span) {
    return address ^ (address >> 7 & (span / 16 - 1)) << 4;
}

// Device memory. Its addresses are no host pointers, so a kernel's plain access crashes.
u64 allocate_global(u64 bytes);
bool free_global(u64 address);

// What cuTensorMapEncodeTiled stores.
struct TensorMap {
    static constexpr u32 MAGIC = 0x70614d54, RANK = 5;
    u32 magic, swizzle; // in bytes; 16 is none
    u64 address, extents[RANK], strides[RANK];
    u32 box[RANK];
};

} // namespace emulator

#endif
