// Warpgroup products. From issue to wait, the accumulators hold poison and the operands' shared
// memory counts as being read. The operands are read, and the result appears, only at the wait.
#include <algorithm>
#include <cstring>
#include <utility>

#include "flashgen/flashgen.h"
#include "tests/emulator/e4m3_products.h"
#include "tests/emulator/machine.h"

extern "C" {
#include "autotune/reference/numbers.h"
}

namespace emulator {
namespace {

constexpr int M = 64, MOST_N = 256, STEP = 16, PER_CHUNK = 8;

// Calls visit(address, index, stride) for each chunk of an operand that has `width` rows of A or
// columns of B. Its elements are index, index + stride, ... of a [k][width] array.
template <class Visit>
void for_each_chunk(const Descriptors &operand, int steps, int width, Visit visit) {
    for (int step = 0; step < steps; step++) {
        const u64 descriptor = operand.of_step[step];
        auto field = [&](int bit) { return static_cast<u32>(descriptor >> bit & 0x3fff) << 4; };
        const u32 start = field(0), leading = field(16), stride = field(32),
                  mode = descriptor >> 62;
        if (mode == 0 || (descriptor & 0x3fffc000c000c000)) {
            fault("passes the descriptor %#llx, which has no swizzle or stray bits", descriptor);
        }
        const u32 span = 256 >> mode, per_span = span / 2;
        const u32 x_step = operand.transposed ? PER_CHUNK : 1, k_step = PER_CHUNK / x_step;
        for (u32 k = 0; k < STEP; k += k_step) {
            for (u32 x = 0; x < static_cast<u32>(width); x += x_step) {
                const u32 offset = operand.transposed ? x / per_span * leading + x % per_span * 2 +
                                                            k / 8 * stride + k % 8 * span
                                                      : x / 8 * stride + x % 8 * span + 2 * k;
                visit(swizzled(start + offset, span), (step * STEP + k) * width + x,
                      operand.transposed ? 1 : width);
            }
        }
    }
}

const float *values_of(const Product &shape) {
    if (shape.bytes) return fg_decoding_table(FG_DTYPE_E4M3);
    return fg_decoding_table(shape.bf16 ? FG_DTYPE_BF16 : FG_DTYPE_F16);
}

template <class Number>
void read_operand(const Product &shape, const Descriptors &operand, int width, Number *to) {
    const float *values = values_of(shape);
    for_each_chunk(operand, shape.steps, width, [&](u32 address, u32 index, u32 stride) {
        uint16_t elements[PER_CHUNK];
        memcpy(elements, &self().block->shared[address], CHUNK); // checked at the issue
        for (u32 i = 0; i < PER_CHUNK; i++) to[index + i * stride] = values[elements[i]];
    });
}

// As a [k][width] array. Its chunks lie as if each two elements were one of 16 bits.
void read_bytes(const Product &shape, const Descriptors &operand, int width, float *to) {
    const float *values = values_of(shape);
    if (operand.transposed) fault("transposes an operand of bytes");
    for_each_chunk(operand, shape.steps, width, [&](u32 address, u32 index, u32 stride) {
        const u32 first = 2 * index - index % stride;
        for (u32 i = 0; i < CHUNK; i++) {
            const uint8_t byte = self().block->shared[address + i];
            to[first + i * stride] = shape.bytes == Product::S8
                                         ? static_cast<float>(static_cast<int8_t>(byte))
                                         : values[byte];
        }
    });
}

// Floats hold these sums exactly.
void add_s8_step(float *d, const float *a, const float *b, size_t m, size_t n) {
    for (size_t row = 0; row < m; row++) {
        for (size_t k = 0; k < E4M3_STEP; k++) {
#pragma omp simd
            for (size_t j = 0; j < n; j++) d[row * n + j] += a[k * m + row] * b[k * n + j];
        }
    }
}

void compute_bytes(PendingProduct &product) {
    static float b[MOST_STEPS * E4M3_STEP * MOST_N];
    const Product &shape = product.shape;
    const size_t n = shape.n;
    read_bytes(shape, shape.b, shape.n, b);
    product.a.resize(size_t{M} * E4M3_STEP * shape.steps);
    if (!shape.a_registers) read_bytes(shape, shape.a, M, product.a.data());
    const auto add_step = shape.bytes == Product::S8 ? add_s8_step : add_e4m3_step;
    for (size_t k = 0; k < E4M3_STEP * shape.steps; k += E4M3_STEP)
        add_step(product.d.data(), &product.a[k * M], &b[k * n], M, n);
}

// Each step is summed in double and rounded once, as mma_sync's is. The sums of ROWS by COLUMNS
// stay in the host's registers.
void compute_16_bits(PendingProduct &product) {
    constexpr size_t ROWS = 4, COLUMNS = 8;
    static double a[MOST_STEPS * STEP * M], b[MOST_STEPS * STEP * MOST_N];
    const Product &shape = product.shape;
    const size_t n = shape.n;
    read_operand(shape, shape.b, shape.n, b);
    if (shape.a_registers)
        std::copy(product.a.begin(), product.a.end(), a);
    else
        read_operand(shape, shape.a, M, a);
    for (size_t first = 0; first < size_t{STEP} * shape.steps; first += STEP) {
        for (size_t tile = 0; tile < M / ROWS * n / COLUMNS; tile++) {
            const size_t row = tile % (M / ROWS) * ROWS, column = tile / (M / ROWS) * COLUMNS;
            double sums[ROWS][COLUMNS] = {};
            for (size_t k = first; k < first + STEP; k++) {
                for (size_t i = 0; i < ROWS; i++) {
#pragma omp simd
                    for (size_t j = 0; j < COLUMNS; j++)
                        sums[i][j] += a[k * M + row + i] * b[k * n + column + j];
                }
            }
            for (size_t i = 0; i < ROWS; i++) {
                float *d = &product.d[(row + i) * n + column];
                for (size_t j = 0; j < COLUMNS; j++) d[j] = static_cast<float>(d[j] + sums[i][j]);
            }
        }
    }
}

void compute(PendingProduct &product) {
    if (product.earlier) product.d = std::exchange(product.earlier, {})->d;
    (product.shape.bytes ? compute_bytes : compute_16_bits)(product);
    product.computed = true;
}

// This thread's warpgroup, counted through its cluster.
size_t group_in_cluster() {
    const Indices &at = self().indices;
    const size_t group =
        at.block.x % at.cluster * self().block->groups.size() + self().id() / GROUP_THREADS;
    if (group >= Progress().products.size()) fault("is in a cluster with too many warpgroups");
    return group;
}

std::shared_ptr<PendingProduct> begin_product(const Product &shape) {
    if (shape.n % 8 || shape.n > MOST_N) fault("asks for a wgmma with n = %d", shape.n);
    auto product = std::make_shared<PendingProduct>();
    product->shape = shape;
    if (shape.a_registers) product->a.resize(M * (shape.bytes ? E4M3_STEP : STEP) * shape.steps);
    product->d.resize(size_t{M} * shape.n);
    auto hold = [group = group_in_cluster()](u32 address, u32, u32) {
        shared_at(address, CHUNK, CHUNK);
        begin_async_read(address / CHUNK, "wgmma").read_by.products[group] = self().products;
    };
    for_each_chunk(shape.b, shape.steps, shape.n, hold);
    if (!shape.a_registers) for_each_chunk(shape.a, shape.steps, M, hold);
    return product;
}

bool same_product(const Product &x, const Product &y) {
    auto same = [&](const Descriptors &a, const Descriptors &b) {
        return std::equal(a.of_step, a.of_step + x.steps, b.of_step);
    };
    return x.n == y.n && x.steps == y.steps && x.keep == y.keep && same(x.a, y.a) && same(x.b, y.b);
}

// Where the elements of this thread's fragment lie in its warpgroup's tile.
class Fragment {
  public:
    int row(int i) const { return first_row + (i & 2) * 4; }
    int column(int i) const { return first_column + (i & ~3) * 2 + (i & 1); }

