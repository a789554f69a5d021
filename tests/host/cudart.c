// As much of the CUDA runtime as the examples use, on the emulator driver.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdint.h>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

__attribute__((constructor)) static void enter_primary_context(void) {
    CUcontext context;
    if (!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0)) cuCtxPushCurrent(context);
}

const char *cudaGetErrorString(cudaError_t error) {
    const char *name;
    cuGetErrorName((CUresult)error, &name);
    return name;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    CUdeviceptr made = 0;
    const CUresult result = cuMemAlloc(&made, bytes);
    *address = (void *)(uintptr_t)made;
    return (cudaError_t)result;
}
cudaError_t cudaFree(void *address) { return (cudaError_t)cuMemFree((uintptr_t)address); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return (cudaError_t)(kind == cudaMemcpyHostToDevice ? cuMemcpyHtoD((uintptr_t)to, from, bytes)
                                                        : cuMemcpyDtoH(to, (uintptr_t)from, bytes));
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return (cudaError_t)cuStreamCreate(stream, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return (cudaError_t)cuStreamDestroy(stream); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return (cudaError_t)cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return (cudaError_t)cuStreamEndCapture(stream, graph);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *replay, cudaGraph_t graph,
                                 unsigned long long flags) {
    return (cudaError_t)cuGraphInstantiateWithFlags(replay, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t stream) {
    return (cudaError_t)cuGraphLaunch(replay, stream);
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return (cudaError_t)cuGraphDestroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay) {
    return (cudaError_t)cuGraphExecDestroy(replay);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
