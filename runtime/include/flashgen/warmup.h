/* Asking whether a problem can be served, and having kernels ready before they are needed. */
#ifndef FLASHGEN_WARMUP_H
#define FLASHGEN_WARMUP_H

#include "flashgen/flashgen.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In this header only: aim at fg_problem.arch, and do not initialise CUDA. A process that does
 * nothing else can still fork children that use a GPU. */
#define FG_NO_DEVICE (-2)

/* FG_OK if the engine has a pack for the problem, or a kernel and a compiler for it. Otherwise the
 * status and message that fg_plan_create would give. It compiles and loads nothing. */
FG_API fg_status fg_supported(fg_engine *engine, const fg_problem *problem, int32_t device);

/* Finds or compiles the problems' kernels, on all cores, so that plans for them only have to load.
 * One problem's failure does not stop the others; the result is that of the first in the list. */
FG_API fg_status fg_warm(fg_engine *engine, const fg_problem *const *problems, int64_t count,
                         int32_t device);

/* The same in the background. Its threads make no CUDA calls, and take the problems in order.
 * Planning a problem meanwhile is fine: no kernel is compiled twice. */
typedef struct fg_warmup fg_warmup;

/* Copies the problems, and returns without waiting for them. `threads` is the most to use, or 0
 * for one for each core. A problem that is wrong fails by itself, in fg_warmup_wait. */
FG_API fg_status fg_warmup_start(fg_engine *engine, const fg_problem *const *problems,
                                 int64_t count, int32_t device, int32_t threads,
                                 fg_warmup **warmup);

#define FG_ALL_PROBLEMS (-1)

/* Waits for the problem with this index, and gives its status and message; or for all, and gives
 * what fg_warm would. After `seconds`, which may be 0 or infinite, it gives FG_NOT_READY. */
FG_API fg_status fg_warmup_wait(fg_warmup *warmup, int64_t index, double seconds);

/* Drops the problems that have not begun, and waits for those that have. */
FG_API void fg_warmup_destroy(fg_warmup *warmup);

#ifdef __cplusplus
}
#endif

#endif
