// What flashgen finds on this machine.
#include <stdio.h>

#include "gen/compiler.h"
#include "gen/lua_api.h"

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
    default: return FG_FAIL(FG_ERROR_INVALID, "part is %d; allowed: the FG_PART_ constants", part);
    }
}
