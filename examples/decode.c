// A decode loop on a paged KV cache. One step, append and attend, is captured as a CUDA graph and
// replayed: the lengths are in device memory, so the graph never changes.
#include <flashgen/warmup.h>

#include "support.h"

enum { BATCH = 2, HEADS = 8, KV_HEADS = 2, D = 64, PAGE_SIZE = 16, PAGES_EACH = 3 };
enum { PAGES = BATCH * PAGES_EACH, STEPS = PAGES_EACH * PAGE_SIZE };

// What changes from step to step. A model would compute it on the device.
typedef struct inputs {
    bf16 q[BATCH][HEADS * D], k[BATCH][KV_HEADS * D], v[BATCH][KV_HEADS * D];
    int32_t lengths[BATCH]; // with the new token
} inputs;

static cudaGraphExec_t capture_step(const inputs *in, bf16 *o, cudaStream_t stream) {
    const fg_problem decoding = {.size = sizeof decoding,
                                 .pass = FG_PASS_DECODE,
                                 .dtype = FG_DTYPE_BF16,
                                 .head_dim = D,
                                 .heads = HEADS,
                                 .heads_kv = KV_HEADS,
                                 .len_q = 1};
    fg_problem appending = decoding;
    appending.pass = FG_PASS_APPEND;
    fg_plan *append, *decode;
    check(fg_warm(NULL, (const fg_problem *[]){&decoding, &appending}, 2, FG_CURRENT_DEVICE));
    check(fg_plan_create(NULL, &appending, FG_CURRENT_DEVICE, &append));
    check(fg_plan_create(NULL, &decoding, FG_CURRENT_DEVICE, &decode));

    const int32_t block_table[BATCH][PAGES_EACH] = {{4, 0, 3}, {1, 5, 2}};
    const size_t cache_bytes = sizeof(bf16) * PAGES * PAGE_SIZE * KV_HEADS * D;
    const fg_args cache = {.size = sizeof cache,
                           .batch = BATCH,
                           .heads = HEADS,
                           .heads_kv = KV_HEADS,
                           .len_q = 1,
                           .len_k = STEPS,
                           .k_cache = on_device(NULL, cache_bytes),
                           .v_cache = on_device(NULL, cache_bytes),
                           .block_table = on_device(block_table, sizeof block_table),
                           .pages = PAGES,
                           .page_size = PAGE_SIZE,
                           .seqused_k = in->lengths};
    fg_args write = cache, read = cache;
    write.k = in->k, write.v = in->v;
    read.q = in->q, read.o = o;
    check(fg_workspace_size(decode, &read, &read.workspace_bytes));
    read.workspace = on_device(NULL, read.workspace_bytes);

    cudaGraph_t graph;
    cudaGraphExec_t step;
    check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    check(fg_execute(append, &write, stream));
    check(fg_execute(decode, &read, stream));
    check_cuda(cudaStreamEndCapture(stream, &graph));
    check_cuda(cudaGraphInstantiate(&step, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    fg_plan_destroy(append); // the engine keeps the kernels for the graph
    fg_plan_destroy(decode);
    return step;
}

int main(void) {
    static inputs host;
    static bf16 host_o[BATCH][HEADS * D];
    inputs *in = on_device(NULL, sizeof host);
    bf16 *o = on_device(NULL, sizeof host_o);
    cudaStream_t stream;
    check_cuda(cudaStreamCreate(&stream));
    cudaGraphExec_t step = capture_step(in, o, stream);

    // Queries are 0, and token t of request b has the values t + 50 b. So O is t / 2 + 50 b.
    int right = 0;
    for (int t = 0; t < STEPS; t++) {
        for (int b = 0; b < BATCH; b++) {
            host.lengths[b] = t + 1;
            for (int c = 0; c < KV_HEADS * D; c++) host.v[b][c] = to_bf16((float)(t + 50 * b));
        }
        check_cuda(cudaMemcpy(in, &host, sizeof host, cudaMemcpyHostToDevice));
        check_cuda(cudaGraphLaunch(step, stream));
        check_cuda(cudaMemcpy(host_o, o, sizeof host_o, cudaMemcpyDeviceToHost));
        int wrong = 0;
        for (int b = 0; b < BATCH; b++) {
            for (int c = 0; c < HEADS * D; c++)
                wrong += host_o[b][c] != to_bf16((float)(t + 100 * b) / 2);
        }
        right += !wrong;
    }
    check_cuda(cudaGraphExecDestroy(step));
    printf("%d of %d steps are right\n", right, STEPS);
    return right != STEPS;
}
