// Keeps NVRTC's habits from the host. NVRTC overflows small stacks, replaces signal handlers during
// its first compilation, and holds locks and globals that neither fork nor exit knows of.
#ifndef FG_NVRTC_GUARD_H
#define FG_NVRTC_GUARD_H

#include "gen/nvrtc/api.h"

// Gets that first compilation over with. From then on, exit waits for running ones.
fg_status fg_compiler_prime(const fg_compiler *compiler);

// nvrtcCompileProgram, on a thread of its own. The status says whether it could be called.
fg_status fg_compiler_call(const fg_compiler *compiler, nvrtcProgram program, int option_count,
                           const char *const *options, nvrtcResult *result);

// Brackets all other use of a program.
fg_status fg_compiler_enter(void);
void fg_compiler_leave(void);

#endif
