// What the 32 lanes of a warp do together.
#include <cstring>

#include "tests/twin/machine.h"

namespace twin {

const std::array<Warp::Words, LANES> &exchange(const char *operation, const Warp::Words &offer) {
    Warp &warp = self().warp();
    if (warp.arrived > 0 && strcmp(warp.operation, operation) != 0) {
        fault("is in a %s while other lanes are in a %s", operation, warp.operation);
    }
    auto &offers = warp.offers[warp.exchanges % 2];
    offers[self().lane()] = offer;
    warp.operation = operation;
    if (++warp.arrived < LANES) {
        sleep_on(warp.waiters,
                 [operation] { return text("a %s that other lanes have not reached", operation); });
    } else {
        warp.arrived = 0;
        warp.exchanges++;
        wake(warp.waiters);
        yield();
    }
    return offers;
}

u32 shuffle(u32 x, int lane) { return exchange("shuffle", {x})[lane % LANES][0]; }

u32 ballot(bool x) {
    const auto &votes = exchange("vote", {x});
    u32 mask = 0;
    for (int lane = 0; lane < LANES; lane++) mask |= votes[lane][0] << lane;
    return mask;
}

void sync_warp() { exchange("sync_warp", {}); }

namespace {

// The address of this lane's word in each of the four matrices.
std::array<u32, 4> matrix_words(const char *operation, u32 row_address) {
    shared_at(row_address, 16, 16);
    const auto &rows = exchange(operation, {row_address});
    const int lane = self().lane();
    std::array<u32, 4> addresses{};
    for (int j = 0; j < 4; j++) addresses[j] = rows[8 * j + lane / 4][0] + lane % 4 * 4;
    return addresses;
}

} // namespace

void load_matrices(u32 row_address, u32 *words) {
    for (const u32 address : matrix_words("ldmatrix", row_address))
        load_shared(address, words++, 4);
}

void load_matrices_transposed(u32 row_address, u32 *words) {
    shared_at(row_address, 16, 16);
    const auto &rows = exchange("ldmatrix.trans", {row_address});
    const int lane = self().lane();
    for (int j = 0; j < 4; j++) {
        uint16_t halves[2];
        for (int i = 0; i < 2; i++)
            load_shared(rows[8 * j + lane % 4 * 2 + i][0] + lane / 4 * 2, &halves[i], 2);
        words[j] = halves[0] | u32{halves[1]} << 16;
    }
}

void store_matrices(u32 row_address, const u32 *words) {
    for (const u32 address : matrix_words("stmatrix", row_address))
        store_shared(address, words++, 4);
}

void mma_sync(bool bf16, float *d, const u32 *a, const u32 *b) {
    const auto &lanes = exchange("mma", {a[0], a[1], a[2], a[3], b[0], b[1]});
    for (int i = 0; i < 4; i++) {
        const int row = self().lane() / 4, column = self().lane() % 4 * 2 + i % 2;
        double sum = 0;
        for (int k = 0; k < 16; k++) {
            const u32 left = lanes[4 * row + k % 8 / 2][k / 8 * 2 + i / 2];
            const u32 right = lanes[4 * column + k % 8 / 2][4 + k / 8];
            sum += double{decode(bf16, left >> k % 2 * 16)} * decode(bf16, right >> k % 2 * 16);
        }
        d[i] = static_cast<float>(d[i] + sum);
    }
}

} // namespace twin
