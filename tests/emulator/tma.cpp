// The tensor memory accelerator.
#include <algorithm>
#include <cstring>

#include "tests/emulator/machine.h"

namespace emulator {
namespace {

TensorMap open_map(const void *opaque) {
    TensorMap map;
    memcpy(&map, opaque, sizeof map);
    if (map.magic != TensorMap::MAGIC) fault("uses a tensor map that was never encoded");
    global_at(map.address, CHUNK, CHUNK); // the hardware touches it for elements out of bounds
    return map;
}

bool inside(const TensorMap &map, int axis, long index) {
    return index >= 0 && static_cast<u64>(index) < map.extents[axis];
}

u32 row_bytes(const TensorMap &map) { return map.box[0] * map.strides[0]; }

u32 box_bytes(const TensorMap &map) {
    return row_bytes(map) * map.box[1] * map.box[2] * map.box[3] * map.box[4];
}

// Calls visit(offset in the box, global bytes, how many) for each chunk that lies inside the
// tensor.
template <class Visit>
void for_each_chunk(const TensorMap &map, u32 box, const int *coordinates, Visit visit) {
    const u32 item = map.strides[0], span = row_bytes(map);
    if (span < map.swizzle) fault("copies a box that is narrower than its swizzle");
    if (coordinates[0] * item % CHUNK) fault("copies a box at a misaligned column");
    shared_at(box, box_bytes(map), 8 * map.swizzle);

    for (u32 row = 0; row < box_bytes(map) / span; row++) {
        u64 address = map.address;
        bool present = true;
        for (u32 axis = 1, rest = row; axis < TensorMap::RANK; rest /= map.box[axis++]) {
            const long index = long{coordinates[axis]} + rest % map.box[axis];
            present = present && inside(map, static_cast<int>(axis), index);
            address += index * map.strides[axis];
        }
        for (u32 at = 0; present && at < span; at += CHUNK) {
            const long column = long{coordinates[0]} + at / item;
            if (!inside(map, 0, column)) continue;
            const u64 bytes = std::min<u64>(CHUNK, (map.extents[0] - column) * item);
            visit(swizzled(box + row * span + at, map.swizzle) - box,
                  settled_global_at(address + column * item, bytes, CHUNK), bytes);
        }
    }
}

// Holds shared memory until the thread waits, and only then calls store with its bytes.
void begin_store(u32 from, u32 bytes, const std::function<void(const unsigned char *)> &store) {
    const unsigned char *source = shared_at(from, bytes, CHUNK);
    for (u32 i = 0; i < bytes / CHUNK; i++)
        begin_async_read(from / CHUNK + i, "a bulk store").readers++;
    self().writes_pending = true;
    self().bulk_stores.emplace_back([=] {
        store(source);
        for (u32 i = 0; i < bytes / CHUNK; i++) self().block->chunks[from / CHUNK + i].readers--;
    });
    yield();
}

u32 &semaphore_at(u64 address) {
    return *reinterpret_cast<u32 *>(global_at(address, sizeof(u32), sizeof(u32)));
}

} // namespace

void tma_prefetch(const void *map) { open_map(map); }

void tma_load(u32 to, const void *opaque, u32 barrier, const int *coordinates) {
    const TensorMap map = open_map(opaque);
    Copy copy{to, std::vector<unsigned char>(box_bytes(map))};
    for_each_chunk(map, to, coordinates, [&](u32 offset, const unsigned char *global, u64 bytes) {
        memcpy(&copy.bytes[offset], global, bytes);
    });
    begin_copy(std::move(copy), barrier);
}

void tma_store(const void *opaque, u32 from, const int *coordinates) {
    const TensorMap map = open_map(opaque);
    const std::vector<int> at(coordinates, coordinates + TensorMap::RANK);
    if (*std::min_element(at.begin(), at.end()) < 0) fault("stores a box at a negative coordinate");
    begin_store(from, box_bytes(map), [=](const unsigned char *box) {
        for_each_chunk(map, from, at.data(), [&](u32 offset, unsigned char *global, u64 bytes) {
            memcpy(global, box + offset, bytes);
        });
    });
}

void bulk_load(u32 to, u64 from, u32 bytes, u32 barrier) {
    if (bytes == 0 || bytes % CHUNK) fault("copies %u bytes in bulk", bytes);
    const unsigned char *source = settled_global_at(from, bytes, CHUNK);
    begin_copy({to, {source, source + bytes}}, barrier);
}

void bulk_add(u64 to, u32 from, u32 bytes) {
    if (bytes == 0 || bytes % CHUNK) fault("adds %u bytes in bulk", bytes);
    begin_store(from, bytes, [=](const unsigned char *source) {
        auto *sums = reinterpret_cast<float *>(settled_global_at(to, bytes, CHUNK));
        const auto *terms = reinterpret_cast<const float *>(source);
        for (u32 i = 0; i < bytes / sizeof(float); i++) sums[i] += terms[i];
    });
}

void bulk_store(u64 to, u32 from, u32 bytes) {
    if (bytes == 0 || bytes % CHUNK) fault("stores %u bytes in bulk", bytes);
    begin_store(from, bytes, [=](const unsigned char *source) {
        memcpy(settled_global_at(to, bytes, CHUNK), source, bytes);
    });
}

void bulk_wait_read() {
    yield();
    for (const auto &store : self().bulk_stores) store();
    self().bulk_stores.clear();
}

void bulk_wait() {
    bulk_wait_read();
    self().writes_pending = false;
}

void semaphore_wait(u64 address, u32 count) {
    yield();
    while (semaphore_at(address) < count) {
        sleep_on(semaphore_waiters(), [&] {
            return text("a semaphore to reach %u, from %u", count, semaphore_at(address));
        });
    }
}

void semaphore_signal(u64 address) {
    if (self().writes_pending) fault("signals a semaphore before its bulk stores are complete");
    semaphore_at(address)++;
    wake(semaphore_waiters());
}

} // namespace emulator
