// Warpgroup products. From issue to wait, the accumulators hold poison and the operands' shared
// memory counts as being read. The operands are read, and the result appears, only at the wait.
#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/emulator/machine.h"

namespace emulator {
namespace {

constexpr int M = 64, STEP = 16, PER_CHUNK = 8;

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

void read_operand(const Product &shape, const Descriptors &operand, int width,
                  std::vector<float> &to) {
    for_each_chunk(operand, shape.steps, width, [&](u32 address, u32 index, u32 stride) {
        uint16_t elements[PER_CHUNK];
        memcpy(elements, shared_at(address, CHUNK, CHUNK), CHUNK);
        for (u32 i = 0; i < PER_CHUNK; i++)
            to[index + i * stride] = decode(shape.bf16, elements[i]);
    });
}

// Each step is summed in double and rounded once, as mma_sync's is.
void compute(PendingProduct &product) {
    const Product &shape = product.shape;
    const size_t n = shape.n;
    std::vector<float> b(n * STEP * shape.steps);
    read_operand(shape, shape.b, shape.n, b);
    if (!shape.a_registers) read_operand(shape, shape.a, M, product.a);
    for (size_t row = 0; row < M; row++) {
        for (size_t first = 0; first < size_t{STEP} * shape.steps; first += STEP) {
            double sums[256];
            std::fill_n(sums, n, 0);
            for (size_t k = first; k < first + STEP; k++) {
                const double left = product.a[k * M + row];
                for (size_t column = 0; column < n; column++)
                    sums[column] += left * b[k * n + column];
            }
            float *d = &product.d[row * n];
            for (size_t column = 0; column < n; column++)
                d[column] = static_cast<float>(d[column] + sums[column]);
        }
    }
    product.computed = true;
}

std::shared_ptr<PendingProduct> begin_product(const Product &shape) {
    if (shape.n % 8 || shape.n > 256) fault("asks for a wgmma with n = %d", shape.n);
    auto product = std::make_shared<PendingProduct>();
    product->shape = shape;
    product->a.resize(size_t{M} * STEP * shape.steps);
    product->d.resize(size_t{M} * shape.n);
    auto hold = [&](u32 address, u32, u32) {
        shared_at(address, CHUNK, CHUNK);
        begin_async_read(address / CHUNK, "wgmma").read_by.products[self().id() / GROUP_THREADS] =
            self().products;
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

// Where element i of this thread's fragment lies in its warpgroup's tile.
struct Place {
    int row, column;
    explicit Place(int i)
        : row(self().id() % GROUP_THREADS / LANES * 16 + self().lane() / 4 + i / 2 % 2 * 8),
          column(i / 4 * 8 + self().lane() % 4 * 2 + i % 2) {}
};

Warpgroup &own_group() { return self().block->groups[self().id() / GROUP_THREADS]; }

void finish(const Thread::Share &share) {
    PendingProduct &product = *share.product;
    while (product.issued < GROUP_THREADS) {
        sleep_on(own_group().waiters, [&] {
            return text("a wgmma that %d of 128 threads have issued", product.issued);
        });
    }
    if (!product.computed) compute(product);
    u64 &complete = self().complete.products[self().id() / GROUP_THREADS];
    complete = std::max(complete, share.number + 1);
    if (!std::equal(share.a_at_issue.begin(), share.a_at_issue.end(), share.a)) {
        fault("changed the A registers of a pending wgmma");
    }
    for (int i = 0; i < product.shape.n / 2; i++) {
        u32 bits;
        memcpy(&bits, &share.d[i], sizeof bits);
        if (bits != POISON * 0x01010101U) fault("changed the accumulators of a pending wgmma");
        const Place at(i);
        share.d[i] = product.d[at.row * product.shape.n + at.column];
    }
}

} // namespace

void wgmma_fence() { self().fenced = true; }

void wgmma_issue(const Product &product) {
    Thread &thread = self();
    if (!thread.fenced) fault("issues a wgmma with no wgmma_fence since its last wait");
    const u64 number = thread.products++;
    std::shared_ptr<PendingProduct> &slot = own_group().being_issued[number];
    if (!slot) slot = begin_product(product);
    Thread::Share share{slot, number, product.d, product.a_registers, {}};
    PendingProduct &whole = *share.product;
    if (!same_product(whole.shape, product)) fault("issues another wgmma than its warpgroup does");

    for (int i = 0; product.keep && i < product.n / 2; i++) {
        const Place at(i);
        whole.d[at.row * product.n + at.column] = product.d[i];
    }
    memset(product.d, POISON, product.n / 2 * sizeof(float));
    if (product.a_registers) share.a_at_issue.assign(share.a, share.a + size_t{4} * product.steps);
    for (size_t i = 0; i < 2 * share.a_at_issue.size(); i++) {
        const Place at(static_cast<int>(i));
        whole.a[at.column * M + at.row] = decode(product.bf16, share.a[i / 2] >> i % 2 * 16);
    }
    thread.uncommitted.push_back(std::move(share));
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
        for (const Thread::Share &share : thread.committed.front()) finish(share);
    }
    thread.fenced = false;
}

} // namespace emulator