  private:
    const int first_row = self().id() % GROUP_THREADS / LANES * 16 + self().lane() / 4;
    const int first_column = self().lane() % 4 * 2;
};

Warpgroup &own_group() { return self().block->groups[self().id() / GROUP_THREADS]; }

void finish(const Thread::Issued &part) {
    PendingProduct &product = *part.product;
    while (product.issued < GROUP_THREADS) {
        sleep_on(own_group().waiters, [&] {
            return text("a wgmma that %d of 128 threads have issued", product.issued);
        });
    }
    if (!product.computed) compute(product);
    u32 &complete = self().complete.products[group_in_cluster()];
    complete = std::max(complete, part.number + 1);
    if (!std::equal(part.a_at_issue.begin(), part.a_at_issue.end(), part.a)) {
        fault("changed the A registers of a pending wgmma");
    }
    const Fragment own;
    for (int i = 0; part.d && i < product.shape.n / 2; i++) {
        u32 bits;
        memcpy(&bits, &part.d[i], sizeof bits);
        if (bits != POISON * 0x01010101U) fault("changed the accumulators of a pending wgmma");
        const float sum = product.d[own.row(i) * product.shape.n + own.column(i)];
        if (product.shape.bytes == Product::S8) {
            const auto whole = static_cast<int32_t>(sum);
            memcpy(&part.d[i], &whole, sizeof whole);
        } else {
            part.d[i] = sum;
        }
    }
}

// The pending product whose accumulators these are, if there is one.
Thread::Issued *pending_in(const float *d) {
    Thread::Issued *found = nullptr;
    auto search = [&](std::vector<Thread::Issued> &parts) {
        for (Thread::Issued &part : parts) found = part.d == d ? &part : found;
    };
    std::for_each(self().committed.begin(), self().committed.end(), search);
    search(self().uncommitted);
    return found;
}

} // namespace

void wgmma_fence() { self().fenced = true; }

void wgmma_issue(const Product &product) {
    Thread &thread = self();
    if (!thread.fenced) fault("issues a wgmma with no wgmma_fence since its last wait");
    const u32 number = thread.products++;
    std::shared_ptr<PendingProduct> &slot = own_group().being_issued[number];
    if (!slot) slot = begin_product(product);
    auto *d = static_cast<float *>(product.d);
    Thread::Issued part{slot, number, d, product.a_registers, {}};
    PendingProduct &whole = *part.product;
    if (!same_product(whole.shape, product)) fault("issues another wgmma than its warpgroup does");

    Thread::Issued *earlier = product.keep ? pending_in(d) : nullptr;
    if (earlier) {
        if (earlier->product->shape.n != product.n) fault("adds to a pending wgmma of another n");
        whole.earlier = earlier->product;
        earlier->d = nullptr; // the accumulators stay pending until this product is waited for
    }
    const Fragment own;
    for (int i = 0; product.keep && i < product.n / 2; i++) {
        whole.d[own.row(i) * product.n + own.column(i)] = d[i];
    }
    memset(d, POISON, product.n / 2 * sizeof(float));
    if (product.a_registers) part.a_at_issue.assign(part.a, part.a + size_t{4} * product.steps);
    const float *values = values_of(product);
    for (int i = 0; product.a_registers && i < 8 * product.steps; i++) {
        const u32 bits = part.a[i / 2] >> i % 2 * 16 & UINT16_MAX;
        if (product.bytes) {
            whole.a[2 * own.column(i) * M + own.row(i)] = values[bits & UINT8_MAX];
            whole.a[(2 * own.column(i) + 1) * M + own.row(i)] = values[bits >> 8];
        } else {
            whole.a[own.column(i) * M + own.row(i)] = values[bits];
        }
    }
    thread.uncommitted.push_back(std::move(part));
    if (++whole.issued == GROUP_THREADS) {
        own_group().being_issued.erase(number);
        wake(own_group().waiters);
    }
}

void wgmma_commit() { self().committed.push_back(std::exchange(self().uncommitted, {})); }

void wgmma_wait(int pending) {
    yield();
    Thread &thread = self();
    for (; thread.committed.size() > static_cast<size_t>(pending); thread.committed.pop_front()) {
        for (const Thread::Issued &part : thread.committed.front()) finish(part);
    }
    thread.fenced = false;
}

} // namespace emulator
