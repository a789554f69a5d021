// A small causal problem with an exact answer. Queries are zero and the values of key j are
// base + j, so query i must give base + i / 2.
#ifndef TESTS_RAMP_H
#define TESTS_RAMP_H

#include "runtime/os/driver.h"

extern const fg_problem RAMP_PROBLEM;

typedef struct ramp {
    const fg_driver *driver;
    CUstream stream;
    CUdeviceptr memory;
    int base;
    fg_args args;
} ramp;

// In the current context. Destroy it even if this fails.
fg_status ramp_create(int base, ramp *r);
void ramp_destroy(ramp *r);

// Waits, fails with FG_ERROR_CORRUPT unless the output is right, and spoils it for the next call.
fg_status ramp_check(const ramp *r);

// fg_execute on the ramp's stream, and that check; and the same with a plan made for the purpose.
fg_status ramp_run(const ramp *r, const fg_plan *plan);
fg_status ramp_plan_and_run(const ramp *r, fg_engine *engine);

// Makes device 0's primary context current, and undoes that.
fg_status enter_primary(void);
void leave_context(void);

#endif
