// NVRTC, opened at run time.
#ifndef FG_COMPILER_H
#define FG_COMPILER_H

#include <nvrtc.h>

#include "runtime/launch/kernel.h"

// clang-format off
#define FG_NVRTC_FUNCTIONS(X)                                                                      \
    X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs)  \
    X(nvrtcCreateProgram) X(nvrtcCompileProgram) X(nvrtcDestroyProgram)                            \
    X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog)                                                \
    X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)
// clang-format on

typedef struct fg_compiler {
    FG_NVRTC_FUNCTIONS(FG_POINTER_TO)
    int version; // 1000 * major + 10 * minor
    const char *path;
    uint64_t fingerprint; // tells builds apart, since the version has no patch level
} fg_compiler;

fg_status fg_compiler_open(const char *path, fg_compiler *compiler);

// The process's NVRTC: $FLASHGEN_NVRTC, else the first that is found.
fg_status fg_compiler_get(const fg_compiler **compiler);

// Whether it can make cubins that run on the architecture, such as sm_90a.
fg_status fg_compiler_targets(const fg_compiler *compiler, const char *arch);

typedef struct fg_compiler_options {
    char arch[FG_ARCH_BYTES + 8];
    const char *list[8];
    int count;
    int shaping; // so many, from the first, can change the cubin
} fg_compiler_options;

void fg_compiler_choose_options(const fg_compiler *compiler, const char *arch,
                                fg_compiler_options *options);

// Sets kernel->key from everything that decides the cubin and how it is launched.
void fg_compiler_key(const fg_compiler *compiler, const char *source, const char *descriptor,
                     fg_kernel *kernel);

// Compiles for kernel->arch, and fills in the cubin and what the log says of it. If `ptx` is not
// NULL it gets the PTX, which the caller frees.
fg_status fg_compiler_run(const fg_compiler *compiler, const char *source, fg_kernel *kernel,
                          char **ptx);

#endif
