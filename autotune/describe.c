// What flashgen finds on this machine.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "autotune/search/worker.h"
#include "gen/lua/lua_api.h"
#include "gen/nvrtc/compiler.h"
#include "gen/records/records.h"
#include "runtime/os/file.h"

static fg_status describe_gpu(int32_t ordinal, char *text, size_t capacity) {
    const fg_driver *driver;
    fg_device device;
    FG_TRY(fg_driver_get(&driver));
    FG_TRY(fg_device_query(driver, ordinal, &device));
    snprintf(text, capacity, "%s (sm_%d, %d SMs)", device.name, device.capability,
             device.processors);
    return fg_request_target(&(fg_request){0}, &device);
}

static fg_status describe_library(const char *name, int version, const char *path, char *text,
                                  size_t capacity) {
    snprintf(text, capacity, "%s %d.%d (%s)", name, version / 1000, version % 1000 / 10, path);
    return FG_OK;
}

// A worker of this version gets as far as refusing the empty problem, which takes no GPU.
static fg_status describe_worker(char *text, size_t capacity) {
    fg_worker *worker = calloc(1, sizeof *worker);
    if (!worker) return FG_OUT_OF_MEMORY();
    fg_worker_reply reply;
    const char *outcome;
    const fg_status status = fg_worker_run(worker, &(fg_worker_order){0}, 1, &reply, &outcome);
    fg_worker_stop(worker);
    free(worker);
    if (status != FG_ERROR_INVALID) return status;
    snprintf(text, capacity, "flashgen-worker " FG_VERSION " answers");
    return FG_OK;
}

static fg_status describe_cache(char *text, size_t capacity) {
    fg_engine *engine = NULL;
    char name[32], path[PATH_MAX];
    FG_TRY(fg_engine_resolve(&engine));
    snprintf(name, sizeof name, "probe-%d", (int)gettid());
    if (!fg_file_path(engine->cache_dir, name, "", path))
        return FG_FAIL(FG_ERROR_IO, "there is no cache folder; set FLASHGEN_CACHE_DIR or HOME");
    size_t size;
    if (!fg_file_publish(path, "probe", 5)) return fg_file_failure("write in", engine->cache_dir);
    char *probe = fg_file_read_private(path, 5, &size);
    fg_status status = probe ? FG_OK : fg_file_failure("keep private files in", engine->cache_dir);
    free(probe);
    unlink(path);
    FG_TRY(status);
    fg_store store;
    FG_TRY(fg_store_read(engine, &store));
    free(store.text);
    snprintf(text, capacity, "%s", engine->cache_dir);
    return FG_OK;
}

fg_status fg_describe(int32_t part, int32_t device, char *text, uint64_t capacity) {
    FG_REQUIRE(text);
    if (capacity) *text = '\0';
    const fg_lua *lua;
    const fg_compiler *compiler;
    const fg_driver *driver;
    switch (part) {
    case FG_PART_LUA:
        FG_TRY(fg_lua_get(&lua));
        snprintf(text, capacity, LUA_VERSION " (%s)", fg_file_of((void (*)(void))lua->lua_close));
        return FG_OK;
    case FG_PART_NVRTC:
        FG_TRY(fg_compiler_get(&compiler));
        return describe_library("NVRTC", compiler->version, compiler->path, text, capacity);
    case FG_PART_DRIVER:
        FG_TRY(fg_driver_find(&driver));
        return describe_library("CUDA", driver->version, fg_file_of((void (*)(void))driver->cuInit),
                                text, capacity);
    case FG_PART_GPU: return describe_gpu(device, text, capacity);
    case FG_PART_WORKER: return describe_worker(text, capacity);
    case FG_PART_CACHE: return describe_cache(text, capacity);
    default: return FG_FAIL(FG_ERROR_INVALID, "part is %d; allowed: the FG_PART_ constants", part);
    }
}
