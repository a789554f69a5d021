#include "tests/host/ramp.h"

#include <string.h>

#include "autotune/reference/numbers.h"

enum { N = 70, HEADS = 2, D = 16, WORKSPACE_BYTES = 1024 };
enum { ZEROS, V, O, TENSORS };
typedef uint16_t tensor[N][HEADS * D];

const fg_problem RAMP_PROBLEM = {.size = sizeof(fg_problem),
                                 .dtype = FG_DTYPE_F16,
                                 .causal = FG_CAUSAL_BOTTOM_RIGHT,
                                 .head_dim = D,
                                 .len_q = N};

fg_status ramp_create(int base, ramp *r) {
    *r = (ramp){.base = base};
    tensor host[TENSORS] = {0};
    memset(host[O], 0xff, sizeof(tensor));
    for (int j = 0; j < N; j++) {
        for (int c = 0; c < HEADS * D; c++)
            host[V][j][c] = fg_encode(FG_DTYPE_F16, (float)(base + j));
    }
    FG_TRY(fg_driver_get(&r->driver));
    FG_TRY(FG_CU(r->driver, cuStreamCreate, &r->stream, CU_STREAM_DEFAULT));
    FG_TRY(FG_CU(r->driver, cuMemAlloc, &r->memory, sizeof host + WORKSPACE_BYTES));
    tensor *device = (tensor *)(uintptr_t)r->memory;
    r->args = (fg_args){.size = sizeof(fg_args),
                        .batch = 1,
                        .heads = HEADS,
                        .len_q = N,
                        .len_k = N,
                        .q = device[ZEROS],
                        .k = device[ZEROS],
                        .v = device[V],
                        .o = device[O],
                        .workspace = device + TENSORS,
                        .workspace_bytes = WORKSPACE_BYTES};
    return FG_CU(r->driver, cuMemcpyHtoD, r->memory, host, sizeof host);
}

void ramp_destroy(ramp *r) {
    if (r->stream) r->driver->cuStreamDestroy(r->stream);
    if (r->memory) r->driver->cuMemFree(r->memory);
    *r = (ramp){0};
}

fg_status ramp_check(const ramp *r) {
    tensor o;
    FG_TRY(FG_CU(r->driver, cuStreamSynchronize, r->stream));
    FG_TRY(FG_CU(r->driver, cuMemcpyDtoH, o, (uintptr_t)r->args.o, sizeof o));
    for (int i = 0; i < N; i++) {
        for (int c = 0; c < HEADS * D; c++) {
            if (o[i][c] != fg_encode(FG_DTYPE_F16, (float)r->base + (float)i / 2))
                return FG_FAIL(FG_ERROR_CORRUPT, "row %d of the ramp holds %#x", i, o[i][c]);
        }
    }
    memset(o, 0xff, sizeof o);
    return FG_CU(r->driver, cuMemcpyHtoD, (uintptr_t)r->args.o, o, sizeof o);
}

fg_status ramp_run(const ramp *r, const fg_plan *plan) {
    FG_TRY(fg_execute(plan, &r->args, r->stream));
    return ramp_check(r);
}

fg_status ramp_plan_and_run(const ramp *r, fg_engine *engine) {
    fg_plan *plan;
    FG_TRY(fg_plan_create(engine, &RAMP_PROBLEM, FG_CURRENT_DEVICE, &plan));
    const fg_status status = ramp_run(r, plan);
    fg_plan_destroy(plan);
    return status;
}

fg_status enter_primary(void) {
    const fg_driver *driver;
    CUcontext context;
    FG_TRY(fg_driver_get(&driver));
    FG_TRY(FG_CU(driver, cuDevicePrimaryCtxRetain, &context, 0));
    return FG_CU(driver, cuCtxPushCurrent, context);
}

void leave_context(void) {
    const fg_driver *driver;
    if (fg_driver_is_live(&driver)) fg_context_leave(driver, true);
}
