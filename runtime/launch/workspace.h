// How many blocks a call launches, and what they keep in its workspace.
#ifndef FG_WORKSPACE_H
#define FG_WORKSPACE_H

#include "runtime/engine/plan.h"
#include "runtime/problem/call.h"

// Checks the caller's workspace, divides the call to fit it, and points `params` into it.
fg_status fg_workspace_bind(const fg_plan *plan, fg_call *call, fg_params *params);

uint64_t fg_tile_map_bytes(const fg_plan *plan, const fg_call *call);
int fg_map_pitch(const fg_call *call);

// Refuses a call that needs more blocks than a grid has, from a kernel whose blocks do not loop.
fg_status fg_check_blocks(const fg_plan *plan, const fg_call *call, const fg_launch *launch);

// At least one, since blocks also zero the counters and clear padding.
unsigned fg_count_blocks(const fg_plan *plan, const fg_call *call, const fg_launch *launch);

#endif
