// As much of the CUDA runtime as a small program needs around its calls of flashgen. Its types and
// error codes are the driver's, so this needs none of the runtime's headers.
#include <cstring>
#include <cuda.h>

namespace {

enum Direction { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST };

// As the real runtime does, it gives a thread without a context that of device 0.
void enter() {
    CUcontext context = nullptr;
    if (cuInit(0) || cuCtxGetCurrent(&context) || context) return;
    if (!cuDevicePrimaryCtxRetain(&context, 0)) cuCtxPushCurrent(context);
}

CUdeviceptr number(const void *address) { return reinterpret_cast<CUdeviceptr>(address); }

} // namespace

#pragma GCC visibility push(default)
extern "C" {

const char *cudaGetErrorString(CUresult error) {
    const char *name;
    cuGetErrorName(error, &name);
    return name;
}

// Work is done by the time that it has been enqueued, and each call reports its own failure.
CUresult cudaGetLastError() { return CUDA_SUCCESS; }
CUresult cudaDeviceSynchronize() { return cuStreamSynchronize(nullptr); }
CUresult cudaStreamSynchronize(CUstream stream) { return cuStreamSynchronize(stream); }

CUresult cudaMalloc(void **address, size_t bytes) {
    enter();
    CUdeviceptr made = 0;
    const CUresult result = cuMemAlloc(&made, bytes);
    memcpy(address, &made, sizeof made);
    return result;
}
CUresult cudaFree(void *address) { return address ? cuMemFree(number(address)) : CUDA_SUCCESS; }

CUresult cudaMemcpy(void *to, const void *from, size_t bytes, int direction) {
    if (direction == HOST_TO_DEVICE) return cuMemcpyHtoD(number(to), from, bytes);
    if (direction == DEVICE_TO_HOST) return cuMemcpyDtoH(to, number(from), bytes);
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cudaStreamCreate(CUstream *stream) {
    enter();
    return cuStreamCreate(stream, 0);
}
CUresult cudaStreamDestroy(CUstream stream) { return cuStreamDestroy(stream); }

CUresult cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return cuStreamBeginCapture(stream, mode);
}
CUresult cudaStreamEndCapture(CUstream stream, CUgraph *graph) {
    return cuStreamEndCapture(stream, graph);
}
CUresult cudaGraphInstantiate(CUgraphExec *replay, CUgraph graph, unsigned long long flags) {
    return cuGraphInstantiateWithFlags(replay, graph, flags);
}
CUresult cudaGraphLaunch(CUgraphExec replay, CUstream stream) {
    return cuGraphLaunch(replay, stream);
}
CUresult cudaGraphDestroy(CUgraph graph) { return cuGraphDestroy(graph); }
CUresult cudaGraphExecDestroy(CUgraphExec replay) { return cuGraphExecDestroy(replay); }

} // extern "C"
#pragma GCC visibility pop
