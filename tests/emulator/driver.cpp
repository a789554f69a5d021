// A CUDA driver whose GPU is the emulator. Streams run their work at once, unless they capture it.
// $EMULATOR_SEED changes the order of threads, and $EMULATOR_DRIVER_VERSION the version that it
// reports.
#include <atomic>
#include <chrono>
#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <mutex>
#include <sys/mman.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include <cuda.h>
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);
extern "C" CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device);
// Green contexts, which headers before 12.5 lack.
struct CUgreenCtx_st;
struct CUdevResourceDesc_st;
// NOLINTBEGIN(readability-redundant-declaration,readability-inconsistent-declaration-parameter-name)
extern "C" {
CUresult cuGreenCtxCreate(CUgreenCtx_st **, CUdevResourceDesc_st *, CUdevice, unsigned);
CUresult cuGreenCtxDestroy(CUgreenCtx_st *);
CUresult cuGreenCtxStreamCreate(CUstream *, CUgreenCtx_st *, unsigned, int);
CUresult cuCtxFromGreenCtx(CUcontext *, CUgreenCtx_st *);
CUresult cuStreamGetCtx_v2(CUstream, CUcontext *, CUgreenCtx_st **);
}
// NOLINTEND(readability-redundant-declaration,readability-inconsistent-declaration-parameter-name)
#include "tests/emulator/control.h"
#pragma GCC visibility pop

#include "tests/emulator/faults.h"
#include "tests/emulator/machine.h"

using Clock = std::chrono::steady_clock;
using Job = std::function<CUresult()>;

struct CUctx_st {
    CUdevice device;
    std::atomic<bool> alive;
};
struct CUgreenCtx_st {
    CUctx_st context;
};
struct CUgraph_st {
    std::vector<Job> jobs;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    CUcontext context;
    std::unique_ptr<CUgraph_st> capture;
    bool spoilt;
    CUgreenCtx_st *green;
};
struct CUevent_st {
    Clock::time_point time;
};
struct CUkern_st {
    emulator::Kernel entry;
    std::array<std::atomic<int>, 4> shared_limit; // by device
};
struct CUlib_st {
    int file;
    void *code;
    std::deque<CUkern_st> kernels;
};

namespace {

constexpr int DEVICES = 4, DEFAULT_SHARED = 48 << 10, MOST_SHARED = 227 << 10;

constexpr int CAPABILITIES[DEVICES] = {90, 90, 75, 86}, AMPERE_SHARED = 99 << 10;

CUctx_st primaries[DEVICES] = {{0, false}, {1, false}, {2, false}, {3, false}};
CUctx_st created[64]; // a handle comes back only after all the others
std::atomic<size_t> creations;
std::atomic<pid_t> initialised_in;
thread_local std::vector<CUcontext> contexts;
thread_local CUstream capturing;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local std::string last_fault;
std::mutex gpu;
std::atomic<long> launches;

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? strtol(text, nullptr, 10) : otherwise;
}

int driver_version() { return static_cast<int>(setting("EMULATOR_DRIVER_VERSION", 13000)); }

