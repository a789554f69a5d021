// The TMA descriptors of one launch.
#ifndef FG_TENSOR_MAPS_H
#define FG_TENSOR_MAPS_H

#include "runtime/call.h"
#include "runtime/plan.h"

typedef struct fg_tensor_maps {
    fg_tensor_map q, k, v, d_o, out[2];
    int q_box, k_box; // that the inputs' are for
} fg_tensor_maps;

// For a launch that has boxes, with the plan's context current. `maps` is zero, or another launch's
// of this call, and those that suit this one stay. It also chooses the boxes of a KV cache.
fg_status fg_tensor_maps_encode(const fg_plan *plan, const fg_call *call, const fg_launch *launch,
                                fg_cache *cache, fg_tensor_maps *maps);

void fg_tensor_maps_bind(const fg_tensor_maps *maps, fg_params *params);

#endif
