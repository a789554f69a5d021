#include "runtime/pack/list.h"

#include <stdlib.h>

#include "runtime/os/process.h"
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

fg_status fg_pack_list_select(const fg_pack_list *list, const fg_request *request,
                              const fg_pack **pack, size_t *index) {
    const char *other_arch = NULL;
    for (const fg_held_pack *held = NULL; (held = pack_after(list, held));) {
        const long found = fg_pack_select(&held->pack, request, &other_arch);
        *pack = &held->pack, *index = (size_t)found;
        if (found >= 0) return FG_OK;
    }
    char *command = fg_request_spell(request, false);
    if (!command) return FG_OUT_OF_MEMORY();
    fg_set_error("no pack has %s for %s%s%s; make one with `%s`", request->spec, request->arch,
                 other_arch ? ", only for " : "", other_arch ? other_arch : "", command);
    free(command);
    return FG_ERROR_NO_KERNEL;
}
