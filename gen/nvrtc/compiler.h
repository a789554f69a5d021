// From CUDA source to a cubin.
#ifndef FG_COMPILER_H
#define FG_COMPILER_H

#include "gen/nvrtc/api.h"
#include "runtime/launch/kernel.h"

// Whether it can make cubins that run on the architecture, such as sm_90a.
fg_status fg_compiler_targets(const fg_compiler *compiler, const char *arch);

// Sets kernel->key from everything that decides the cubin and how it is launched.
void fg_compiler_key(const fg_compiler *compiler, const char *source, const char *descriptor,
                     fg_kernel *kernel);

// Compiles for kernel->arch, and fills in the cubin and what the log says of it. If `ptx` is not
// NULL it gets the PTX, which the caller frees.
fg_status fg_compiler_run(const fg_compiler *compiler, const char *source, fg_kernel *kernel,
                          char **ptx);

#endif
