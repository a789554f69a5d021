// The usage log: a manifest of the kernels that an engine planned, and of the shapes that ran.
#ifndef FG_USAGE_H
#define FG_USAGE_H

#include "runtime/problem/request.h"

// What the log holds of one kernel. It lives as long as the log.
typedef struct fg_usage fg_usage;

// All zeros is no log. Threads may share it.
typedef struct fg_usage_log {
    char *path; // owned
    fg_usage *kernels;
} fg_usage_log;

// Adds the request's kernel, unless it is there. `usage` is NULL if there is no log.
fg_status fg_usage_add_plan(fg_usage_log *log, const fg_request *request, fg_usage **usage);

// Adds the shape of a validated call, unless one of its bucket and page size is there.
fg_status fg_usage_add_call(fg_usage *usage, const fg_request *request, const fg_args *args);

void fg_usage_log_release(fg_usage_log *log);

#endif
