// Holds each emulator to its real primitive. The kernels in primitives/ use them all, and both a
// GPU and the emulator must give the bits whose hashes stand here.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "tests/support/harness.h"

enum { SECTION_BYTES = 32768, THREADS = 128, SECTIONS = 14 };

typedef struct expected {
    const char *name;
    uint32_t hash[2]; // fp16, bf16
} expected;

// In the order of exercise.cu's sections, and last what it stored to O.
static const expected HOPPER[] = {
    {"conversions", {0x6d317eff, 0x1e37228d}},
    {"shuffles and votes", {0x62333da9, 0x62333da9}},
    {"TMA load", {0x5cd45b18, 0x74c4eeb8}},
    {"bulk load", {0xce8d9744, 0xce8d9744}},
    {"ldmatrix", {0x0d1f5e76, 0xd37e0bf2}},
    {"stmatrix", {0x28f20c85, 0x7be1cf96}},
    {"mma.sync", {0x926fb6de, 0x926fb6de}},
    {"wgmma from shared memory", {0x5883d80a, 0x5883d80a}},
    {"wgmma, transposed", {0x5dec602f, 0x5dec602f}},
    {"wgmma from registers", {0x9ac890f0, 0x9ac890f0}},
    {"wgmma, accumulating", {0x19b152f0, 0x19b152f0}},
    {"barriers and atomics", {0x3a422e1c, 0x3a422e1c}},
    {"bulk add, store and semaphore", {0x1a01fa35, 0x78d7abcf}},
    {"TMA store", {0x19958d6f, 0x19958d6f}},
};

// Likewise for portable.cu. Its approximations come after these.
static const expected PORTABLE[] = {
    {"pack_pair and widen", {0x15eb6b92, 0x748d1bfe}},
    {"widen_fp8", {0x3a0edf38, 0x3a0edf38}},
    {"votes and bit counts", {0x81b3fb50, 0x81b3fb50}},
    {"cp.async", {0x481f5ea0, 0x2cfaad1a}},
    {"ldmatrix.trans", {0xd74340f7, 0x4fd26438}},
    {"mma.sync of both types", {0xf9f418a6, 0xf9f418a6}},
    {"add_global", {0x79e0855c, 0x79e0855c}},
    {"widening quants", {0x65578383, 0x65578383}},
};

// And for cluster.cu, one block after the other.
static const expected CLUSTER[] = {
    {"multicast", {0xdae23aa7, 0x208ea43c}},
    {"copy_arrive", {0x6060e52d, 0x101e6de1}},
    {"wgmma, adding to a pending one", {0xa13e3672, 0xa13e3672}},
    {"add_global of four", {0x1511ab4b, 0x1511ab4b}},
    {"multicast, second block", {0xf0d85596, 0x043bba55}},
    {"copy_arrive, second block", {0xa163803f, 0x42ef7e49}},
    {"wgmma, second block", {0xe2bc7c18, 0xe2bc7c18}},
    {"add_global, second block", {0x1837e5bd, 0x1837e5bd}},
};

// And for fp8.cu, which takes no 16-bit type.
static const expected FP8[] = {
    {"e4m3 and bytes", {0x11d253c7}},
    {"FP8 wgmma, one step", {0x4305c725}},
    {"FP8 wgmma, with zeros and subnormals", {0x9352904b}},
    {"FP8 wgmma, long sums from registers", {0x3f86d361}},
    {"FP8 wgmma, adding to any float", {0xb4080fe5}},
    {"signed bytes and their wgmma", {0xc37d55e2}},
};

static float sections[SECTIONS][SECTION_BYTES / sizeof(float)];

static void assert_approximations(const float *x) {
    for (const float *end = x + THREADS; x < end; x++) {
        assert_true(fabs(x[THREADS] / exp2(-(double)*x) - 1) < 0x1p-21);
        assert_true(fabs(x[2L * THREADS] - log2((double)*x)) < 0x1p-20);
        assert_true(fabs(x[3L * THREADS] * (double)*x - 1) < 0x1p-22);
        assert_true(x[4L * THREADS] == 0 && x[5L * THREADS] == 0);
    }
}

