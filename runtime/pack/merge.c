// Making one pack of two.
#include <stdlib.h>
#include <string.h>

#include "runtime/pack/pack.h"

typedef struct merger {
    fg_kernel *kernels;
    fg_pack_entry *entries; // beside them
    size_t count;
} merger;

static bool same_spec(const fg_pack_item *item, const fg_kernel *kernel) {
    return strcmp(item->spec, kernel->spec) == 0 && strcmp(item->arch, kernel->arch) == 0;
}

// A fallback that lists no shapes was chosen for all that its pack's other kernels do not list.
static void list_all_shapes(const fg_pack *pack, fg_pack_entry *entry) {
    if (!entry->fallback || memchr(entry->claims, true, sizeof entry->claims)) return;
    memset(entry->claims, true, (size_t)fg_pack_bucket_count(entry->kernel));
    for (size_t i = 0; i < pack->count; i++) {
        if (!same_spec(&pack->items[i], entry->kernel)) continue;
        fg_pack_entry other;
        fg_pack_describe(pack, i, &other);
        for (int b = 0; b < FG_BUCKETS; b++) entry->claims[b] &= !other.claims[b];
    }
}

// What an earlier kernel serves, a later one of its spec does not.
static fg_status take_in(merger *m, const fg_pack *pack, size_t i) {
    fg_kernel *kernel = &m->kernels[m->count];
    fg_pack_entry *entry = &m->entries[m->count], *same = NULL;
    FG_TRY(fg_pack_read(pack, i, kernel));
    fg_pack_describe(pack, i, entry);
    entry->kernel = kernel;
    list_all_shapes(pack, entry);
    for (fg_pack_entry *earlier = m->entries; earlier < entry; earlier++) {
        if (!same_spec(&pack->items[i], earlier->kernel)) continue;
        for (int b = 0; b < FG_BUCKETS; b++) entry->claims[b] &= !earlier->claims[b];
        if (strcmp(earlier->kernel->key, kernel->key) == 0) same = earlier;
    }
    for (int b = 0; b < FG_BUCKETS; b++) entry->tuned_for[b] &= entry->claims[b];
    if (!same) {
        m->count++;
        return FG_OK;
    }
    if (entry->tuned > same->tuned) same->tuned = entry->tuned;
    for (int b = 0; b < FG_BUCKETS; b++)
        same->claims[b] |= entry->claims[b], same->tuned_for[b] |= entry->tuned_for[b];
    fg_kernel_release(kernel);
    return FG_OK;
}

static fg_status merge(const fg_pack packs[2], void **bytes, uint64_t *size) {
    const size_t room = packs[0].count + packs[1].count;
    merger m = {calloc(room, sizeof *m.kernels), calloc(room, sizeof *m.entries), 0};
    fg_status status = m.kernels && m.entries ? FG_OK : FG_OUT_OF_MEMORY();
    for (const fg_pack *pack = packs; pack < packs + 2; pack++) {
        for (size_t i = 0; status == FG_OK && i < pack->count; i++) status = take_in(&m, pack, i);
    }
    fg_pack_mark_fallbacks(m.entries, m.count);
    size_t written = 0;
    if (status == FG_OK) status = fg_pack_write(m.entries, m.count, bytes, &written);
    *size = written;
    for (size_t i = 0; i < m.count; i++) fg_kernel_release(&m.kernels[i]);
    free(m.kernels);
    free(m.entries);
    return status;
}

fg_status fg_pack_merge(const void *first, uint64_t first_size, const void *second,
                        uint64_t second_size, void **bytes, uint64_t *size) {
    FG_REQUIRE(bytes);
    *bytes = NULL;
    FG_REQUIRE(size);
    FG_REQUIRE(first);
    FG_REQUIRE(second);
    fg_pack packs[2] = {{0}};
    fg_status status = fg_pack_open(first, first_size, &packs[0]);
    if (status == FG_OK) status = fg_pack_open(second, second_size, &packs[1]);
    if (status == FG_OK) status = merge(packs, bytes, size);
    fg_pack_close(&packs[0]);
    fg_pack_close(&packs[1]);
    return status;
}
