// Runs forward and deterministic backward through the public API alone, from the pack that the
// argument names if there is one. Prints a hash of the results, and which libraries got loaded.
#include <cuda.h>
#include <flashgen/flashgen.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { N = 300, HEADS = 2, D = 64, ELEMENTS = N * HEADS * D, WORKSPACE_BYTES = 1 << 20 };
enum { Q, K, V, D_O, O, LSE, DQ, DK, DV, TENSORS };

static void check(int failed) {
    if (!failed) return;
    printf("failed with %d: %s\n", failed, fg_last_error());
    exit(EXIT_FAILURE);
}

static int is_loaded(const char *library) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    int found = 0;
    while (maps && fgets(line, sizeof line, maps)) found |= strstr(line, library) != NULL;
    if (maps) fclose(maps);
    return found;
}

static double milliseconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
    static uint16_t host[TENSORS][ELEMENTS];
    uint32_t state = 1;
    for (int i = 0; i < O * ELEMENTS; i++) { // bf16 from 0.25 to 4, of either sign
        state = state * 1664525 + 1013904223;
        host[i / ELEMENTS][i % ELEMENTS] =
            (uint16_t)(0x3e80 + (state >> 23) + (state >> 7 & 0x8000));
    }
    CUcontext context;
    CUdeviceptr memory = 0;
    check(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent(context) ||
          cuMemAlloc(&memory, sizeof host + WORKSPACE_BYTES) ||
          cuMemcpyHtoD(memory, host, sizeof host));
    uint16_t(*t)[ELEMENTS] = (void *)(uintptr_t)memory;
    const fg_args args = {.size = sizeof args,
                          .batch = 1,
                          .heads = HEADS,
                          .len_q = N,
                          .len_k = N,
                          .q = t[Q],
                          .k = t[K],
                          .v = t[V],
                          .o = t[O],
                          .lse = (float *)t[LSE],
                          .d_o = t[D_O],
                          .dq = t[DQ],
                          .dk = t[DK],
                          .dv = t[DV],
                          .workspace = t[TENSORS],
                          .workspace_bytes = WORKSPACE_BYTES};

    const double start = milliseconds();
    if (argc > 1) check(fg_engine_add_pack_file(NULL, argv[1]));
    for (int32_t pass = FG_PASS_FORWARD; pass <= FG_PASS_BACKWARD; pass++) {
        const fg_problem problem = {.size = sizeof problem,
                                    .pass = pass,
                                    .dtype = FG_DTYPE_BF16,
                                    .head_dim = D,
                                    .causal = FG_CAUSAL_BOTTOM_RIGHT,
                                    .deterministic = 1,
                                    .batch = args.batch,
                                    .heads = args.heads,
                                    .len_q = N};
        fg_plan *plan;
        check(fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &plan));
        if (pass == FG_PASS_FORWARD) printf("first plan after %.1f ms\n", milliseconds() - start);
        check(fg_execute(plan, &args, NULL));
        printf("tiling %s\n", fg_plan_tiling(plan));
        fg_plan_destroy(plan);
    }
    check((int)cuMemcpyDtoH(host, memory, sizeof host));

    uint64_t hash = 0;
    for (int i = O * ELEMENTS; i < TENSORS * ELEMENTS; i++)
        hash = hash * 1000003 + host[i / ELEMENTS][i % ELEMENTS];
    printf("results %016" PRIx64 "\nnvrtc %d, lua %d\n", hash, is_loaded("libnvrtc"),
           is_loaded("liblua"));
    return hash == 0;
}
