// From the KV cache and the rotary embedding in fg_args to what kernels read.
#ifndef FG_SERVING_H
#define FG_SERVING_H

#include "runtime/problem/call.h"

// Validates them, and sets the cache and the rotary embedding in `bound`.
fg_status fg_serving_bind(const fg_request *request, const fg_call *call, fg_bound *bound);

#endif
