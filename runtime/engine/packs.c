// The packs that an engine holds.
#include <stdlib.h>
#include <string.h>

#include "runtime/engine/engine.h"
#include "runtime/os/file.h"
#include "runtime/pack/pack.h"
#include "runtime/problem/spelling.h"

typedef struct fg_held_pack {
    struct fg_held_pack *next;
    void *bytes;
    fg_pack pack;
} fg_held_pack;

// Takes over `bytes`.
static fg_status hold(fg_engine *engine, void *bytes, size_t size) {
    fg_held_pack *held = bytes ? calloc(1, sizeof *held) : NULL;
    fg_status status = held ? fg_engine_resolve(&engine) : FG_OUT_OF_MEMORY();
    if (status == FG_OK) status = fg_pack_open(bytes, size, &held->pack);
    if (status != FG_OK) {
        free(held);
        free(bytes);
        return status;
    }
    held->bytes = bytes;
    fg_lock();
    fg_held_pack **end = &engine->packs;
    while (*end) end = &(*end)->next;
    *end = held;
    fg_unlock();
    fg_engine_forget_routes(engine);
    return FG_OK;
}

fg_status fg_engine_add_pack(fg_engine *engine, const void *bytes, uint64_t size) {
    FG_REQUIRE(bytes);
    FG_TRY(fg_pack_check_size(size));
    void *copy = malloc(size ? size : 1);
    return hold(engine, copy ? memcpy(copy, bytes, size) : NULL, size);
}

fg_status fg_engine_add_pack_file(fg_engine *engine, const char *path) {
    FG_REQUIRE(path);
    size_t size;
    void *bytes = fg_file_read(path, FG_LARGEST_PACK, &size);
    if (!bytes) return fg_file_failure("read the pack", path);
    const fg_status status = hold(engine, bytes, size);
    return status == FG_OK ? FG_OK : FG_FAIL(status, "%s: %s", path, fg_last_error());
}

void fg_engine_drop_packs(fg_engine *engine) {
    for (fg_held_pack *held = engine->packs, *next; held; held = next) {
        next = held->next;
        fg_pack_close(&held->pack);
        free(held->bytes);
        free(held);
    }
}

// A pack never changes once it is held, so only the list needs the lock.
static const fg_held_pack *pack_after(const fg_engine *engine, const fg_held_pack *held) {
    fg_lock();
    const fg_held_pack *next = held ? held->next : engine->packs;
    fg_unlock();
    return next;
}

static fg_status select_packed(const fg_engine *engine, const fg_request *request,
                               const fg_pack **pack, size_t *index) {
    const char *other_arch = NULL;
    for (const fg_held_pack *held = NULL; (held = pack_after(engine, held));) {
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

fg_status fg_engine_find_packed(fg_engine *engine, const fg_request *request, int *version) {
    const fg_pack *pack;
    size_t index;
    FG_TRY(select_packed(engine, request, &pack, &index));
    *version = pack->items[index].compiler_version;
    return FG_OK;
}

fg_status fg_engine_unpack(fg_engine *engine, const fg_request *request, fg_module **module) {
    const fg_pack *pack;
    size_t index;
    fg_kernel kernel;
    FG_TRY(select_packed(engine, request, &pack, &index));
    FG_TRY(fg_pack_read(pack, index, &kernel));
    fg_log(engine, FG_LOG_DEBUG, "%s, tiling %s: from a pack", kernel.spec, kernel.tiling);
    return fg_engine_adopt(engine, &kernel, module);
}
