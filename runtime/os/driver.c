#include "runtime/os/driver.h"

#include <dlfcn.h>

#include "runtime/os/process.h"

enum { OLDEST_DRIVER = 12000, MOST_DEVICES = 64 };

static fg_driver table;
static atomic_uint initialised_in; // a generation, or 0

fg_status fg_driver_open(const char *path, fg_driver *driver) {
#define SYMBOL(function) {FG_SPELL(function), offsetof(fg_driver, function)},
    static const fg_symbol symbols[] = {FG_DRIVER_FUNCTIONS(SYMBOL)};
    static const fg_symbol optional[] = {SYMBOL(cuCtxFromGreenCtx) SYMBOL(cuStreamGetCtx_v2)};
#undef SYMBOL
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return FG_FAIL(FG_ERROR_DRIVER,
                       "no CUDA driver (%s); running kernels needs an NVIDIA GPU and NVIDIA's "
                       "driver 525 or later",
                       dlerror());
    }
    *driver = (fg_driver){0};
    fg_bind(library, driver, optional, FG_COUNT(optional));
    const char *missing = fg_bind(library, driver, symbols, FG_COUNT(symbols));
    if (!missing) FG_TRY(FG_CU(driver, cuDriverGetVersion, &driver->version));
    if (missing || driver->version < OLDEST_DRIVER) {
        return FG_FAIL(FG_ERROR_DRIVER,
                       "the CUDA driver %s lacks %s; install NVIDIA's driver 525 or later", path,
                       missing ? missing : "CUDA 12");
    }
    return FG_OK;
}

fg_status fg_driver_find(const fg_driver **driver) {
    static atomic_bool opened;
    *driver = &table;
    if (opened) return FG_OK;
    char emulator[PATH_MAX];
    FG_TRY(fg_find_emulator(emulator));
    const char *path = *emulator ? emulator : fg_setting("FLASHGEN_DRIVER");
    fg_driver found;
    FG_TRY(fg_driver_open(path ? path : "libcuda.so.1", &found));
    fg_publish(&opened, &table, &found, sizeof table);
    return FG_OK;
}

static fg_status refuse_child(void) {
    return FG_FAIL(FG_ERROR_DRIVER, "this process was forked after CUDA was initialised, and so "
                                    "cannot use it; fork earlier, or start a new program");
}

fg_status fg_driver_get(const fg_driver **driver) {
    FG_TRY(fg_driver_find(driver));
    if (initialised_in) return initialised_in == fg_generation() ? FG_OK : refuse_child();
    const CUresult result = table.cuInit(0);
    if (result == CUDA_ERROR_NOT_INITIALIZED && fg_generation() > 1) return refuse_child();
    if (result == CUDA_SUCCESS) initialised_in = fg_generation();
    return fg_driver_status(&table, result, "cuInit");
}

bool fg_driver_is_live(const fg_driver **driver) {
    *driver = &table;
    return initialised_in == fg_generation();
}

fg_status fg_driver_accepts(const fg_driver *driver, const char *spec, int compiler_version) {
    if (compiler_version / 1000 <= driver->version / 1000) return FG_OK;
    return FG_FAIL(
        FG_ERROR_DRIVER,
        "%s is compiled by NVRTC %d.%d, but the driver supports CUDA %d.%d; update the "
        "driver, or set FLASHGEN_NVRTC to an NVRTC %d, with which a pack must be built again",
        spec, compiler_version / 1000, compiler_version % 1000 / 10, driver->version / 1000,
        driver->version % 1000 / 10, driver->version / 1000);
}

fg_status fg_driver_status(const fg_driver *driver, CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return FG_OK;
    const char *name = NULL;
    driver->cuGetErrorName(result, &name);
    return FG_FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? FG_ERROR_MEMORY : FG_ERROR_DRIVER,
                   "%s failed with %s (%d)", call, name ? name : "an unknown error", (int)result);
}

