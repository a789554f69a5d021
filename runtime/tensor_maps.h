// The TMA descriptors of one launch.
#ifndef FG_TENSOR_MAPS_H
#define FG_TENSOR_MAPS_H

#include "runtime/call.h"
#include "runtime/plan.h"

// The plan's context is current.
fg_status fg_tensor_maps_bind(const fg_plan *plan, const fg_call *call, const fg_launch *launch,
                              fg_params *params);

#endif