// Fills `sections`, and returns the hash of O.
static uint32_t run(int32_t dtype, const char *family, const char *tiling) {
    fg_case c = simple_case(FG_PASS_FORWARD, 50, 50);
    c.problem.dtype = dtype, c.problem.head_dim = 72;
    c.problem.family = family, c.problem.tiling = tiling;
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
    const fg_trial_tensor *o = &trial.tensors[FG_O];
    const uint32_t hash = XXH32(o->values, fg_trial_count(o) * sizeof(float), 0);
    fg_trial_destroy(&trial);
    return hash;
}

static uint32_t hash_section(size_t i) { return XXH32(sections[i], SECTION_BYTES, 0); }

static bool differs(const expected *e, int32_t dtype, uint32_t hash) {
    if (hash == e->hash[dtype == FG_DTYPE_BF16]) return false;
    print_error("%s gave 0x%08" PRIx32 " in %s\n", e->name, hash,
                dtype == FG_DTYPE_BF16 ? "bf16" : "fp16");
    return true;
}

static void hopper_primitives_agree(void **state) {
    if (!is_hopper()) skip();
    const size_t last = FG_COUNT(HOPPER) - 1;
    int differences = 0;
    for (int i = 0; i < 2; i++) {
        const int32_t dtype = i ? FG_DTYPE_BF16 : FG_DTYPE_F16;
        differences += differs(&HOPPER[last], dtype, run(dtype, NULL, NULL));
        for (size_t s = 0; s < last; s++)
            differences += differs(&HOPPER[s], dtype, hash_section(s));
        assert_approximations(sections[last]);
    }
    assert_int_equal(differences, 0);
}

static void cluster_primitives_agree(void **state) {
    if (!is_hopper()) skip();
    int differences = 0;
    for (int i = 0; i < small_or(1, 2); i++) {
        const int32_t dtype = i ? FG_DTYPE_BF16 : FG_DTYPE_F16;
        run(dtype, NULL, "n=32");
        for (size_t s = 0; s < FG_COUNT(CLUSTER); s++)
            differences += differs(&CLUSTER[s], dtype, hash_section(s));
    }
    assert_int_equal(differences, 0);
}

static void fp8_primitives_agree(void **state) {
    if (!is_hopper()) skip();
    run(FG_DTYPE_F16, NULL, "n=48");
    int differences = 0;
    for (size_t s = 0; s < FG_COUNT(FP8); s++)
        differences += differs(&FP8[s], FG_DTYPE_F16, hash_section(s));
    assert_int_equal(differences, 0);
}

// With the GPU's own instructions, and with those that an sm_80 has.
static void portable_primitives_agree(void **state) {
    int differences = 0;
    for (int i = 0; i < 4; i++) {
        const int32_t dtype = i % 2 ? FG_DTYPE_BF16 : FG_DTYPE_F16;
        run(dtype, i / 2 ? "sm80" : NULL, "n=16");
        for (size_t s = 0; s < FG_COUNT(PORTABLE); s++)
            differences += differs(&PORTABLE[s], dtype, hash_section(s));
        const float *x = sections[FG_COUNT(PORTABLE)];
        for (int t = 0; t < THREADS; t++) {
            assert_true(fabs(x[THREADS + t] / tanh((double)x[t]) - 1) < 0x1p-11);
            assert_true(x[2 * THREADS + t] == 1 && x[3 * THREADS + t] == -1);
            assert_true(isnan(x[4 * THREADS + t]));
            assert_true(x[5 * THREADS + t] == (t % 3 ? 0x1p-149F : 0)); // a flag
        }
    }
    assert_int_equal(differences, 0);
}

// The argument is the folder that holds the kernels.
int main(int argc, char **argv) {
    require_device();
    if (argc != 2) return EXIT_FAILURE;
    setenv("FLASHGEN_TEMPLATE_DIR", argv[1], 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hopper_primitives_agree), cmocka_unit_test(cluster_primitives_agree),
        cmocka_unit_test(fp8_primitives_agree), cmocka_unit_test(portable_primitives_agree)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