fg_status fg_device_query(const fg_driver *driver, int32_t ordinal, fg_device *device) {
    int count;
    FG_TRY(FG_CU(driver, cuDeviceGetCount, &count));
    if (count == 0) return FG_FAIL(FG_ERROR_DRIVER, "the CUDA driver sees no GPU");
    if (ordinal < FG_CURRENT_DEVICE || ordinal >= count) {
        return FG_FAIL(FG_ERROR_INVALID, "device is %d; allowed: 0 to %d, or FG_CURRENT_DEVICE",
                       ordinal, count - 1);
    }
    CUcontext current = NULL;
    if (ordinal == FG_CURRENT_DEVICE) FG_TRY(FG_CU(driver, cuCtxGetCurrent, &current));
    if (current) {
        FG_TRY(FG_CU(driver, cuCtxGetDevice, &device->handle));
    } else {
        FG_TRY(FG_CU(driver, cuDeviceGet, &device->handle, ordinal < 0 ? 0 : ordinal));
    }

    int major, minor;
    const struct {
        CUdevice_attribute attribute;
        int *value;
    } queries[] = {{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
                   {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
                   {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &device->processors},
                   {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, &device->l2_bytes}};
    for (size_t i = 0; i < FG_COUNT(queries); i++) {
        FG_TRY(FG_CU(driver, cuDeviceGetAttribute, queries[i].value, queries[i].attribute,
                     device->handle));
    }
    device->capability = 10 * major + minor;
    return FG_CU(driver, cuDeviceGetName, device->name, sizeof device->name, device->handle);
}

// Retained once and for good, as the CUDA runtime does: releasing it could destroy it under
// kernels that are still running. But after a reset, only retaining it brings it back.
static fg_status primary_context(const fg_driver *driver, CUdevice device, CUcontext *context) {
    static _Atomic(CUcontext) retained[MOST_DEVICES];
    *context = device < MOST_DEVICES ? atomic_load(&retained[device]) : NULL;
    unsigned flags;
    int active = 0;
    if (*context) FG_TRY(FG_CU(driver, cuDevicePrimaryCtxGetState, device, &flags, &active));
    if (active) return FG_OK;
    FG_TRY(FG_CU(driver, cuDevicePrimaryCtxRetain, context, device));
    if (device < MOST_DEVICES) atomic_store(&retained[device], *context);
    return FG_OK;
}

// Drivers before CUDA 13 answer for a green context's stream only in the call's second version.
static fg_status stream_context(const fg_driver *driver, CUstream stream, CUcontext *context) {
    const CUresult result = driver->cuStreamGetCtx(stream, context);
    if (result != CUDA_ERROR_NOT_SUPPORTED || !driver->cuStreamGetCtx_v2)
        return fg_driver_status(driver, result, "cuStreamGetCtx");
    struct CUgreenCtx_st *green;
    FG_TRY(FG_CU(driver, cuStreamGetCtx_v2, stream, context, &green));
    return green ? FG_CU(driver, cuCtxFromGreenCtx, context, green) : FG_OK;
}

fg_status fg_context_enter(const fg_driver *driver, const fg_device *device, CUstream stream,
                           bool any, bool *pushed) {
    *pushed = false;
    if (initialised_in != fg_generation()) return refuse_child();
    CUcontext current;
    FG_TRY(FG_CU(driver, cuCtxGetCurrent, &current));
    CUcontext wanted = current;
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
        FG_TRY(stream_context(driver, stream, &wanted));
    }
    CUdevice found = device->handle;
    if (any && wanted) FG_TRY(FG_CU(driver, cuCtxGetDevice, &found));
    if (!wanted || found != device->handle)
        FG_TRY(primary_context(driver, device->handle, &wanted));
    if (wanted != current) FG_TRY(FG_CU(driver, cuCtxPushCurrent, wanted));

    fg_status status = FG_CU(driver, cuCtxGetDevice, &found);
    if (status == FG_OK && found != device->handle) {
        status = FG_FAIL(FG_ERROR_INVALID, "stream is on device %d, but the plan is for device %d",
                         found, device->handle);
    }
    if (status != FG_OK) fg_context_leave(driver, wanted != current);
    *pushed = status == FG_OK && wanted != current;
    return status;
}

void fg_context_leave(const fg_driver *driver, bool pushed) {
    CUcontext popped;
    if (pushed) driver->cuCtxPopCurrent(&popped);
}
