// Holds each twin to its real primitive. primitives/exercise.cu uses them all, and both a GPU and
// the twins must give the bits whose hashes stand here.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "tests/support/harness.h"

enum { SECTION_BYTES = 32768, THREADS = 128, APPROXIMATIONS = 13, SECTIONS = 14 };

// In the order of exercise.cu's sections, and last what it stored to O.
static const struct {
    const char *name;
    uint32_t hash[2]; // fp16, bf16
} EXPECTED[SECTIONS] = {
    {"conversions", {0x6d317eff, 0x1e37228d}},
    {"shuffles and votes", {0xf6f46d54, 0xf6f46d54}},
    {"TMA load", {0x5cd45b18, 0x74c4eeb8}},
    {"bulk load", {0x35875d5a, 0x35875d5a}},
    {"ldmatrix", {0x0d1f5e76, 0xd37e0bf2}},
    {"stmatrix", {0x28f20c85, 0x7be1cf96}},
    {"mma.sync", {0x926fb6de, 0x926fb6de}},
    {"wgmma from shared memory", {0x5883d80a, 0x5883d80a}},
    {"wgmma, transposed", {0x5dec602f, 0x5dec602f}},
    {"wgmma from registers", {0x9ac890f0, 0x9ac890f0}},
    {"wgmma, accumulating", {0x19b152f0, 0x19b152f0}},
    {"barriers and the counter", {0x48042698, 0x48042698}},
    {"bulk add", {0x25a5fcb2, 0x25a5fcb2}},
    {"TMA store", {0x19958d6f, 0x19958d6f}},
};

static void assert_approximations(const float *x) {
    for (const float *end = x + THREADS; x < end; x++) {
        assert_true(fabs(x[THREADS] / exp2(-(double)*x) - 1) < 0x1p-21);
        assert_true(fabs(x[2L * THREADS] - log2((double)*x)) < 0x1p-20);
        assert_true(fabs(x[3L * THREADS] * (double)*x - 1) < 0x1p-22);
        assert_true(x[4L * THREADS] == 0 && x[5L * THREADS] == 0);
    }
}

static void compare(int32_t dtype) {
    static float sections[SECTIONS][SECTION_BYTES / sizeof(float)];
    fg_case c = simple_case(FG_PASS_FORWARD, 50, 50);
    c.problem.dtype = dtype, c.problem.head_dim = 72;
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
    for (size_t i = 0; i < 3 * fg_trial_count(&trial.tensors[FG_Q]); i++) {
        trial.tensors[i % 3].values[i / 3] = (float)(XXH32(&i, sizeof i, 0) % 15) - 7;
    }
    for (size_t i = 0; i < sizeof sections / sizeof(float); i++) {
        sections[i / (SECTION_BYTES / 4)][i % (SECTION_BYTES / 4)] = i % 8192 < 4096 ? 0 : (float)i;
    }
    CUdeviceptr results;
    assert_ok(FG_CU(trial.driver, cuMemAlloc, &results, sizeof sections));
    assert_ok(FG_CU(trial.driver, cuMemcpyHtoD, results, sections, sizeof sections));
    trial.args.lse = (float *)(uintptr_t)results;
    assert_ok(fg_trial_run(&trial));
    assert_ok(FG_CU(trial.driver, cuMemcpyDtoH, sections, results, sizeof sections));
    assert_ok(FG_CU(trial.driver, cuMemFree, results));

    assert_approximations(sections[APPROXIMATIONS]);
    int differences = 0;
    for (int i = 0; i < SECTIONS; i++) {
        const fg_trial_tensor *o = &trial.tensors[FG_O];
        const uint32_t hash = i == APPROXIMATIONS
                                  ? XXH32(o->values, fg_trial_count(o) * sizeof(float), 0)
                                  : XXH32(sections[i], SECTION_BYTES, 0);
        if (hash == EXPECTED[i].hash[dtype == FG_DTYPE_BF16]) continue;
        print_error("%s gave 0x%08" PRIx32 "\n", EXPECTED[i].name, hash);
        differences++;
    }
    fg_trial_destroy(&trial);
    assert_int_equal(differences, 0);
}

static void primitives_agree_in_fp16(void **state) { compare(FG_DTYPE_F16); }
static void primitives_agree_in_bf16(void **state) { compare(FG_DTYPE_BF16); }

// The argument is the folder that holds exercise.cu.
int main(int argc, char **argv) {
    require_device();
    if (argc != 2) return EXIT_FAILURE;
    setenv("FLASHGEN_TEMPLATE_DIR", argv[1], 1);
    const struct CMUnitTest tests[] = {cmocka_unit_test(primitives_agree_in_fp16),
                                       cmocka_unit_test(primitives_agree_in_bf16)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
