// What fg_execute costs the host, beside the same launches made bare; and whether memory stays flat
// over many calls at changing lengths. The argument is the number of those calls.
#include <dlfcn.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "flashgen/warmup.h"
#include "runtime/engine/plan.h"
#include "tests/host/ramp.h"

enum { HEADS = 2, LONGEST = 256, SLOT_BYTES = 4 << 20, SLOTS = 10, LAYER_BYTES = 256 };
enum { WORKSPACE_BYTES = 64 << 20, MOST_BURST = 40, MOST_ROUNDS = 301 };

static void check(fg_status status) {
    if (status == FG_OK) return;
    fprintf(stderr, "%s\n", fg_last_error());
    exit(EXIT_FAILURE);
}

static const fg_driver *driver;
static CUstream stream;
static CUdeviceptr memory;

// The launches of one call, as the driver got them.
static struct {
    _Alignas(FG_MAP_BYTES) unsigned char argument[FG_LARGEST_ARGUMENT];
    CUlaunchConfig config;
    CUlaunchAttribute attributes[2];
    CUfunction function;
} launches[FG_MOST_LAUNCHES];
static int launch_count;

static CUresult note_launch(const CUlaunchConfig *config, CUfunction function, void **arguments,
                            void **extra) {
    if (launch_count == FG_MOST_LAUNCHES) return CUDA_ERROR_OUT_OF_MEMORY;
    __typeof__(&launches[0]) l = &launches[launch_count++];
    memcpy(l->argument, arguments[0], sizeof l->argument);
    l->config = *config, l->function = function;
    l->config.attrs =
        memcpy(l->attributes, config->attrs, config->numAttrs * sizeof *config->attrs);
    return CUDA_SUCCESS;
}

typedef enum way { BARE, NEW_ADDRESSES, NEW_LENGTHS, WAYS } way;

static void call(way w, const fg_plan *plan, const fg_args *args) {
    if (w != BARE) check(fg_execute(plan, args, stream));
    for (int i = 0; w == BARE && i < launch_count; i++) {
        check(FG_CU(driver, cuLaunchKernelEx, &launches[i].config, launches[i].function,
                    (void *[]){launches[i].argument}, NULL));
    }
}

