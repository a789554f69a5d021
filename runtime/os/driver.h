// The CUDA driver, opened at run time, and the contexts that calls run in.
#ifndef FG_DRIVER_H
#define FG_DRIVER_H

#include <cuda.h>

#include "runtime/os/library.h"
#include "runtime/os/status.h"

// CUDA 13's header picks a version of this that drivers before 12.8 lack.
#ifdef cuEventElapsedTime
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);
#endif

// clang-format off
#define FG_DRIVER_FUNCTIONS(X)                                                                     \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName)                                              \
    X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetName)                  \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxGetState) X(cuCtxGetCurrent) X(cuCtxGetDevice) \
    X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuStreamGetCtx)                                       \
    X(cuLibraryLoadData) X(cuLibraryUnload) X(cuLibraryGetKernel)                                  \
    X(cuKernelGetFunction) X(cuKernelSetAttribute) X(cuThreadExchangeStreamCaptureMode)            \
    X(cuTensorMapEncodeTiled) X(cuTensorMapReplaceAddress) X(cuLaunchKernelEx) X(cuMemsetD32Async) \
    X(cuMemAlloc) X(cuMemFree) X(cuMemcpyHtoD) X(cuMemcpyDtoH)                                     \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize)                                    \
    X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventElapsedTime)                      \
    X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags)                   \
    X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy)
// clang-format on

struct CUgreenCtx_st;

typedef struct fg_driver {
    FG_DRIVER_FUNCTIONS(FG_POINTER_TO)
    // For green contexts. Drivers and headers before 12.5 lack these, so they may be NULL.
    CUresult (*cuStreamGetCtx_v2)(CUstream, CUcontext *, struct CUgreenCtx_st **);
    CUresult (*cuCtxFromGreenCtx)(CUcontext *, struct CUgreenCtx_st *);
    int version; // 1000 * major + 10 * minor
} fg_driver;

// Opens a driver library without initialising it.
fg_status fg_driver_open(const char *path, fg_driver *driver);

// The process's driver: the emulator, $FLASHGEN_DRIVER, or libcuda.so.1. The first does not
// initialise it.
fg_status fg_driver_find(const fg_driver **driver);
fg_status fg_driver_get(const fg_driver **driver);

// Whether it was initialised in this very process. A forked child must not call it.
bool fg_driver_is_live(const fg_driver **driver);

// Whether it can load what that version of NVRTC makes.
fg_status fg_driver_accepts(const fg_driver *driver, const char *spec, int compiler_version);

fg_status fg_driver_status(const fg_driver *driver, CUresult result, const char *call);

// Calls a driver function and gives an fg_status.
#define FG_CU(driver, function, ...)                                                               \
    fg_driver_status(driver, (driver)->function(__VA_ARGS__), #function)

typedef struct fg_device {
    CUdevice handle;
    int capability; // 10 * major + minor
    int processors;
    int l2_bytes;
    char name[96];
} fg_device;

fg_status fg_device_query(const fg_driver *driver, int32_t ordinal, fg_device *device);

// Makes the context of `stream` current until fg_context_leave. For a default stream that is the
// thread's context if it is on `device`; a thread without one gets the device's primary context.
// With `any`, so does a thread whose context is on another device; without, that is an error.
fg_status fg_context_enter(const fg_driver *driver, const fg_device *device, CUstream stream,
                           bool any, bool *pushed);
void fg_context_leave(const fg_driver *driver, bool pushed);

#endif
