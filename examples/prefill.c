// Prefill into a paged KV cache. Two prompts of different lengths lie end to end. Append rotates
// their queries and keys and stores the keys and values, and forward then attends to the cache.
#include <math.h>

#include "support.h"

enum { BATCH = 2, HEADS = 4, KV_HEADS = 2, D = 64, PAGE_SIZE = 16, PAGES_EACH = 3 };
enum { PAGES = BATCH * PAGES_EACH, MOST_KEYS = PAGES_EACH * PAGE_SIZE };
enum { FIRST = 40, SECOND = 7, TOKENS = FIRST + SECOND };

typedef struct tensors {
    bf16 q[TOKENS][HEADS][D], k[TOKENS][KV_HEADS][D], v[TOKENS][KV_HEADS][D], o[TOKENS][HEADS][D];
    bf16 k_cache[PAGES][PAGE_SIZE][KV_HEADS][D], v_cache[PAGES][PAGE_SIZE][KV_HEADS][D];
    float cos[MOST_KEYS][D / 2], sin[MOST_KEYS][D / 2];
    int32_t starts[BATCH + 1], lengths[BATCH]; // the lengths count the new tokens already
    int32_t block_table[BATCH][PAGES_EACH];
} tensors;

static void prefill(tensors *t) {
    fg_problem problem = {.size = sizeof problem,
                          .dtype = FG_DTYPE_BF16,
                          .head_dim = D,
                          .layout = FG_LAYOUT_PACKED,
                          .causal = FG_CAUSAL_BOTTOM_RIGHT,
                          .kv_cache = 1};
    fg_plan *attend, *append;
    check(fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &attend));
    problem.pass = FG_PASS_APPEND;
    check(fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &append));

    // The same arguments serve both calls. The queries are rotated in place.
    fg_args args = {.size = sizeof args,
                    .batch = BATCH,
                    .heads = HEADS,
                    .heads_kv = KV_HEADS,
                    .len_q = TOKENS,
                    .len_k = MOST_KEYS,
                    .cu_seqlens_q = t->starts,
                    .seqused_k = t->lengths,
                    .q = t->q,
                    .k = t->k,
                    .v = t->v,
                    .o = t->o,
                    .k_cache = t->k_cache,
                    .v_cache = t->v_cache,
                    .block_table = t->block_table[0],
                    .pages = PAGES,
                    .page_size = PAGE_SIZE,
                    .q_rotated = t->q,
                    .rotary = FG_ROTARY_HALVES,
                    .rotary_cos = t->cos,
                    .rotary_sin = t->sin,
                    .rotary_rows = MOST_KEYS};
    check(fg_workspace_size(attend, &args, &args.workspace_bytes));
    args.workspace = on_device(NULL, args.workspace_bytes);
    check(fg_execute(append, &args, NULL));
    check(fg_execute(attend, &args, NULL));
    check_cuda(cudaFree(args.workspace)); // which waits for the kernels
    fg_plan_destroy(append);
    fg_plan_destroy(attend);
}

static int position_of(int token) { return token < FIRST ? token : token - FIRST; }

// Every query and key is (4, 0, 0, ...), and the first pair of elements turns by one radian for
// each position. So the score of query i and key j is 16 cos(i - j) / sqrt(D). The values of key j
// are j.
static float expected(int i) {
    float sum = 0, weights = 0;
    for (int j = 0; j <= i; j++) {
        const float weight = expf(16 * cosf((float)(i - j)) / sqrtf(D));
        sum += weight * (float)j, weights += weight;
    }
    return sum / weights;
}

int main(void) {
    static tensors host = {.starts = {0, FIRST, TOKENS},
                           .lengths = {FIRST, SECOND},
                           .block_table = {{4, 0, 3}, {1, 5, 2}}};
    for (int position = 0; position < MOST_KEYS; position++) {
        for (int pair = 0; pair < D / 2; pair++) {
            const float angle = (float)position * powf(10000, -2 * (float)pair / D);
            host.cos[position][pair] = cosf(angle), host.sin[position][pair] = sinf(angle);
        }
    }
    for (int i = 0; i < TOKENS; i++) {
        for (int h = 0; h < HEADS; h++) host.q[i][h][0] = to_bf16(4);
        for (int h = 0; h < KV_HEADS; h++) {
            host.k[i][h][0] = to_bf16(4);
            for (int c = 0; c < D; c++) host.v[i][h][c] = to_bf16((float)position_of(i));
        }
    }
    tensors *device = on_device(&host, sizeof host);
    prefill(device);
    check_cuda(cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost));

    int right = 0; // to within two steps of bf16
    for (int i = 0; i < TOKENS; i++)
        right += abs(host.o[i][HEADS - 1][0] - to_bf16(expected(position_of(i)))) <= 2;
    printf("%d of %d rows are right\n", right, TOKENS);
    return right != TOKENS;
}
