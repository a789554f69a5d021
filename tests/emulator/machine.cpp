#include "tests/emulator/machine.h"

#include <algorithm>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <cstdarg>
#include <numeric>
#include <random>

namespace emulator {
namespace {

// No multiple of a page, or the tops of all stacks would compete for a few lines of the CPU's
// cache.
constexpr size_t STACK_BYTES = (96 << 10) + 576;
constexpr int REGISTER_FILE = 65536;
constexpr int CHOICES_PER_MOOD = 64, MOST_STEPS_AT_ONCE = 4 * LANES;

std::string format_text(const char *format, va_list arguments) {
    char buffer[512];
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): both callers have started it
    vsnprintf(buffer, sizeof buffer, format, arguments);
    return buffer;
}

// Some blocks that run side by side.
class Wave {
  public:
    explicit Wave(u64 seed) : random(seed) {}
    void add_block(Kernel kernel, const Argument &argument, u32 index, const Grid &grid);
    void run();
    void switch_from(boost::context::fiber &own);
    void make_ready(Thread &thread);
    Waiters at_semaphores;

  private:
    size_t below(size_t bound) { return (random() >> 32) * bound >> 32; }
    void choose_warp();
    Thread *choose();
    std::string wait_of(size_t i) const;
    std::string describe_deadlock() const;
    void check_nothing_pending() const;

    std::mt19937_64 random;
    std::array<u32, 16> sloth{}; // by warp: it runs once in so many chances
    std::vector<Warp *> ready;   // those with a lane that can run
    size_t chosen = 0;           // of them
    size_t steps_left = 0;       // for that one
    u64 choices = 0;
    boost::context::fiber host, *suspending = nullptr; // where the fiber that switches away is kept
    std::deque<Block> blocks;
    std::deque<Thread> threads;
    std::string failure;
};

Wave *wave;

void Wave::add_block(Kernel kernel, const Argument &argument, u32 index, const Grid &grid) {
    const int count = grid.threads;
    static boost::context::pooled_fixedsize_stack stacks(STACK_BYTES);
    Block &block = blocks.emplace_back();
    block.threads = count;
    block.shared.assign(SHARED_BASE + grid.shared_bytes, POISON);
    block.chunks.resize(block.shared.size() / CHUNK + 1);
    block.warps.resize(count / LANES);
    block.groups.resize((count + GROUP_THREADS - 1) / GROUP_THREADS);
    for (Warp &warp : block.warps) warp.registers = REGISTER_FILE / count / 8 * 8;
    if (index % grid.cluster) block.cluster = blocks[blocks.size() - 2].cluster;
    for (Block *earlier : block.cluster) earlier->cluster.push_back(&block);
    block.cluster.push_back(&block);

    for (int id = 0; id < count; id++) {
        Thread &thread = threads.emplace_back();
        thread.indices = {{static_cast<u32>(id)}, {index}, {grid.blocks}, grid.cluster};
        thread.waited = !grid.programmatic;
        thread.block = &block;
        thread.fiber = {std::allocator_arg, stacks,
                        [this, kernel, &argument, &thread](boost::context::fiber &&previous) {
                            *suspending = std::move(previous);
                            try {
                                kernel(argument);
                                thread.block->exited++;
                                if (!thread.bulk_stores.empty() || !thread.committed.empty() ||
                                    !thread.uncommitted.empty()) {
                                    fault("exits before it has waited for a wgmma or a bulk store");
                                }
                            } catch (const Fault &f) {
                                failure = text("block %u, thread %d ", thread.indices.block.x,
                                               thread.id()) +
                                          f.what();
                            }
                            suspending = &thread.fiber;
                            return std::move(host);
                        }};
        thread.warp().number = id / LANES;
        make_ready(thread);
    }
}

void Wave::make_ready(Thread &thread) {
    Warp &warp = thread.warp();
    if (warp.ready.empty()) ready.push_back(&warp);
    warp.ready.push_back(&thread);
}

// Now these warps are slow and now those, so that each role gets to run far ahead of the others.
void Wave::choose_warp() {
    if (choices++ % CHOICES_PER_MOOD == 0) {
        for (size_t warp = 0; warp < sloth.size(); warp++) {
            const bool as_its_group = warp % 4 != 0 && below(4) != 0;
            sloth[warp] = as_its_group ? sloth[warp - 1] : below(3) == 0 ? 16 : 1;
        }
    }
    do chosen = below(ready.size());
    while (below(sloth[ready[chosen]->number % sloth.size()]) != 0);
    steps_left = 1 + below(MOST_STEPS_AT_ONCE);
}

template <class T> void remove_at(std::vector<T> &unordered, size_t i) {
    unordered[i] = unordered.back();
    unordered.pop_back();
}

// A warp runs for a while, its lanes in a random order, so that their stacks stay in the cache.
Thread *Wave::choose() {
    if (chosen >= ready.size() || steps_left == 0) choose_warp();
    Waiters &lanes = ready[chosen]->ready;
    const size_t i = below(lanes.size());
    Thread *thread = lanes[i];
    remove_at(lanes, i);
    steps_left--;
    if (lanes.empty()) {
        remove_at(ready, chosen);
        chosen = ready.size(); // where it returns to, if this lane completes an exchange
    }
    return thread;
}

// A lane that only waits for the rest of its warp is stuck on whatever they are.
std::string Wave::wait_of(size_t i) const {
    auto waits_for_warp = [&](size_t j) {
        const Waiters &lanes = threads[j].warp().waiters;
        return std::find(lanes.begin(), lanes.end(), &threads[j]) != lanes.end();
    };
    for (size_t j = i / LANES * LANES; waits_for_warp(i) && j / LANES == i / LANES; j++) {
        if (threads[j].fiber && !waits_for_warp(j)) i = j;
    }
    return threads[i].fiber ? (*threads[i].waiting_for)() : "";
}

std::string Wave::describe_deadlock() const {
    std::string report;
    for (size_t first = 0, end; first < threads.size(); first = end) {
        const Thread &thread = threads[first];
        const std::string what = wait_of(first);
        for (end = first + 1; end < threads.size(); end++) {
            if (threads[end].block != thread.block || wait_of(end) != what) break;
        }
        if (what.empty()) continue;
        report += text("\n  block %u, threads %d-%d: %s", thread.indices.block.x, thread.id(),
                       threads[end - 1].id(), what.c_str());
    }
    return report;
}

void Wave::check_nothing_pending() const {
    for (const Block &block : blocks) {
        for (const auto &[address, barrier] : block.mbarriers) {
            if (barrier.copies.empty()) continue;
            fault("a block exits with a load pending on the mbarrier at %u", address - SHARED_BASE);
        }
    }
}

// Threads switch straight to each other. The host gets its turn when one ends, or none can run.
void Wave::switch_from(boost::context::fiber &own) {
    boost::context::fiber &next = ready.empty() ? host : (running = choose())->fiber;
    if (&next == &own) return;
    suspending = &own;
    boost::context::fiber previous = std::move(next).resume();
    *suspending = std::move(previous);
}

void Wave::run() {
    while (!ready.empty() && failure.empty()) switch_from(host);
    if (!failure.empty()) throw Fault(failure);
    const std::string stuck = describe_deadlock();
    if (!stuck.empty()) throw Fault("deadlock:" + stuck);
    check_nothing_pending();
}

void switch_out() { wave->switch_from(self().fiber); }

} // namespace

