// A CUDA driver whose GPU is the emulator. Streams run their work at once, unless they capture it.
// $TWIN_SEED changes the order of threads, and $TWIN_DRIVER_VERSION the version that it reports.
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
#include "tests/twin/control.h"
#pragma GCC visibility pop

#include "tests/twin/machine.h"

using Clock = std::chrono::steady_clock;
using Job = std::function<CUresult()>;

struct CUctx_st {
    CUdevice device;
};
struct CUgraph_st {
    std::vector<Job> jobs;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    CUcontext context;
    std::unique_ptr<CUgraph_st> capture;
    bool spoilt;
};
struct CUevent_st {
    Clock::time_point time;
};
struct CUkern_st {
    twin::Kernel entry;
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

CUctx_st primaries[DEVICES] = {{0}, {1}, {2}, {3}};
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

bool is_default(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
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
    } catch (const twin::Fault &fault) {
        last_fault = fault.what();
        return CUDA_ERROR_LAUNCH_FAILED;
    }
}

CUresult enqueue(CUstream stream, const Job &job) {
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    if (is_default(stream)) return job();
    if (stream->context != contexts.back()) return CUDA_ERROR_INVALID_HANDLE;
    if (!stream->capture) return job();
    stream->capture->jobs.push_back(job);
    return CUDA_SUCCESS;
}

template <class Handle> CUresult destroy(Handle handle) {
    delete handle;
    return CUDA_SUCCESS;
}

template <class T, class U> CUresult give(T *to, U value) {
    *to = value;
    return CUDA_SUCCESS;
}

} // namespace

const char *twin_last_fault() { return last_fault.c_str(); }
long twin_launches() { return launches; }

// The parameters keep this file's names, not the header's.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) {
    return give(version, static_cast<int>(setting("TWIN_DRIVER_VERSION", 13000)));
}
CUresult cuGetErrorName(CUresult error, const char **name) {
    const bool explained = error == CUDA_ERROR_LAUNCH_FAILED && !last_fault.empty();
    return give(name, explained ? last_fault.c_str() : "an error of the twin driver");
}

// ---- Devices and contexts ----

CUresult cuDeviceGetCount(int *count) { return give(count, DEVICES); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetName(char *name, int room, CUdevice) {
    snprintf(name, room, "CPU twin");
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return give(value, CAPABILITIES[device] / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return give(value, CAPABILITIES[device] % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, twin::PROCESSORS);
    // Small, so that small problems already need several groups of heads.
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 512 << 10);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return give(context, &primaries[device]);
}
CUresult cuCtxGetCurrent(CUcontext *context) {
    return give(context, contexts.empty() ? nullptr : contexts.back());
}
CUresult cuCtxGetDevice(CUdevice *device) {
    return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : give(device, contexts.back()->device);
}
CUresult cuCtxPushCurrent(CUcontext context) {
    contexts.push_back(context);
    return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext *context) {
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    *context = contexts.back();
    contexts.pop_back();
    return CUDA_SUCCESS;
}

// ---- Code ----

// The image is a shared library of the host's, whose section headers come last.
CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *, void **, unsigned,
                           CUlibraryOption *, void **, unsigned) {
    if (const CUresult refused = check_not_capturing()) return refused;
    const auto *header = static_cast<const Elf64_Ehdr *>(image);
    const auto size =
        static_cast<ssize_t>(header->e_shoff + size_t{header->e_shnum} * header->e_shentsize);
    const int file = memfd_create("kernel", MFD_CLOEXEC);
    void *code = write(file, image, size) == size
                     ? dlopen(twin::text("/proc/self/fd/%d", file).c_str(), RTLD_NOW | RTLD_LOCAL)
                     : nullptr;
    if (code) return give(library, new CUlib_st{file, code, {}});
    close(file);
    return CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuLibraryUnload(CUlibrary library) {
    dlclose(library->code);
    close(library->file);
    return destroy(library);
}
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    void *entry = dlsym(library->code, name);
    if (!entry) return CUDA_ERROR_NOT_FOUND;
    *kernel = &library->kernels.emplace_back();
    (*kernel)->entry = reinterpret_cast<twin::Kernel>(entry);
    for (std::atomic<int> &limit : (*kernel)->shared_limit) limit = DEFAULT_SHARED;
    return CUDA_SUCCESS;
}
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT
                            : give(function, reinterpret_cast<CUfunction>(kernel));
}
CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
        value > (device == TWIN_AMPERE_DEVICE ? AMPERE_SHARED : MOST_SHARED)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    return give(&kernel->shared_limit[device], value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **) {
    const unsigned blocks = config->gridDimX, threads = config->blockDimX,
                   shared_bytes = config->sharedMemBytes;
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    const auto *kernel = reinterpret_cast<CUkernel>(function);
    if (blocks < 1 || blocks > INT32_MAX || threads % twin::LANES || threads > 1024 ||
        config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ != 1 ||
        static_cast<int>(shared_bytes) > kernel->shared_limit[contexts.back()->device]) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    const auto params = std::make_shared<fg_params>(*static_cast<const fg_params *>(arguments[0]));
    return enqueue(config->hStream, [=] {
        const std::lock_guard alone(gpu);
        const twin::u64 seed = setting("TWIN_SEED", 1) * 1000003 + launches++;
        return guarded([&] {
            twin::run_grid(kernel->entry, *params, blocks, static_cast<int>(threads), shared_bytes,
                           seed);
        });
    });
}

