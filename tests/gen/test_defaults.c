// No default tiling may spill or have its wgmma serialised, by NVRTC's own log.
// $FLASHGEN_TEST_ALL_DIMS=1 takes every head dim on Hopper, not just the common ones.
// $FLASHGEN_TEST_ALL_KINDS=1 takes every kind of kernel on the other targets, not just one a pass.
#include <stdlib.h>
#include <unistd.h>

#include "autotune/reference/numbers.h"
#include "tests/support/harness.h"

typedef struct target {
    const char *arch, *family;
} target;

static const target HOPPER = {.arch = "sm_90a"};
static const target OTHERS[] = {{.arch = "sm_80"},  {.arch = "sm_86"},
                                {.arch = "sm_89"},  {.arch = "sm_100"},
                                {.arch = "sm_120"}, {.arch = "sm_90a", .family = "sm80"}};

// Forward, backward and deterministic backward, each causal or not and packed or not.
enum { PASSES = 3, KINDS = 4 * PASSES, SHORTEST = 64, LONGEST = 16384 };

static fg_problem problems[4096];
static int count;
static atomic_int next, failures;

static fg_problem problem_of(target on, int32_t kind, int32_t d_qk, int32_t d_v) {
    return (fg_problem){.size = sizeof(fg_problem),
                        .pass = kind >= 4,
                        .deterministic = kind >= 8,
                        .dtype = (kind + kind / 2 + d_qk / 8) % 2 ? FG_DTYPE_F16 : FG_DTYPE_BF16,
                        .causal = kind % 2,
                        .layout = kind / 2 % 2,
                        .head_dim = d_qk,
                        .head_dim_v = d_v,
                        .arch = on.arch,
                        .family = on.family};
}

// Every kind of kernel, in every bucket of lengths. The cache folds those that share a tiling.
static void add_dims(target on, int32_t d_qk, int32_t d_v) {
    for (int32_t kind = 0; kind < KINDS; kind++)
        problems[count++] = problem_of(on, kind, d_qk, d_v);
}

static void *compile_some(void *unused) {
    for (int i; (i = next++) < count;) {
        for (fg_problem p = problems[i]; p.len_q <= LONGEST;
             p.len_q = p.len_q ? 2 * p.len_q : SHORTEST) {
            fg_kernel_report k = {.size = sizeof k};
            const fg_status status = fg_compile(NULL, &p, &k);
            if (status == FG_OK && k.registers > 0 && !k.spill_bytes && !k.serialized) continue;
            print_error("%s for %s, %s: %d bytes spilled, serialised %d %s\n", k.spec, p.arch,
                        k.tiling, k.spill_bytes, k.serialized,
                        status == FG_OK ? "" : fg_last_error());
            failures++;
            break;
        }
    }
    return NULL;
}

static void assert_all_clean(void) {
    pthread_t threads[64];
    const long cores = sysconf(_SC_NPROCESSORS_ONLN), used = cores < 64 ? cores : 64;
    next = failures = 0;
    for (long i = 0; i < used; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, compile_some, NULL), 0);
    for (long i = 0; i < used; i++) pthread_join(threads[i], NULL);
    count = 0;
    assert_int_equal(failures, 0);
}

// Grouped heads get a backward that can share them out.
static void grouped_defaults_compile_cleanly(void **state) {
    const int32_t dims[][2] = {{64, 64}, {96, 96}, {128, 128}, {192, 128}, {256, 256}};
    for (int32_t i = 0; i < (int32_t)FG_COUNT(dims); i++) {
        for (int32_t kind = 4 + i % 2; kind < KINDS; kind += 3) {
            problems[count] = problem_of(HOPPER, kind, dims[i][0], dims[i][1]);
            problems[count].heads = 8, problems[count++].heads_kv = 2;
        }
    }
    assert_all_clean();
}

static void defaults_compile_cleanly_for_hopper(void **state) {
    const bool all = setting_or("FLASHGEN_TEST_ALL_DIMS", 0);
    for (int32_t d = 8; d <= 256; d += 8) {
        if (all || d == 64 || d == 128 || d == 256) add_dims(HOPPER, d, d);
    }
    add_dims(HOPPER, 192, 128);
    uint64_t seed = 1;
    for (int i = 0; all && i < 6; i++) {
        const int32_t d_qk = 8 + 8 * (int32_t)fg_random_below(&seed, 32);
        add_dims(HOPPER, d_qk, 8 + 8 * (int32_t)fg_random_below(&seed, 32));
    }
    assert_all_clean();
}

static void defaults_compile_cleanly_for_the_other_targets(void **state) {
    const bool all = setting_or("FLASHGEN_TEST_ALL_KINDS", 0);
    for (int32_t i = 0; i < 3 * (int32_t)FG_COUNT(OTHERS); i++) {
        const target on = OTHERS[i / 3];
        const int32_t d = 64 << i % 3;
        if (all) add_dims(on, d, d);
        for (int32_t pass = 0; !all && pass < PASSES; pass++) {
            problems[count] = problem_of(on, 4 * pass + (i + pass) % 4, d, d);
            problems[count++].len_q = LONGEST;
        }
    }
    assert_all_clean();
}

static void assert_default(target on, int32_t pass, int32_t d_qk, int32_t d_v, int64_t len_q) {
    fg_problem p = problem_of(on, 4 * pass, d_qk, d_v);
    p.len_q = len_q;
    char *source;
    assert_ok(fg_emit(NULL, &p, FG_EMIT_CUDA, &source));
    fg_free(source);
}

static void every_pair_of_dims_has_a_default(void **state) {
    for (int32_t i = 0; i < 32 * 32; i++)
        assert_default(HOPPER, i % PASSES, 8 + i / 32 * 8, 8 + i % 32 * 8, i % 5 ? 4096 : SHORTEST);

    // With 163 KB and with 99 KB, which go by whole boxes of 64 columns.
    for (int32_t i = 0; i < 16 * PASSES * 4; i++) {
        assert_default(OTHERS[i / 96], i / 16 % PASSES, 64 + i / 4 % 4 * 64, 64 + i % 4 * 64,
                       i / 48 % 2 ? 4096 : SHORTEST);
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

    write_edited_template(folder, "sm90/forward_loop.cuh", "wgmma_wait<1>();", "");
    fg_problem unwaited = starved;
    unwaited.tiling = "64x64";
    assert_ok(fg_compile(NULL, &unwaited, &k));
    assert_true(k.serialized);
    unsetenv("FLASHGEN_TEMPLATE_DIR");
    remove_folder(folder);
}

// An argument picks tests by a pattern.
int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_compile_cleanly_for_hopper),
        cmocka_unit_test(grouped_defaults_compile_cleanly),
        cmocka_unit_test(defaults_compile_cleanly_for_the_other_targets),
        cmocka_unit_test(every_pair_of_dims_has_a_default),
        cmocka_unit_test(the_log_is_read_right)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
