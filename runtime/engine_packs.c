// The packs that an engine holds.
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/engine.h"
#include "runtime/file.h"
#include "runtime/pack.h"
#include "runtime/spelling.h"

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
    pthread_mutex_lock(&engine->lock);
    fg_held_pack **end = &engine->packs;
    while (*end) end = &(*end)->next;
    *end = held;
    pthread_mutex_unlock(&engine->lock);
    fg_engine_forget_routes(engine);
    return FG_OK;
}

fg_status fg_engine_add_pack(fg_engine *engine, const void *bytes, uint64_t size) {
    FG_REQUIRE(bytes);
    void *copy = malloc(size ? size : 1);
    return hold(engine, copy ? memcpy(copy, bytes, size) : NULL, size);
}

fg_status fg_engine_add_pack_file(fg_engine *engine, const char *path) {
    FG_REQUIRE(path);
    size_t size;
    void *bytes = fg_file_read(path, UINT32_MAX, &size);
    if (!bytes) return FG_FAIL(FG_ERROR_IO, "cannot read the pack %s: %s", path, strerror(errno));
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

fg_status fg_engine_unpack(fg_engine *engine, const fg_request *request, fg_module **module) {
    const char *other_arch = NULL;
    fg_kernel kernel;
    fg_status status = FG_ERROR_NO_KERNEL;
    pthread_mutex_lock(&engine->lock);
    for (const fg_held_pack *held = engine->packs; held && status == FG_ERROR_NO_KERNEL;
         held = held->next) {
        const long found = fg_pack_select(&held->pack, request, &other_arch);
        if (found >= 0) status = fg_pack_read(&held->pack, (size_t)found, &kernel);
    }
    pthread_mutex_unlock(&engine->lock);
    if (status == FG_OK) return fg_engine_adopt(engine, &kernel, module);
    if (status != FG_ERROR_NO_KERNEL) return status;

    char *command = fg_request_spell(request, false);
    if (!command) return FG_OUT_OF_MEMORY();
    fg_set_error("no pack has %s for %s%s%s; make one with `%s`", request->spec, request->arch,
                 other_arch ? ", only for " : "", other_arch ? other_arch : "", command);
    free(command);
    return status;
}
