// One training step on packed QKV, as a fused projection gives it, from a CUDA-runtime program.
// The gradients come out packed likewise.
#include "support.h"

enum { BATCH = 2, N = 128, HEADS = 4, D = 64, TOKENS = BATCH * N, WIDTH = HEADS * D };
enum { Q, K, V, PARTS };

static bf16 host_qkv[TOKENS][PARTS][WIDTH], host_d_o[TOKENS][WIDTH];

static void step(const bf16 *qkv, const bf16 *d_o, bf16 *d_qkv, cudaStream_t stream) {
    fg_plan *forward, *backward;
    fg_problem problem = {.size = sizeof problem, .dtype = FG_DTYPE_BF16, .head_dim = D};
    check(fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &forward));
    problem.pass = FG_PASS_BACKWARD;
    check(fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &backward));

    const int64_t row = (int64_t)PARTS * WIDTH, strides[] = {N * row, row, D};
    fg_args args = {.size = sizeof args, .batch = BATCH, .heads = HEADS, .len_q = N, .len_k = N};
    args.q = qkv, args.k = qkv + WIDTH, args.v = qkv + WIDTH + WIDTH;
    args.q_strides = args.k_strides = args.v_strides = strides;
    args.o = on_device(NULL, sizeof host_d_o);
    args.lse = on_device(NULL, sizeof(float) * TOKENS * HEADS);
    check(fg_execute(forward, &args, stream));

    args.d_o = d_o;
    args.dq = d_qkv, args.dk = d_qkv + WIDTH, args.dv = d_qkv + WIDTH + WIDTH;
    args.dq_strides = args.dk_strides = args.dv_strides = strides;
    check(fg_workspace_size(backward, &args, &args.workspace_bytes));
    args.workspace = on_device(NULL, args.workspace_bytes);
    check(fg_execute(backward, &args, stream));

    check_cuda(cudaFree(args.workspace)); // it waits for the kernels
    check_cuda(cudaFree(args.lse));
    check_cuda(cudaFree(args.o));
    fg_plan_destroy(forward);
    fg_plan_destroy(backward);
}

int main(void) {
    // Queries are 0, the second half of the keys is 1, the values of key j are j, and dO is 1.
    // Then dQ = sqrt(D) * N / 8, dK = 0 and dV = 1.
    const float expected[PARTS] = {[Q] = N, [K] = 0, [V] = 1};
    for (int token = 0; token < TOKENS; token++) {
        for (int c = 0; c < WIDTH; c++) {
            host_qkv[token][K][c] = to_bf16(token % N < N / 2 ? 0 : 1);
            host_qkv[token][V][c] = to_bf16((float)(token % N));
            host_d_o[token][c] = to_bf16(1);
        }
    }
    cudaStream_t stream;
    check_cuda(cudaStreamCreate(&stream));
    bf16 *qkv = on_device(host_qkv, sizeof host_qkv), *d_qkv = on_device(NULL, sizeof host_qkv);
    bf16 *d_o = on_device(host_d_o, sizeof host_d_o);
    step(qkv, d_o, d_qkv, stream);
    check_cuda(cudaMemcpy(host_qkv, d_qkv, sizeof host_qkv, cudaMemcpyDeviceToHost));

    int wrong = 0;
    for (int token = 0; token < TOKENS; token++) {
        for (int i = 0; i < PARTS * WIDTH; i++) {
            const bf16 found = host_qkv[token][i / WIDTH][i % WIDTH];
            wrong += (found == to_bf16(-0.0F) ? 0 : found) != to_bf16(expected[i / WIDTH]);
        }
    }
    printf("%d of %d gradients are right\n", TOKENS * PARTS * WIDTH - wrong,
           TOKENS * PARTS * WIDTH);
    return wrong != 0;
}