// Each layer has its tensors elsewhere.
static fg_args args_for(const fg_problem *problem, int64_t len_q, int64_t len_k, int layer) {
    char(*slot)[SLOT_BYTES] = (void *)(uintptr_t)(memory + (CUdeviceptr)layer * LAYER_BYTES);
    fg_args a = {.size = sizeof a,
                 .batch = 1,
                 .heads = problem->heads ? problem->heads : HEADS,
                 .heads_kv = problem->heads_kv,
                 .len_q = len_q,
                 .len_k = len_k,
                 .q = slot[0],
                 .o = slot[3],
                 .lse = (float *)slot[4],
                 .workspace = slot + SLOTS,
                 .workspace_bytes = WORKSPACE_BYTES};
    if (problem->pass == FG_PASS_DECODE || problem->kv_cache) {
        a.k_cache = slot[1], a.v_cache = slot[2];
        a.block_table = (const int32_t *)slot[9], a.pages = 16, a.page_size = 16;
    } else {
        a.k = slot[1], a.v = slot[2];
    }
    if (problem->pass == FG_PASS_BACKWARD)
        a.d_o = slot[5], a.dq = slot[6], a.dk = slot[7], a.dv = slot[8];
    return a;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// Bursts are short enough never to fill the driver's queue. The ways take turns to go first, and
// each round gives a difference of its own, since the host's speed drifts.
static void time_host(const char *name, const fg_problem *problem, int rounds, int burst) {
    fg_plan *plan;
    if (fg_plan_create(NULL, problem, 0, &plan) != FG_OK) {
        printf("%-24s %s\n", name, fg_last_error());
        return;
    }
    fg_args args[WAYS][2];
    for (int i = 0; i < 2 * WAYS; i++) {
        const int length = i / 2 == NEW_LENGTHS && i % 2 ? LONGEST / 2 : LONGEST;
        args[i / 2][i % 2] = args_for(problem, problem->len_q > 1 ? length : 1, length, i % 2);
    }
    fg_driver noting = *driver;
    noting.cuLaunchKernelEx = note_launch;
    launch_count = 0;
    plan->driver = &noting;
    check(fg_execute(plan, args[BARE], stream));
    plan->driver = driver;

    double times[WAYS][MOST_ROUNDS], median[WAYS];
    for (int round = 0; round < rounds; round++) {
        for (int turn = 0; turn < WAYS; turn++) {
            const way w = (way)((round + turn) % WAYS);
            check(FG_CU(driver, cuStreamSynchronize, stream));
            const double start = fg_seconds();
            for (int i = 0; i < burst; i++) call(w, plan, &args[w][i % 2]);
            times[w][round] = 1e6 * (fg_seconds() - start) / burst;
        }
        for (int w = NEW_ADDRESSES; w < WAYS; w++) times[w][round] -= times[BARE][round];
    }
    for (int i = 0; i < WAYS; i++) {
        qsort(times[i], (size_t)rounds, sizeof(double), ascending);
        median[i] = times[i][rounds / 2];
    }
    printf("%-24s %7d %7.2f %+14.2f %+12.2f\n", name, launch_count, median[BARE],
           median[NEW_ADDRESSES], median[NEW_LENGTHS]);
    fg_plan_destroy(plan);
}

static void print_memory(long calls) {
    long resident = 0;
    char line[256];
    FILE *file = fopen("/proc/self/statm", "r");
    if (file && fgets(line, sizeof line, file)) resident = strtol(strchr(line, ' '), NULL, 10);
    if (file) fclose(file);
    CUresult (*ask)(size_t *, size_t *) = NULL;
    size_t free_bytes = 0, bytes = 0;
    void *library = dlopen(fg_file_of((void (*)(void))driver->cuInit), RTLD_NOW | RTLD_NOLOAD);
    if (!fg_bind(library, &ask, &(fg_symbol){"cuMemGetInfo_v2", 0}, 1)) ask(&free_bytes, &bytes);
    printf("%9ld %13ld %9zu %11zu\n", calls, resident * sysconf(_SC_PAGESIZE) >> 10,
           mallinfo2().uordblks >> 10, (bytes - free_bytes) >> 10);
}

// Each call makes a plan for its lengths, as a simple host would.
static void watch_memory(fg_problem problem, long calls) {
    printf("\n%9s %13s %9s %11s\n", "calls", "resident KiB", "heap KiB", "device KiB");
    for (long i = 1; i <= calls; i++) {
        fg_plan *plan;
        problem.len_q = 1 + i % 61, problem.len_k = 1 + i % LONGEST;
        const fg_args args = args_for(&problem, problem.len_q, problem.len_k, 0);
        check(fg_plan_create(NULL, &problem, 0, &plan));
        check(fg_execute(plan, &args, stream));
        fg_plan_destroy(plan);
        if (i % (calls / 4 ? calls / 4 : 1) && i != calls / 20) continue;
        check(FG_CU(driver, cuStreamSynchronize, stream));
        print_memory(i);
    }
}

int main(int argc, char **argv) {
    const long calls = argc > 1 ? strtol(argv[1], NULL, 10) : 1000000;
    const struct {
        const char *name;
        fg_problem problem;
    } cases[] = {
#define CASE(name, d, ...)                                                                         \
    {                                                                                              \
        name, { sizeof(fg_problem), .dtype = FG_DTYPE_BF16, .head_dim = d, __VA_ARGS__ }           \
    }
        CASE("forward", 64, .len_q = 61),
        CASE("forward, causal", 64, .len_q = 2048, .causal = 1),
        CASE("backward", 64, .pass = FG_PASS_BACKWARD, .len_q = 2048),
        CASE("backward, deterministic", 64, .pass = FG_PASS_BACKWARD, .deterministic = 1,
             .len_q = 2048),
        CASE("backward, grouped", 64, .pass = FG_PASS_BACKWARD, .causal = 1, .len_q = 2048,
             .heads = 32, .heads_kv = 1),
        CASE("backward, saving dS", 256, .pass = FG_PASS_BACKWARD, .causal = 1, .len_q = 2048,
             .heads = 8, .heads_kv = 1),
        CASE("paged decode", 64, .pass = FG_PASS_DECODE, .len_q = 1),
        CASE("paged prefill", 64, .kv_cache = 1, .causal = 1, .len_q = 2048)};
    const fg_problem *problems[FG_COUNT(cases)];
    for (size_t i = 0; i < FG_COUNT(cases); i++) problems[i] = &cases[i].problem;
    char gpu[256];
    setvbuf(stdout, NULL, _IOLBF, 0);
    check(fg_describe(FG_PART_GPU, 0, gpu, sizeof gpu));
    check(enter_primary());
    check(fg_driver_get(&driver));
    fg_warm(NULL, problems, FG_COUNT(problems), 0); // a failure shows in its row
    const size_t bytes = (size_t)SLOTS * SLOT_BYTES + WORKSPACE_BYTES + LAYER_BYTES;
    check(FG_CU(driver, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    check(FG_CU(driver, cuMemAlloc, &memory, bytes));
    check(FG_CU(driver, cuMemsetD32Async, memory, 0, bytes / 4, stream));

    printf("%s: host microseconds for a call\n%-24s %7s %7s %14s %12s\n", gpu, "", "kernels",
           "bare", "new addresses", "new lengths");
    const bool quick = calls < 1000;
    for (size_t i = 0; i < FG_COUNT(cases); i++)
        time_host(cases[i].name, problems[i], quick ? 1 : MOST_ROUNDS, quick ? 1 : MOST_BURST);
    watch_memory(cases[0].problem, calls);
    return EXIT_SUCCESS;
}
