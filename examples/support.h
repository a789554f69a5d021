// Checking calls, and bf16 on the host.
#ifndef EXAMPLES_SUPPORT_H
#define EXAMPLES_SUPPORT_H

#include <cuda_runtime_api.h>
#include <flashgen/flashgen.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(fg_status status) {
    if (status == FG_OK) return;
    fprintf(stderr, "flashgen: %s\n", fg_last_error());
    exit(EXIT_FAILURE);
}

static inline void check_cuda(cudaError_t error) {
    if (error == cudaSuccess) return;
    fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
    exit(EXIT_FAILURE);
}

// Device memory that holds a copy of `host`, unless that is NULL.
static inline void *on_device(const void *host, size_t bytes) {
    void *device;
    check_cuda(cudaMalloc(&device, bytes));
    if (host) check_cuda(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice));
    return device;
}

typedef uint16_t bf16;

// Exact for the small numbers in the examples.
static inline bf16 to_bf16(float x) {
    const union {
        float value;
        uint32_t bits;
    } both = {x};
    return (bf16)(both.bits >> 16);
}

#endif