bool is_default(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

#define TRY(call)                                                                                  \
    if (const CUresult refused = (call)) return refused

CUresult admit() {
    if (initialised_in && initialised_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    return emulator::call_fails() ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult admit_in_context() {
    TRY(admit());
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    return contexts.back()->alive ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

// For calls that allocate or synchronise, and so ruin a capture.
CUresult check_not_capturing() {
    if (!capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
    capturing->spoilt = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

template <class Action> CUresult guarded(Action action) {
    try {
        last_fault.clear();
        action();
        return CUDA_SUCCESS;
    } catch (const emulator::Fault &fault) {
        last_fault = fault.what();
        return CUDA_ERROR_LAUNCH_FAILED;
    }
}

CUresult enqueue(CUstream stream, const Job &job) {
    if (is_default(stream)) return job();
    if (stream->context != contexts.back()) return CUDA_ERROR_INVALID_HANDLE;
    if (!stream->capture) return job();
    stream->capture->jobs.push_back(job);
    return CUDA_SUCCESS;
}

template <class Handle> CUresult destroy(Handle handle) {
    delete handle;
    emulator::live_objects--;
    return admit();
}

template <class T, class U> CUresult give(T *to, U value) {
    *to = value;
    return CUDA_SUCCESS;
}

} // namespace

const char *emulator_last_fault() { return last_fault.c_str(); }
long emulator_launches() { return launches; }
long emulator_fail_call(long n) { return emulator::calls_to_failure.exchange(n); }
long emulator_live_objects() { return emulator::live_objects + static_cast<long>(contexts.size()); }

// The parameters keep this file's names, not the header's.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned) {
    TRY(admit());
    return give(&initialised_in, getpid());
}
CUresult cuDriverGetVersion(int *version) { return give(version, driver_version()); }
CUresult cuGetErrorName(CUresult error, const char **name) {
    if (error == CUDA_ERROR_INVALID_IMAGE)
        return give(name, "a cubin for a GPU, which the emulator cannot run");
    const bool explained = error == CUDA_ERROR_LAUNCH_FAILED && !last_fault.empty();
    return give(name, explained ? last_fault.c_str() : "an error of the emulator driver");
}

// ---- Devices and contexts ----

CUresult cuDeviceGetCount(int *count) {
    TRY(admit());
    return give(count, DEVICES);
}
CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    TRY(admit());
    return give(device, ordinal);
}
CUresult cuDeviceGetName(char *name, int room, CUdevice) {
    TRY(admit());
    snprintf(name, room, "CPU twin"); // stored tuning records know the device by this name
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    TRY(admit());
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return give(value, CAPABILITIES[device] / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return give(value, CAPABILITIES[device] % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, emulator::PROCESSORS);
    // Small, so that small problems already need several groups of heads.
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 512 << 10);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    TRY(admit());
    primaries[device].alive = true;
    return give(context, &primaries[device]);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    TRY(admit());
    *flags = 0;
    return give(active, primaries[device].alive.load());
}
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return give(&primaries[device].alive, false); }
CUresult cuCtxCreate_v2(CUcontext *context, unsigned, CUdevice device) {
    *context = &created[creations++ % std::size(created)];
    (*context)->device = device, (*context)->alive = true;
    return cuCtxPushCurrent(*context);
}
CUresult cuCtxDestroy(CUcontext context) {
    if (!contexts.empty() && contexts.back() == context) contexts.pop_back();
    return give(&context->alive, false);
}
CUresult cuGreenCtxCreate(CUgreenCtx_st **green, CUdevResourceDesc_st *, CUdevice device,
                          unsigned) {
    TRY(admit());
    return give(green, emulator::counted(new CUgreenCtx_st{{device, true}}));
}
CUresult cuGreenCtxDestroy(CUgreenCtx_st *green) { return destroy(green); }
CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx_st *green) {
    TRY(admit());
    return give(context, &green->context);
}
CUresult cuCtxGetCurrent(CUcontext *context) {
    TRY(admit());
    return give(context, contexts.empty() ? nullptr : contexts.back());
}
CUresult cuCtxGetDevice(CUdevice *device) {
    TRY(admit_in_context());
    return give(device, contexts.back()->device);
}
CUresult cuCtxPushCurrent(CUcontext context) {
    TRY(admit());
    contexts.push_back(context);
    return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext *context) {
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    *context = contexts.back();
    contexts.pop_back();
    return admit();
}

// ---- Code ----

// The image is a shared library of the host's, whose section headers come last.
CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *, void **, unsigned,
                           CUlibraryOption *, void **, unsigned) {
    TRY(admit());
    TRY(check_not_capturing());
    const auto *header = static_cast<const Elf64_Ehdr *>(image);
    const auto size =
        static_cast<ssize_t>(header->e_shoff + size_t{header->e_shnum} * header->e_shentsize);
    const int file = memfd_create("kernel", MFD_CLOEXEC);
    void *code =
        write(file, image, size) == size
            ? dlopen(emulator::text("/proc/self/fd/%d", file).c_str(), RTLD_NOW | RTLD_LOCAL)
            : nullptr;
    if (code) return give(library, emulator::counted(new CUlib_st{file, code, {}}));
    close(file);
    return CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuLibraryUnload(CUlibrary library) {
    dlclose(library->code);
    close(library->file);
    return destroy(library);
}
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    TRY(admit());
    void *entry = dlsym(library->code, name);
    if (!entry) return CUDA_ERROR_NOT_FOUND;
    *kernel = &library->kernels.emplace_back();
    (*kernel)->entry = reinterpret_cast<emulator::Kernel>(entry);
    for (std::atomic<int> &limit : (*kernel)->shared_limit) limit = DEFAULT_SHARED;
    return CUDA_SUCCESS;
}
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    TRY(admit_in_context());
    return give(function, reinterpret_cast<CUfunction>(kernel));
}
CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
    TRY(admit());
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
        value > (device == EMULATOR_AMPERE_DEVICE ? AMPERE_SHARED : MOST_SHARED)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    return give(&kernel->shared_limit[device], value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **) {
    const unsigned blocks = config->gridDimX, threads = config->blockDimX,
                   shared_bytes = config->sharedMemBytes;
    TRY(admit_in_context());
    const auto *kernel = reinterpret_cast<CUkernel>(function);
    if (blocks < 1 || blocks > INT32_MAX || threads % emulator::LANES || threads > 1024 ||
        config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ != 1 ||
        static_cast<int>(shared_bytes) > kernel->shared_limit[contexts.back()->device]) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    emulator::Grid grid{blocks, static_cast<int>(threads), shared_bytes, 1, false};
    for (const CUlaunchAttribute *a = config->attrs; a < config->attrs + config->numAttrs; a++) {
        if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
            grid.programmatic = a->value.programmaticStreamSerializationAllowed;
        } else if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
            grid.cluster = a->value.clusterDim.x;
        } else {
            return CUDA_ERROR_INVALID_VALUE;
        }
    }
    if (grid.cluster < 1 || grid.cluster > 8 || blocks % grid.cluster ||
        (grid.cluster > 1 && CAPABILITIES[contexts.back()->device] < 90)) {
        return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    }
    const auto argument = std::make_shared<emulator::Argument>(
        *static_cast<const emulator::Argument *>(arguments[0]));
    return enqueue(config->hStream, [=] {
        const std::lock_guard alone(gpu);
        const emulator::u64 seed = setting("EMULATOR_SEED", 1) * 1000003 + launches++;
        return guarded([&] { emulator::run_grid(kernel->entry, *argument, grid, seed); });
    });
}