// ---- Memory ----

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    if (const CUresult refused = check_not_capturing()) return refused;
    *address = twin::allocate_global(bytes);
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemFree(CUdeviceptr address) {
    return twin::free_global(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    if (const CUresult refused = check_not_capturing()) return refused;
    return guarded([&] { memcpy(twin::global_at(to, bytes, 1), from, bytes); });
}
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    if (const CUresult refused = check_not_capturing()) return refused;
    return guarded([&] { memcpy(to, twin::global_at(from, bytes, 1), bytes); });
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
    return enqueue(stream, [=] {
        return guarded([&] {
            std::fill_n(reinterpret_cast<unsigned *>(twin::global_at(to, 4 * count, 4)), count,
                        word);
        });
    });
}

// Refuses what the real driver does, and whatever the twins do not model.
CUresult cuTensorMapEncodeTiled(CUtensorMap *opaque, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *extents, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    twin::TensorMap map{
        twin::TensorMap::MAGIC, 16U << swizzle, reinterpret_cast<twin::u64>(address), {}, {2}, {}};
    bool valid = reinterpret_cast<uintptr_t>(opaque) % 64 == 0 &&
                 type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == twin::TensorMap::RANK &&
                 map.address % 16 == 0 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                 swizzle >= CU_TENSOR_MAP_SWIZZLE_32B && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B &&
                 fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE && 2 * box[0] <= map.span;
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

// ---- Streams, events and graphs ----

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT
                            : give(stream, new CUstream_st{contexts.back(), {}, false});
}
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    return give(context, stream->context);
}
CUresult cuStreamSynchronize(CUstream) { return check_not_capturing(); }

CUresult cuEventCreate(CUevent *event, unsigned) { return give(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream) { return give(&event->time, Clock::now()); }
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return give(milliseconds,
                std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    stream->capture = std::make_unique<CUgraph_st>();
    stream->spoilt = false;
    return give(&capturing, stream);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    capturing = nullptr;
    if (stream->spoilt) stream->capture.reset();
    *graph = stream->capture.release();
    return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *replay, CUgraph graph, unsigned long long) {
    return give(replay, new CUgraphExec_st{*graph});
}
CUresult cuGraphLaunch(CUgraphExec replay, CUstream) {
    for (const Job &job : replay->jobs) {
        if (const CUresult failed = job()) return failed;
    }
    return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec replay) { return destroy(replay); }

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
