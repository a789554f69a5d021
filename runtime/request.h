// A validated problem: what goes into the kernel, and what steers the choice of its tiling.
#ifndef FG_REQUEST_H
#define FG_REQUEST_H

#include "runtime/driver.h"

enum { FG_SPEC_BYTES = 128, FG_ARCH_BYTES = 16, FG_TILING_BYTES = 256 };

// Sizes rounded up to powers of two, so that a model sees few of them.
typedef struct fg_bucket {
    int len_q, len_k;
    int heads; // query heads of the whole batch
    int group; // query heads per key head
} fg_bucket;

typedef struct fg_request {
    char spec[FG_SPEC_BYTES]; // names the fields up to `deterministic`
    bool backward;
    const char *dtype;
    int d_qk, d_v;
    bool causal, packed, deterministic;

    bool top_left;            // an argument of the kernel
    char arch[FG_ARCH_BYTES]; // empty until it is known
    char tiling[FG_TILING_BYTES];
    fg_bucket bucket;
} fg_request;

// Reads the caller's struct, whatever its size.
fg_status fg_problem_read(const fg_problem *theirs, fg_problem *problem);

fg_status fg_request_from(const fg_problem *problem, fg_request *request);

// Sets the request's architecture to the device's, or checks that the one it has runs there.
fg_status fg_request_target(fg_request *request, const fg_device *device);

// Whether the two are served by the same kernels.
bool fg_request_same(const fg_request *a, const fg_request *b);

#endif
