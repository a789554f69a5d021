// A host whose plan has no typical shape. It decodes from a paged cache on the device that the
// argument names: from several threads, and once under graph capture. Prints the plan's tiling.
#include <cuda.h>
#include <flashgen/flashgen.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 2, HEADS = 4, KV_HEADS = 2, D = 8, KEYS = 48, THREADS = 4, ONE = 0x3f80 };

typedef struct tensors {
    uint16_t q[BATCH * HEADS * D], cache[KEYS * KV_HEADS * D], o[THREADS][BATCH * HEADS * D];
    int32_t table[BATCH][KEYS];
    _Alignas(16) char workspace[THREADS][1 << 18];
} tensors;

static tensors host, *device;
static fg_plan *plan;

static void check(int failed) {
    if (!failed) return;
    printf("failed with %d: %s\n", failed, fg_last_error());
    exit(EXIT_FAILURE);
}

static fg_args step(size_t thread, int keys, int page_size) {
    return (fg_args){.size = sizeof(fg_args),
                     .batch = BATCH,
                     .heads = HEADS,
                     .heads_kv = KV_HEADS,
                     .len_q = 1,
                     .len_k = keys,
                     .q = device->q,
                     .o = device->o[thread],
                     .k_cache = device->cache,
                     .v_cache = device->cache,
                     .block_table = device->table[0],
                     .pages = KEYS / page_size,
                     .page_size = page_size,
                     .workspace = device->workspace[thread],
                     .workspace_bytes = sizeof host.workspace[0]};
}

static void *decode(void *thread) {
    for (int keys = KEYS; keys > KEYS - 3; keys--) { // all of one bucket
        const fg_args args = step((size_t)thread, keys, 8);
        check(fg_execute(plan, &args, NULL));
    }
    return NULL;
}

static void decode_in_a_graph(void) {
    const fg_args args = step(0, KEYS, 24);
    CUstream stream;
    CUgraph graph;
    check(cuStreamCreate(&stream, 0) ||
          cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    check(fg_execute(plan, &args, stream));
    check(cuStreamEndCapture(stream, &graph) || cuGraphDestroy(graph) || cuStreamDestroy(stream));
}

int main(int argc, char **argv) {
    const int ordinal = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 0;
    for (int i = 0; i < KEYS * KV_HEADS * D; i++) host.cache[i] = ONE;
    CUcontext context;
    CUdeviceptr memory = 0;
    check(cuInit(0) || cuDevicePrimaryCtxRetain(&context, ordinal) || cuCtxPushCurrent(context) ||
          cuMemAlloc(&memory, sizeof host) || cuMemcpyHtoD(memory, &host, sizeof host));
    device = (void *)(uintptr_t)memory;

    const fg_problem problem = {
        .size = sizeof problem, .pass = FG_PASS_DECODE, .dtype = FG_DTYPE_BF16, .head_dim = D};
    check(fg_plan_create(NULL, &problem, ordinal, &plan));
    fg_args refused = step(0, KEYS, 16);
    refused.workspace_bytes = 1;
    check(fg_execute(plan, &refused, NULL) != FG_ERROR_INVALID);

    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        check(pthread_create(&threads[i], NULL, decode, (void *)i));
    for (size_t i = 0; i < THREADS; i++) check(pthread_join(threads[i], NULL));
    decode_in_a_graph();
    printf("tiling %s\n", fg_plan_tiling(plan));
    fg_plan_destroy(plan);

    check((int)cuMemcpyDtoH(&host, memory, sizeof host));
    int wrong = 0; // every value is 1, and so is their mean
    for (int t = 0; t < THREADS; t++) {
        for (int i = 0; i < BATCH * HEADS * D; i++) wrong += host.o[t][i] != ONE;
    }
    return wrong != 0;
}