std::string text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    std::string result = format_text(format, arguments);
    va_end(arguments);
    return result;
}

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const std::string message = format_text(format, arguments);
    va_end(arguments);
    throw Fault(message);
}

const Indices &indices() { return self().indices; }

void yield() {
    wave->make_ready(self());
    switch_out();
}

void sleep_on(Waiters &waiters, const std::function<std::string()> &what) {
    self().waiting_for = &what;
    waiters.push_back(&self());
    switch_out();
}

void wake(Waiters &waiters) {
    for (Thread *thread : waiters) wave->make_ready(*thread);
    waiters.clear();
}

Waiters &semaphore_waiters() { return wave->at_semaphores; }

void run_grid(Kernel kernel, const Argument &argument, const Grid &grid, u64 seed) {
    std::mt19937_64 random(seed);
    std::vector<u32> clusters(grid.blocks / grid.cluster);
    std::iota(clusters.begin(), clusters.end(), 0);
    std::shuffle(clusters.begin(), clusters.end(), random);
    const u32 together = std::max(PROCESSORS / grid.cluster, 1U) * grid.cluster;
    for (u32 first = 0; first < grid.blocks; first += together) {
        Wave resident(random());
        wave = &resident;
        for (u32 i = first; i < std::min(first + together, grid.blocks); i++) {
            resident.add_block(kernel, argument,
                               clusters[i / grid.cluster] * grid.cluster + i % grid.cluster, grid);
        }
        resident.run();
    }
}

} // namespace emulator
