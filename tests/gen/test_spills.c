// The default tilings that read a KV cache spill on no target, by NVRTC's own log.
#include "gen/parallel.h"
#include "tests/support/harness.h"

static const char *const TARGETS[] = {"sm_90a", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120"};
enum { DIMS = 3, KINDS = 3 };

// One query; a tree's worth of them, or on Hopper prefill too; and e4m3.
static void compile(void *failures, size_t i) {
    const size_t kind = i % KINDS, target = i / KINDS / DIMS;
    const fg_problem p = {.size = sizeof p,
                          .pass = kind == 1 && target == 0 ? FG_PASS_FORWARD : FG_PASS_DECODE,
                          .kv_cache = 1,
                          .dtype = FG_DTYPE_BF16,
                          .kv_dtype = kind == 2 ? FG_DTYPE_E4M3 : 0,
                          .causal = FG_CAUSAL_BOTTOM_RIGHT,
                          .head_dim = 64 << i / KINDS % DIMS,
                          .heads = 32,
                          .heads_kv = 8,
                          .len_q = kind == 1 ? 16 : 1,
                          .arch = TARGETS[target]};
    fg_kernel_report k = {.size = sizeof k};
    const fg_status status = fg_compile(NULL, &p, &k);
    if (status == FG_OK && k.registers > 0 && !k.spill_bytes && !k.serialized) return;
    print_error("%s for %s, %s: %d bytes spilled %s\n", k.spec, p.arch, k.tiling, k.spill_bytes,
                status == FG_OK ? "" : fg_last_error());
    ++*(atomic_int *)failures;
}

static void defaults_compile_cleanly(void **state) {
    atomic_int failures = 0;
    fg_parallel(FG_COUNT(TARGETS) * DIMS * KINDS, compile, &failures);
    assert_int_equal(failures, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(defaults_compile_cleanly)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
