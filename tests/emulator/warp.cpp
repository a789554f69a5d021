// What the 32 lanes of a warp do together.
#include <cstring>

#include "flashgen/flashgen.h"
#include "tests/emulator/machine.h"

extern "C" {
#include "autotune/reference/numbers.h"
}

namespace emulator {

namespace {

using Offers = std::array<Warp::Words, LANES>;

// An exchange in which the last lane to arrive calls act(offers) while the others still sleep.
template <class Act> const Offers &meet(const char *operation, const Warp::Words &offer, Act act) {
    Thread &thread = self();
    Warp &warp = thread.warp();
    if (warp.arrived > 0 && warp.operation != operation && strcmp(warp.operation, operation) != 0) {
        fault("is in a %s while other lanes are in a %s", operation, warp.operation);
    }
    auto &offers = warp.offers[warp.exchanges % 2];
    offers[thread.lane()] = offer;
    warp.operation = operation;
    if (++warp.arrived < LANES) {
        sleep_on(warp.waiters,
                 [operation] { return text("a %s that other lanes have not reached", operation); });
    } else {
        act(offers);
        warp.arrived = 0;
        warp.exchanges++;
        wake(warp.waiters);
        yield();
    }
    return offers;
}

// Has one lane do the work of all, given each one's arguments.
template <class Arguments, class Act>
void together(const char *operation, const Arguments &own, Act act) {
    static_assert(sizeof own <= sizeof(Warp::Words));
    Warp::Words offer{};
    memcpy(offer.data(), &own, sizeof own);
    meet(operation, offer, [&](const Offers &offers) {
        std::array<Arguments, LANES> lanes;
        for (int i = 0; i < LANES; i++) memcpy(&lanes[i], offers[i].data(), sizeof own);
        act(lanes);
    });
}

// NOLINTNEXTLINE(readability-non-const-parameter): another lane writes through it
void load_four(const char *operation, bool transposed, u32 row_address, u32 *words) {
    struct Arguments {
        u32 row_address;
        u32 *words;
    };
    together(operation, Arguments{row_address, words}, [&](const auto &lanes) {
        for (int j = 0; j < 4; j++) {
            uint16_t x[8][8];
            for (int row = 0; row < 8; row++)
                load_shared(lanes[8 * j + row].row_address, x[row], 16);
            for (int lane = 0; lane < LANES; lane++) {
                const int g = lane / 4, c = lane % 4 * 2;
                lanes[lane].words[j] = transposed ? x[c][g] | u32{x[c + 1][g]} << 16
                                                  : x[g][c] | u32{x[g][c + 1]} << 16;
            }
        }
    });
}

} // namespace

const Offers &exchange(const char *operation, const Warp::Words &offer) {
    return meet(operation, offer, [](const Offers &) {});
}

u32 shuffle(u32 x, int lane) { return exchange("shuffle", {x})[lane % LANES][0]; }

u32 ballot(bool x) {
    const auto &votes = exchange("vote", {x});
    u32 mask = 0;
    for (int lane = 0; lane < LANES; lane++) mask |= votes[lane][0] << lane;
    return mask;
}

void sync_warp() { exchange("sync_warp", {}); }

void load_matrices(u32 row_address, u32 *words) {
    load_four("ldmatrix", false, row_address, words);
}

void load_matrices_transposed(u32 row_address, u32 *words) {
    load_four("ldmatrix.trans", true, row_address, words);
}

void store_matrices(u32 row_address, const u32 *words) {
    shared_at(row_address, 16, 16);
    const auto &rows = exchange("stmatrix", {row_address});
    const int lane = self().lane();
    for (int j = 0; j < 4; j++)
        store_shared(rows[8 * j + lane / 4][0] + lane % 4 * 4, words + j, 4);
}

// NOLINTNEXTLINE(readability-non-const-parameter): another lane writes through it
void mma_sync(bool bf16, float *d, const u32 *a, const u32 *b) {
    struct Arguments {
        float *d;
        const u32 *a, *b;
    };
    together("mma", Arguments{d, a, b}, [&](const auto &lanes) {
        const float *values = fg_decoding_table(bf16 ? FG_DTYPE_BF16 : FG_DTYPE_F16);
        double left[16][16], right[16][8], sums[16][8] = {};
        for (int lane = 0; lane < LANES; lane++) {
            const int g = lane / 4, c = lane % 4 * 2;
            for (int i = 0; i < 8; i++) {
                const int word = i / 2, half = i % 2;
                left[g + word % 2 * 8][c + half + word / 2 * 8] =
                    values[lanes[lane].a[word] >> 16 * half & UINT16_MAX];
                if (word >= 2) continue;
                right[c + half + 8 * word][g] =
                    values[lanes[lane].b[word] >> 16 * half & UINT16_MAX];
            }
        }
        for (int row = 0; row < 16; row++) {
            for (int k = 0; k < 16; k++) {
#pragma omp simd
                for (int n = 0; n < 8; n++) sums[row][n] += left[row][k] * right[k][n];
            }
        }
        for (int lane = 0; lane < LANES; lane++) {
            for (int i = 0; i < 4; i++) {
                float &x = lanes[lane].d[i];
                x = static_cast<float>(x + sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
            }
        }
    });
}

} // namespace emulator
