// A validated problem: what goes into the kernel, and what steers the choice of its tiling.
#ifndef FG_REQUEST_H
#define FG_REQUEST_H

#include "runtime/driver.h"

enum { FG_SPEC_BYTES = 128, FG_ARCH_BYTES = 16, FG_TILING_BYTES = 256, FG_NAME_BYTES = 96 };

// A class of shapes that share a tiling. Each field is the bound of its class.
typedef struct fg_bucket {
    int len_q, len_k;
    int rows;  // queries of all heads and sequences: do they fill a GPU?
    int group; // query heads per key head
} fg_bucket;

enum { FG_BUCKETS = 6 * 6 * 2 * 2 };
fg_bucket fg_bucket_number(int i);
bool fg_bucket_same(fg_bucket a, fg_bucket b);

typedef struct fg_shape {
    int64_t batch, heads, heads_kv, len_q, len_k;
} fg_shape;

typedef struct fg_request {
    char spec[FG_SPEC_BYTES]; // names the fields up to `deterministic`
    bool backward;
    const char *dtype;
    int d_qk, d_v;
    bool causal, packed, deterministic;

    bool top_left;            // an argument of the kernel
    char arch[FG_ARCH_BYTES]; // empty until it is known
    char gpu[FG_NAME_BYTES];  // likewise; it selects tuning records
    char tiling[FG_TILING_BYTES];
    fg_shape shape; // the caller's, with what it left out filled in
    fg_bucket bucket;
} fg_request;

// Reads the caller's struct, whatever its size.
fg_status fg_problem_read(const fg_problem *theirs, fg_problem *problem);

fg_status fg_request_from(const fg_problem *problem, fg_request *request);

// Aims the request at a device, if there are kernels for it.
fg_status fg_request_target(fg_request *request, const fg_device *device);

// Both steps, for a device's ordinal.
fg_status fg_request_on(const fg_problem *problem, int32_t ordinal, fg_request *request,
                        const fg_driver **driver, fg_device *device);

// The kernel, as flags of the flashgen command. With `lua`, the kernel and its shape, as the fields
// of a manifest's entry.
void fg_request_spell(const fg_request *request, bool lua, char *text, size_t room);

// Whether the two are served by the same kernels.
bool fg_request_same(const fg_request *a, const fg_request *b);

#endif
