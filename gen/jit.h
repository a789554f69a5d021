// From a request to a compiled kernel, through the caches. This is libflashgen's fg_provide.
#ifndef FG_JIT_H
#define FG_JIT_H

#include "runtime/engine.h"

// A problem without an architecture is aimed at the current device, or at sm_90a if there is none.
fg_status fg_request_for_here(const fg_problem *problem, fg_request *request);

#endif
