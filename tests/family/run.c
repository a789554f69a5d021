// Runs this folder's family from the pack in $FLASHGEN_PACKS, with libflashgen-rt alone.
#include <cuda.h>
#include <dlfcn.h>
#include <flashgen/flashgen.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { D = 128, KEYS = 75, TILES = 6, CLUSTER = 2, CACHE_BYTES = D * KEYS, SKIPPED = 77 };

static void check(int failed, const char *what) {
    if (!failed) return;
    printf("%s failed with %d: %s\n", what, failed, fg_last_error());
    exit(EXIT_FAILURE);
}

#define SPELL(name) #name
#define CU(function, ...)                                                                          \
    check(                                                                                         \
        (int)(__extension__(__typeof__(&(function))) dlsym(driver, SPELL(function)))(__VA_ARGS__), \
        #function)

int main(void) {
    const char *path = getenv("FLASHGEN_DRIVER");
    void *driver = dlopen(path ? path : "libcuda.so.1", RTLD_NOW);
    const fg_problem problem = {sizeof problem, FG_PASS_DECODE, FG_DTYPE_BF16, .head_dim = D,
                                .kv_dtype = FG_DTYPE_E4M3};
    fg_plan *plan;
    const fg_status planned = fg_plan_create(NULL, &problem, 0, &plan);
    if (!path && (planned == FG_ERROR_DRIVER || planned == FG_ERROR_NO_KERNEL)) return SKIPPED;
    check(planned, "planning");

    static unsigned char keys[CACHE_BYTES];
    uint32_t expected = 0, found[2];
    for (uint32_t i = 0; i < CACHE_BYTES; i++) expected += keys[i] = (unsigned char)(i * i >> 3);
    fg_args args = {.size = sizeof args, .batch = 1, .heads = 1, .len_q = 1, .len_k = KEYS};
    check(fg_workspace_size(plan, &args, &args.workspace_bytes), "sizing");

    CUcontext context;
    CUdeviceptr cache, o, workspace;
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    CU(cuCtxPushCurrent, context);
    CU(cuMemAlloc, &cache, CACHE_BYTES);
    CU(cuMemAlloc, &o, sizeof(uint16_t) * D);
    CU(cuMemAlloc, &workspace, args.workspace_bytes);
    CU(cuMemcpyHtoD, cache, keys, CACHE_BYTES);
    args.q = args.k_cache = args.v_cache = (void *)(uintptr_t)cache, args.o = (void *)(uintptr_t)o;
    check(fg_execute(plan, &args, NULL) != FG_ERROR_INVALID, "refusing a call with no workspace");
    args.workspace = (void *)(uintptr_t)workspace;
    check(fg_execute(plan, &args, NULL), "executing");
    CU(cuMemcpyDtoH, found, o, sizeof found);
    fg_plan_destroy(plan);
    printf("the bytes add up to %" PRIu32 ", of %" PRIu32 "; the cluster sizes to %" PRIu32 "\n",
           found[0], expected, found[1]);
    return found[0] == expected && found[1] == TILES * CLUSTER ? EXIT_SUCCESS : EXIT_FAILURE;
}
