// A program that carries its kernels, and links libflashgen-rt: it needs neither Lua nor NVRTC.
// CMakeLists.txt makes the pack with `flashgen pack --c-symbol kernels`.
#include <flashgen/warmup.h>

#include "support.h"

extern const unsigned char kernels[];
extern const uint64_t kernels_size;

enum { N = 200, D = 64 };
enum { ZEROS, V, O, TENSORS };

static void print_message(void *user, int32_t level, const char *message) {
    (void)level;
    fprintf(user, "flashgen says: %s\n", message);
}

int main(void) {
    // Queries are 0 and the values of key j are j, so query i must come out as i / 2.
    static bf16 host[TENSORS][N][D];
    for (int j = 0; j < N; j++) {
        for (int c = 0; c < D; c++) host[V][j][c] = to_bf16((float)j);
    }
    bf16(*device)[N][D] = on_device(host, sizeof host);

    check(fg_engine_set_log(NULL, FG_LOG_DEBUG, print_message, stdout));
    check(fg_engine_add_pack(NULL, kernels, kernels_size));
    fg_problem problem = {.size = sizeof problem, .dtype = FG_DTYPE_BF16, .head_dim = D};
    if (fg_supported(NULL, &problem, FG_CURRENT_DEVICE) != FG_OK)
        printf("left out: %s\n", fg_last_error());

    fg_plan *plan;
    problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    check(fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &plan));
    fg_args args = {.size = sizeof args, .batch = 1, .heads = 1, .len_q = N, .len_k = N};
    args.q = args.k = device[ZEROS], args.v = device[V], args.o = device[O];
    check(fg_execute(plan, &args, NULL));
    fg_plan_destroy(plan);
    check_cuda(cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost));

    int wrong = 0;
    for (int i = 0; i < N; i++) wrong += host[O][i][D - 1] != to_bf16((float)i / 2);
    printf("%d of %d rows are right\n", N - wrong, N);
    return wrong != 0;
}
