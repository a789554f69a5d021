// Prints all that some seeded calls ask of the driver, which must be the recorder. It uses only
// what flashgen 0.1.0 has, so any two releases can be compared.
//
//   trace CALLS           so many calls for each problem
//   trace pack > FILE     a pack of those problems
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "flashgen/tools.h"

#define PROBLEM(d, ...)                                                                            \
    { sizeof(fg_problem), .dtype = FG_DTYPE_BF16, .head_dim = d, __VA_ARGS__ }
#define BACKWARD .pass = FG_PASS_BACKWARD
#define GROUPED .heads = 32, .heads_kv = 2
#define PACKED .layout = FG_LAYOUT_PACKED

static const fg_problem PROBLEMS[] = {
    PROBLEM(64, .causal = 0),
    PROBLEM(128, .tiling = "dynamic=0,early=0"),
    PROBLEM(128, .causal = 1, .features = FG_SOFTCAP | FG_SINKS | FG_DROPOUT),
    PROBLEM(192, .head_dim_v = 128, .causal = 2, PACKED),
    PROBLEM(64, .features = FG_MASK),
    PROBLEM(96, .features = FG_MASK, PACKED, .family = "sm80"),
    PROBLEM(256, .causal = 1, .family = "sm80"),
    PROBLEM(64, BACKWARD),
    PROBLEM(128, BACKWARD, GROUPED),
    PROBLEM(128, BACKWARD, GROUPED, .causal = 1, PACKED),
    PROBLEM(64, BACKWARD, GROUPED, .causal = 1, .deterministic = 1, .features = FG_SINKS),
    PROBLEM(128, BACKWARD, .deterministic = 1),
    PROBLEM(256, BACKWARD, GROUPED),
    PROBLEM(256, BACKWARD, GROUPED, .causal = 1),
    PROBLEM(192, BACKWARD, .head_dim_v = 128, .causal = 2),
    PROBLEM(72, BACKWARD, GROUPED, .features = FG_MASK | FG_BIAS | FG_BIAS_GRADIENT),
    PROBLEM(128, BACKWARD, GROUPED, .causal = 1, .family = "sm80"),
    PROBLEM(64, BACKWARD, PACKED, .deterministic = 1, .family = "sm80"),
    PROBLEM(128, .pass = FG_PASS_DECODE, .len_k = 512, GROUPED),
    PROBLEM(64, .pass = FG_PASS_DECODE, .kv_dtype = FG_DTYPE_E4M3, PACKED, .features = FG_MASK),
    PROBLEM(128, .pass = FG_PASS_DECODE, .batch_invariant = 1, .causal = 1),
    PROBLEM(128, .kv_cache = 1, .causal = 1),
    PROBLEM(256, .kv_cache = 1, .causal = 1, PACKED, .features = FG_MASK),
    PROBLEM(64, .kv_cache = 1, .family = "sm80"),
    PROBLEM(128, .pass = FG_PASS_APPEND, PACKED),
    PROBLEM(128, .pass = FG_PASS_MERGE)};
enum { PROBLEM_COUNT = sizeof PROBLEMS / sizeof *PROBLEMS };

// With a whole typical shape, for which a pack has just one tiling.
static fg_problem problem_number(int i) {
    fg_problem p = PROBLEMS[i];
    p.batch = 4, p.heads = p.heads ? p.heads : 16, p.len_k = p.len_k ? p.len_k : 4096;
    p.len_q = p.pass == FG_PASS_DECODE ? 1 : 4096;
    return p;
}

static void require(fg_status status) {
    if (status == FG_OK) return;
    fprintf(stderr, "%s\n", fg_last_error());
    exit(EXIT_FAILURE);
}

static uint64_t seed;

static int64_t below(int64_t limit) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(seed >> 33) % limit;
}

// Mostly small, at times zero, and often a power of two.
static int64_t size_up_to(int bits) {
    const int64_t power = INT64_C(1) << below(bits + 1);
    return below(30) == 0 ? 0 : below(3) == 0 ? power : 1 + below(power);
}

// An address of its own, which nothing follows.
static void *address(void) { return (void *)(uintptr_t)((1 + below(1 << 30)) << 8); }

