// The tensor memory accelerator.
#include <cstring>

#include "tests/twin/machine.h"

namespace twin {
namespace {

TensorMap open_map(const void *opaque) {
    TensorMap map;
    memcpy(&map, opaque, sizeof map);
    if (map.magic != TensorMap::MAGIC) fault("uses a tensor map that was never encoded");
    return map;
}

bool inside(const TensorMap &map, int axis, long index) {
    return index >= 0 && static_cast<u64>(index) < map.extents[axis];
}

} // namespace

void tma_prefetch(const void *map) { open_map(map); }

void tma_load(u32 to, const void *opaque, u32 barrier, const int *coordinates) {
    const TensorMap map = open_map(opaque);
    const u32 item = map.strides[0], row_bytes = map.box[0] * item;
    if (row_bytes != map.span) fault("loads a box that is narrower than its swizzle");
    if (coordinates[0] * item % CHUNK) fault("loads a box from a misaligned column");
    Copy copy{to, std::vector<unsigned char>(size_t{row_bytes} * map.box[1] * map.box[2] * map.box[3])};
    shared_at(to, copy.bytes.size(), 8 * map.span);

    for (u32 row = 0; row < copy.bytes.size() / row_bytes; row++) {
        u64 from = map.address;
        bool present = true;
        for (u32 axis = 1, rest = row; axis < 4; rest /= map.box[axis++]) {
            const long index = long{coordinates[axis]} + rest % map.box[axis];
            present = present && inside(map, static_cast<int>(axis), index);
            from += index * map.strides[axis];
        }
        for (u32 at = 0; present && at < row_bytes; at += CHUNK) {
            const long column = long{coordinates[0]} + at / item;
            if (!inside(map, 0, column)) continue;
            const u64 bytes = std::min<u64>(CHUNK, (map.extents[0] - column) * item);
            memcpy(&copy.bytes[swizzled(to + row * row_bytes + at, map.span) - to],
                   global_at(from + column * item, bytes, CHUNK), bytes);
        }
    }
    begin_copy(std::move(copy), barrier);
}

void bulk_load(u32 to, u64 from, u32 bytes, u32 barrier) {
    if (bytes == 0 || bytes % CHUNK) fault("copies %u bytes in bulk", bytes);
    const unsigned char *source = global_at(from, bytes, CHUNK);
    begin_copy({to, {source, source + bytes}}, barrier);
}

void bulk_add(u64 to, u32 from, u32 bytes) {
    if (bytes == 0 || bytes % CHUNK) fault("adds %u bytes in bulk", bytes);
    shared_at(from, bytes, CHUNK);
    for (u32 i = 0; i < bytes / CHUNK; i++) begin_async_read(from / CHUNK + i, "a bulk store");
    self().additions.push_back({to, from, bytes});
    yield();
}

void bulk_wait_read() {
    yield();
    for (const auto &[to, from, bytes] : self().additions) {
        auto *sums = reinterpret_cast<float *>(global_at(to, bytes, CHUNK));
        const auto *terms = reinterpret_cast<const float *>(shared_at(from, bytes, CHUNK));
        for (u32 i = 0; i < bytes / sizeof(float); i++) sums[i] += terms[i];
        for (u32 i = 0; i < bytes / CHUNK; i++) self().block->chunks[from / CHUNK + i].readers--;
    }
    self().additions.clear();
}

} // namespace twin
