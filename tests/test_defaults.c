// No default tiling may spill or have its wgmma serialised, by NVRTC's own log.
// $FLASHGEN_TEST_ALL_DIMS=1 takes every head dim, not just the common ones.
#include <stdlib.h>
#include <unistd.h>

#include "autotune/numbers.h"
#include "tests/support/harness.h"

static fg_problem problems[4096];
static int count;
static atomic_int next, failures;

// Every kind of kernel, in every bucket of lengths. The cache folds those that share a tiling.
static void add_dims(int32_t d_qk, int32_t d_v) {
    for (int32_t kind = 0; kind < 12; kind++) {
        problems[count++] =
            (fg_problem){.size = sizeof(fg_problem),
                         .pass = kind >= 4,
                         .deterministic = kind >= 8,
                         .dtype = (kind + kind / 2 + d_qk / 8) % 2 ? FG_DTYPE_F16 : FG_DTYPE_BF16,
                         .causal = kind % 2,
                         .layout = kind / 2 % 2,
                         .head_dim = d_qk,
                         .head_dim_v = d_v,
                         .arch = "sm_90a"};
    }
}

static void *compile_some(void *unused) {
    for (int i; (i = next++) < count;) {
        for (fg_problem p = problems[i]; p.len_q <= 16384; p.len_q = p.len_q ? 2 * p.len_q : 64) {
            fg_kernel_report k = {.size = sizeof k};
            const fg_status status = fg_compile(NULL, &p, &k);
            if (status == FG_OK && k.registers > 0 && !k.spill_bytes && !k.serialized) continue;
            print_error("%s, %s: %d bytes spilled, serialised %d %s\n", k.spec, k.tiling,
                        k.spill_bytes, k.serialized, status == FG_OK ? "" : fg_last_error());
            failures++;
            break;
        }
    }
    return NULL;
}

static void defaults_compile_cleanly(void **state) {
    const bool all = setting_or("FLASHGEN_TEST_ALL_DIMS", 0);
    for (int32_t d = 8; d <= 256; d += 8) {
        if (all || d == 64 || d == 128 || d == 256) add_dims(d, d);
    }
    add_dims(192, 128);
    uint64_t seed = 1;
    for (int i = 0; all && i < 6; i++) {
        const int32_t d_qk = 8 + 8 * (int32_t)fg_random_below(&seed, 32);
        add_dims(d_qk, 8 + 8 * (int32_t)fg_random_below(&seed, 32));
    }
    pthread_t threads[64];
    const long cores = sysconf(_SC_NPROCESSORS_ONLN), used = cores < 64 ? cores : 64;
    for (long i = 0; i < used; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, compile_some, NULL), 0);
    for (long i = 0; i < used; i++) pthread_join(threads[i], NULL);
    assert_int_equal(failures, 0);
}

static void every_pair_of_dims_has_a_default(void **state) {
    for (int32_t i = 0; i < 32 * 32; i++) {
        const fg_problem p = {.size = sizeof p,
                              .pass = i % 3 > 0,
                              .deterministic = i % 3 == 2,
                              .dtype = FG_DTYPE_BF16,
                              .head_dim = 8 + i / 32 * 8,
                              .head_dim_v = 8 + i % 32 * 8,
                              .len_q = i % 5 ? 4096 : 64,
                              .arch = "sm_90a"};
        char *source;
        assert_ok(fg_emit(NULL, &p, FG_EMIT_CUDA, &source));
        fg_free(source);
    }
}

static void the_log_is_read_right(void **state) {
    char *folder = make_folder();
    write_edited_template(folder, "sm90/block.lua", "{ 40, 232 }", "{ 40, 208 }");
    setenv("FLASHGEN_TEMPLATE_DIR", folder, 1);
    fg_kernel_report k = {.size = sizeof k};
    const fg_problem starved = {.size = sizeof starved,
                                .dtype = FG_DTYPE_BF16,
                                .head_dim = 128,
                                .causal = 1,
                                .tiling = "128x128,q_regs=1,pingpong=0",
                                .arch = "sm_90a"};
    assert_ok(fg_compile(NULL, &starved, &k));
    assert_int_equal(k.registers, 168);
    assert_true(k.spill_bytes > 0);

    write_edited_template(folder, "sm90/forward.cu", "wgmma_wait<1>();", "");
    fg_problem unwaited = starved;
    unwaited.tiling = "64x64";
    assert_ok(fg_compile(NULL, &unwaited, &k));
    assert_true(k.serialized);
    unsetenv("FLASHGEN_TEMPLATE_DIR");
    remove_folder(folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(defaults_compile_cleanly),
                                       cmocka_unit_test(every_pair_of_dims_has_a_default),
                                       cmocka_unit_test(the_log_is_read_right)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