static fg_args draw_call(const fg_problem *p, fg_tensor *scores, int64_t strides[3]) {
    const int cached = p->kv_cache || p->pass == FG_PASS_DECODE || p->pass == FG_PASS_APPEND;
    fg_args a = {.size = sizeof a, .batch = size_up_to(6), .scale = (double)below(3) - 1};
    a.heads_kv = 1 + size_up_to(4), a.heads = a.heads_kv * (below(3) ? 1 + size_up_to(5) : 1);
    a.len_q = size_up_to(cached ? 9 : 15), a.len_k = below(2) ? a.len_q : size_up_to(15);
    void **const tensors[] = {
        (void **)&a.q,     (void **)&a.k,     (void **)&a.v,   &a.o,           (void **)&a.lse,
        (void **)&a.d_o,   (void **)&a.d_lse, &a.dq,           &a.dk,          &a.dv,
        (void **)&a.lse_a, (void **)&a.lse_b, (void **)&a.o_a, (void **)&a.o_b};
    for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++) *tensors[i] = address();
    for (int axis = 0; axis < 3; axis++) strides[axis] = 8 * below(1 << 20);
    if (below(2)) a.q_strides = a.v_strides = strides;
    if (p->layout == FG_LAYOUT_PACKED) a.cu_seqlens_q = address();
    if (p->layout == FG_LAYOUT_PACKED && !cached) a.cu_seqlens_k = address();
    if (cached) a.k_cache = address(), a.v_cache = address(), a.seqused_k = address();
    if (cached && below(4))
        a.block_table = address(), a.pages = 1 + below(999), a.page_size = 1 + below(2) * 7;
    if (a.block_table) a.page_size *= 1 + below(32);

    *scores = (fg_tensor){.size = sizeof *scores, .rank = 4, .shape = {1, 1, a.len_q, a.len_k}};
    scores[0].data = address(), scores[1] = scores[0];
    scores[1].gradient = address();
    if (p->features & FG_MASK) a.mask = &scores[0];
    if (p->features & FG_BIAS) a.bias = &scores[1];
    if (p->features & FG_SOFTCAP) a.softcap = 30;
    if (p->features & FG_SINKS) a.sinks = address(), a.d_sinks = address();
    if (p->features & FG_DROPOUT) a.dropout = 0.25, a.dropout_seed = seed;
    return a;
}

static void trace_call(const fg_problem *problem, const fg_plan *plan) {
    fg_tensor scores[2];
    int64_t strides[3];
    fg_args a = draw_call(problem, scores, strides);
    uint64_t map_bytes, bytes;
    void *map = address(), *workspace = (char *)address() + 16 * below(16);
    const int64_t built = below(2), room = below(8);
    require(fg_tile_map_size(plan, &a, &map_bytes));
    printf("  b=%" PRId64 " h=%" PRId64 "/%" PRId64 " n=%" PRId64 "x%" PRId64 " tile map %" PRIu64
           "\n",
           a.batch, a.heads, a.heads_kv, a.len_q, a.len_k, map_bytes);
    if (map_bytes && built) {
        require(fg_tile_map_build(plan, &a, map, map_bytes, NULL));
        a.tile_map = map;
    }
    require(fg_workspace_size(plan, &a, &bytes));
    printf("  workspace %" PRIu64 "\n", bytes);
    a.workspace = room ? workspace : NULL;
    a.workspace_bytes = room < 4 ? bytes / 4 * (uint64_t)room : bytes + (uint64_t)room - 4;
    const fg_status status = fg_execute(plan, &a, NULL);
    printf("  status %d\n", status);
}

static void write_pack(void) {
    fg_manifest *manifest;
    void *bytes;
    uint64_t size;
    require(fg_manifest_create(&manifest));
    for (int i = 0; i < PROBLEM_COUNT; i++) {
        const fg_problem problem = problem_number(i);
        require(fg_manifest_add(manifest, &problem));
    }
    require(fg_pack_build(NULL, manifest, NULL, &bytes, &size));
    fwrite(bytes, 1, size, stdout);
    fg_free(bytes);
    fg_manifest_destroy(manifest);
}

int main(int argc, char **argv) {
    if (argc != 2) return EXIT_FAILURE;
    if (strcmp(argv[1], "pack") == 0) {
        write_pack();
        return EXIT_SUCCESS;
    }
    for (int i = 0; i < PROBLEM_COUNT; i++) {
        const fg_problem problem = problem_number(i);
        fg_plan *plan;
        fg_kernel_report kernel = {.size = sizeof kernel};
        require(fg_plan_create(NULL, &problem, 0, &plan));
        require(fg_plan_kernel(plan, &kernel));
        printf("%s\n", kernel.spec);
        seed = (uint64_t)i;
        for (long call = strtol(argv[1], NULL, 10); call > 0; call--) trace_call(&problem, plan);
        fg_plan_destroy(plan);
    }
    return EXIT_SUCCESS;
}
