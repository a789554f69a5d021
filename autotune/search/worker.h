// The process that runs candidates for the tuner. A GPU fault ruins its process, and a hung kernel
// can only be stopped by killing it, so neither may happen in the host's.
#ifndef FG_WORKER_H
#define FG_WORKER_H

#include <limits.h>
#include <sys/types.h>

#include "autotune/trial/bench.h"

// The two sides are built together, and send these as they are over the worker's descriptor 0.
typedef struct fg_worker_setup {
    char version[32];
    char cache_dir[PATH_MAX], nvrtc[PATH_MAX];
    uint64_t cache_limit;
    int32_t device;
    fg_problem problem; // with a shape, and without strings
    bool ragged;        // time it on fg_case_around_mean
    char tiling[FG_TILING_BYTES], family[8], variant[FG_LARGEST_VARIANT + 1];
} fg_worker_setup;

typedef struct fg_worker_order {
    char tiling[FG_TILING_BYTES];
    bool check; // before timing it
    fg_pace pace;
} fg_worker_order;

// Answers the setup, and each order.
typedef struct fg_worker_reply {
    fg_status status;
    double error; // over what is allowed; above 1, it was not timed
    double microseconds;
    char message[1024];
} fg_worker_reply;

typedef struct fg_worker {
    fg_worker_setup setup;
    pid_t pid; // 0: not running
    int socket;
    bool ready; // it has answered the setup
} fg_worker;

// Returns while the worker still prepares.
fg_status fg_worker_start(fg_worker *worker);
void fg_worker_stop(fg_worker *worker);

// Starts the worker if need be. `outcome` is "timed", "wrong", "fault" or "hang"; a status other
// than FG_OK means that no candidate can be run at all.
fg_status fg_worker_run(fg_worker *worker, const fg_worker_order *order, double seconds,
                        fg_worker_reply *reply, const char **outcome);

#endif