// ---- Memory ----

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    TRY(admit_in_context());
    TRY(check_not_capturing());
    *address = emulator::allocate_global(bytes);
    emulator::live_objects += *address != 0;
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemFree(CUdeviceptr address) {
    if (!emulator::free_global(address)) return CUDA_ERROR_INVALID_VALUE;
    emulator::live_objects--;
    return admit();
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    TRY(admit());
    TRY(check_not_capturing());
    return guarded([&] { memcpy(emulator::global_at(to, bytes, 1), from, bytes); });
}
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    TRY(admit());
    TRY(check_not_capturing());
    return guarded([&] { memcpy(to, emulator::global_at(from, bytes, 1), bytes); });
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
    TRY(admit_in_context());
    return enqueue(stream, [=] {
        return guarded([&] {
            std::fill_n(reinterpret_cast<unsigned *>(emulator::global_at(to, 4 * count, 4)), count,
                        word);
        });
    });
}

// Refuses what the real driver does, and whatever the emulator does not model.
CUresult cuTensorMapEncodeTiled(CUtensorMap *opaque, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *extents, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
    TRY(admit_in_context());
    emulator::TensorMap map{emulator::TensorMap::MAGIC,
                            16U << swizzle,
                            reinterpret_cast<emulator::u64>(address),
                            {},
                            {1U << type},
                            {}};
    bool valid = reinterpret_cast<uintptr_t>(opaque) % 64 == 0 &&
                 type <= CU_TENSOR_MAP_DATA_TYPE_UINT32 && rank == emulator::TensorMap::RANK &&
                 map.address % 16 == 0 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                 swizzle <= CU_TENSOR_MAP_SWIZZLE_128B &&
                 fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE && map.strides[0] * box[0] % 16 == 0 &&
                 (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || map.strides[0] * box[0] <= map.swizzle);
    for (cuuint32_t axis = 0; valid && axis < rank; axis++) {
        map.extents[axis] = extents[axis];
        map.box[axis] = box[axis];
        if (axis > 0) map.strides[axis] = strides[axis - 1];
        valid = extents[axis] >= 1 && extents[axis] <= 1ULL << 32 && box[axis] >= 1 &&
                box[axis] <= 256 && steps[axis] == 1 &&
                (axis == 0 || (map.strides[axis] % 16 == 0 && map.strides[axis] < 1ULL << 40));
    }
    if (!valid) return CUDA_ERROR_INVALID_VALUE;
    static_assert(sizeof map <= sizeof *opaque);
    memcpy(opaque, &map, sizeof map);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *opaque, void *address) {
    TRY(admit_in_context());
    emulator::TensorMap map;
    memcpy(&map, opaque, sizeof map);
    map.address = reinterpret_cast<emulator::u64>(address);
    if (map.magic != emulator::TensorMap::MAGIC || map.address % 16)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(opaque, &map, sizeof map);
    return CUDA_SUCCESS;
}

// ---- Streams, events and graphs ----

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    TRY(admit_in_context());
    return give(stream, emulator::counted(new CUstream_st{contexts.back(), {}, false, nullptr}));
}
CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx_st *green, unsigned, int) {
    TRY(admit());
    return give(stream, emulator::counted(new CUstream_st{&green->context, {}, false, green}));
}
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    TRY(admit());
    if (stream->green && driver_version() < 13000) return CUDA_ERROR_NOT_SUPPORTED;
    return give(context, stream->context);
}
CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx_st **green) {
    TRY(admit());
    *green = stream->green;
    return give(context, *green ? &primaries[stream->context->device] : stream->context);
}
CUresult cuStreamSynchronize(CUstream) {
    TRY(admit());
    return check_not_capturing();
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    TRY(admit());
    return give(event, emulator::counted(new CUevent_st));
}
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream) {
    TRY(admit());
    return give(&event->time, Clock::now());
}
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    TRY(admit());
    return give(milliseconds,
                std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    const CUresult result = admit();
    if (!result || *mode != CU_STREAM_CAPTURE_MODE_RELAXED) std::swap(*mode, capture_mode);
    return result;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    TRY(admit());
    stream->capture = std::make_unique<CUgraph_st>();
    stream->spoilt = false;
    return give(&capturing, stream);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    capturing = nullptr;
    if (stream->spoilt || admit()) stream->capture.reset();
    *graph = emulator::counted(stream->capture.release());
    return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *replay, CUgraph graph, unsigned long long) {
    TRY(admit());
    return give(replay, emulator::counted(new CUgraphExec_st{*graph}));
}
CUresult cuGraphLaunch(CUgraphExec replay, CUstream) {
    TRY(admit());
    for (const Job &job : replay->jobs) TRY(job());
    return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec replay) { return destroy(replay); }

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
