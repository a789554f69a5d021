// The TMA descriptors of one launch.
#ifndef FG_TENSOR_MAPS_H
#define FG_TENSOR_MAPS_H

#include "runtime/engine/plan.h"
#include "runtime/problem/call.h"

typedef struct fg_tensor_maps {
    fg_tensor_map q, d_o, k, v, out[2];
    const struct fg_tensor_maps *queries, *keys; // whose q and d_o, and whose k and v, it uses
    const fg_launch *launch;
} fg_tensor_maps;

// For a launch that has boxes, with the plan's context current. `other` is NULL, or another
// launch's of this call, which lends those that suit. It also chooses the boxes of a KV cache.
fg_status fg_tensor_maps_encode(const fg_plan *plan, const fg_call *call, const fg_launch *launch,
                                const fg_tensor_maps *other, fg_cache *cache, fg_tensor_maps *maps);

void fg_tensor_maps_bind(const fg_tensor_maps *maps, fg_params *params);

#endif
