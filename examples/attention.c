// Causal attention from a C program. Queries are zero and the values of key j are j, so query i
// must come out as the mean of 0 to i.
#include <cuda.h>
#include <flashgen/flashgen.h>
#include <stdio.h>

enum { N = 200, D = 128 };

static int attend(const void *q, const void *k, const void *v, void *o) {
    const fg_problem problem = {.size = sizeof problem,
                                .dtype = FG_DTYPE_BF16,
                                .head_dim = D,
                                .causal = FG_CAUSAL_BOTTOM_RIGHT};
    const fg_args args = {.size = sizeof args,
                          .batch = 1,
                          .heads = 1,
                          .len_q = N,
                          .len_k = N,
                          .q = q,
                          .k = k,
                          .v = v,
                          .o = o};
    fg_plan *plan;
    fg_status status = fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &plan);
    if (status == FG_OK) status = fg_execute(plan, &args, NULL);
    if (status != FG_OK) fprintf(stderr, "%s\n", fg_last_error());
    fg_plan_destroy(plan);
    return status;
}

// Exact for the small numbers here.
static uint16_t to_bf16(float x) {
    const union {
        float value;
        uint32_t bits;
    } both = {x};
    return (uint16_t)(both.bits >> 16);
}

int main(void) {
    enum { Q, K, V, O, TENSORS };
    static uint16_t host[TENSORS][N][D];
    for (int j = 0; j < N; j++) {
        for (int c = 0; c < D; c++) host[V][j][c] = to_bf16((float)j);
    }

    CUcontext context;
    CUdeviceptr memory;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent(context) ||
        cuMemAlloc(&memory, sizeof host) || cuMemcpyHtoD(memory, host, sizeof host)) {
        fputs("this example needs a GPU\n", stderr);
        return 1;
    }
    uint16_t(*device)[N][D] = (void *)(uintptr_t)memory;
    if (attend(device[Q], device[K], device[V], device[O]) != FG_OK) return 1;
    if (cuMemcpyDtoH(host, memory, sizeof host) || cuMemFree(memory)) return 1;

    int wrong = 0;
    for (int i = 0; i < N; i++) wrong += host[O][i][D - 1] != to_bf16((float)i / 2);
    printf("%d of %d rows are right\n", N - wrong, N);
    return wrong != 0;
}
