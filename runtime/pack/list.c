#include "runtime/pack/list.h"

#include <stdlib.h>

#include "runtime/os/process.h"
#include "runtime/pack/select.h"
#include "runtime/problem/spelling.h"

typedef struct fg_held_pack {
    struct fg_held_pack *next;
    void *bytes;
    fg_pack pack;
} fg_held_pack;

fg_status fg_pack_list_add(fg_pack_list *list, void *bytes, size_t size) {
    fg_held_pack *held = calloc(1, sizeof *held);
    const fg_status status = held ? fg_pack_open(bytes, size, &held->pack) : FG_OUT_OF_MEMORY();
    if (status != FG_OK) {
        free(held);
        free(bytes);
        return status;
    }
    held->bytes = bytes;
    fg_lock();
    fg_held_pack **end = &list->first;
    while (*end) end = &(*end)->next;
    *end = held;
    fg_unlock();
    return FG_OK;
}

void fg_pack_list_release(fg_pack_list *list) {
    for (fg_held_pack *held = list->first, *next; held; held = next) {
        next = held->next;
        fg_pack_close(&held->pack);
        free(held->bytes);
        free(held);
    }
}

// A pack never changes once it is held, so only the list needs the lock.
static const fg_held_pack *pack_after(const fg_pack_list *list, const fg_held_pack *held) {
    fg_lock();
    const fg_held_pack *next = held ? held->next : list->first;
    fg_unlock();
    return next;
}

static fg_status refuse(const fg_request *request, fg_pack_miss miss) {
    char *command = fg_request_spell(request, false);
    if (!command) return FG_OUT_OF_MEMORY();
    if (miss.large_arch) {
        fg_set_error(
            "no pack has %s for %s, and the kernel for %s needs %d bytes of shared memory, "
            "of which this GPU has %d; make one with `%s`",
            request->spec, request->arch, miss.large_arch, miss.shared_bytes,
            fg_target_of(fg_request_capability(request)).shared_kib << 10, command);
    } else {
        fg_set_error("no pack has %s for %s%s%s; make one with `%s`", request->spec, request->arch,
                     miss.other_arch ? ", only for " : "", miss.other_arch ? miss.other_arch : "",
                     command);
    }
    free(command);
    return FG_ERROR_NO_KERNEL;
}

fg_status fg_pack_list_select(const fg_pack_list *list, const fg_request *request,
                              const fg_pack **pack, size_t *index) {
    fg_pack_miss miss = {0};
    int least_gap = -1;
    for (const fg_held_pack *held = NULL; least_gap != 0 && (held = pack_after(list, held));) {
        const long found = fg_pack_select(&held->pack, request, &miss);
        if (found < 0) continue;
        const int gap = fg_arch_gap(held->pack.items[found].arch, fg_request_capability(request));
        if (least_gap < 0 || gap < least_gap)
            *pack = &held->pack, *index = (size_t)found, least_gap = gap;
    }
    return least_gap >= 0 ? FG_OK : refuse(request, miss);
}
