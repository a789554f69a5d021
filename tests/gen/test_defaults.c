// No default tiling may spill or have its wgmma serialised, by NVRTC's own log. Compiling them all
// takes long, so without $FLASHGEN_TEST_ALL a seeded sample stands for them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "gen/lua/generate.h"
#include "gen/parallel.h"
#include "gen/records/records.h"
#include "runtime/problem/tiling.h"
#include "tests/support/harness.h"

typedef struct target {
    const char *arch, *family;
} target;

static const target HOPPER = {.arch = "sm_90a"};
static const target OTHERS[] = {{.arch = "sm_80"},  {.arch = "sm_86"},
                                {.arch = "sm_89"},  {.arch = "sm_100"},
                                {.arch = "sm_120"}, {.arch = "sm_90a", .family = "sm80"}};
static const int32_t COMMON_DIMS[][2] = {{64, 64}, {96, 96}, {128, 128}, {192, 128}, {256, 256}};

// Forward, backward and deterministic backward, each causal or not and packed or not.
enum { PASSES = 3, KINDS = 4 * PASSES, SHORTEST = 64, LONGEST = 16384 };

static fg_problem problems[8192];
static size_t count;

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

// In every bucket of lengths. The cache folds those that have the same tiling.
static void add_lengths(fg_problem p) {
    for (; p.len_q <= LONGEST; p.len_q = p.len_q ? 2 * p.len_q : SHORTEST) {
        assert_true(count < FG_COUNT(problems));
        problems[count++] = p;
    }
}

static void add_kinds(target on, int32_t d_qk, int32_t d_v) {
    for (int32_t kind = 0; kind < KINDS; kind++) add_lengths(problem_of(on, kind, d_qk, d_v));
}

// Grouped heads get a backward with GQA splits.
static void add_grouped(void) {
    for (int32_t i = 0; i < (int32_t)FG_COUNT(COMMON_DIMS); i++) {
        for (int32_t kind = 4 + i % 2; kind < KINDS; kind += 3) {
            fg_problem p = problem_of(HOPPER, kind, COMMON_DIMS[i][0], COMMON_DIMS[i][1]);
            p.heads = 8, p.heads_kv = 2;
            add_lengths(p);
        }
    }
}

// One query; a tree's worth of them, or on Hopper prefill too; and e4m3.
static void add_kv_caches(const char *arch) {
    for (int32_t i = 0; i < 9; i++) {
        const bool many = i % 3 == 1, prefill = many && strcmp(arch, HOPPER.arch) == 0;
        problems[count++] = (fg_problem){.size = sizeof(fg_problem),
                                         .pass = prefill ? FG_PASS_FORWARD : FG_PASS_DECODE,
                                         .kv_cache = 1,
                                         .dtype = FG_DTYPE_BF16,
                                         .kv_dtype = i % 3 == 2 ? FG_DTYPE_E4M3 : 0,
                                         .causal = FG_CAUSAL_BOTTOM_RIGHT,
                                         .head_dim = 64 << i / 3,
                                         .heads = 32,
                                         .heads_kv = 8,
                                         .len_q = many ? 16 : 1,
                                         .arch = arch};
    }
}

// An engine's steps, from either kind of cache, and dense problems whose heads are packed.
static void add_packed_heads(target on) {
    for (int32_t i = 0; i < (int32_t)FG_COUNT(COMMON_DIMS); i++) {
        for (int32_t kind = 0; kind < 5; kind++) {
            fg_problem p = problem_of(on, kind ? 3 : i % 4, COMMON_DIMS[i][0], COMMON_DIMS[i][1]);
            p.heads = 32, p.heads_kv = 8, p.len_q = SHORTEST, p.len_k = kind == 2 ? 500 : LONGEST;
            p.kv_cache = kind > 0,
            p.kv_dtype = kind == 2 && on.arch == HOPPER.arch ? FG_DTYPE_E4M3 : 0;
            p.batch_invariant = kind == 3, p.shared_prefix = kind == 4;
            problems[count++] = p;
        }
    }
}

static void list_problems(void) {
    uint64_t seed = 1;
    count = 0;
    for (int32_t d = 8; d <= 256; d += 8) add_kinds(HOPPER, d, d);
    add_kinds(HOPPER, 192, 128);
    for (int i = 0; i < 6; i++) {
        const int32_t d_qk = 8 + 8 * (int32_t)fg_random_below(&seed, 32);
        add_kinds(HOPPER, d_qk, 8 + 8 * (int32_t)fg_random_below(&seed, 32));
    }
    add_grouped();
    add_kv_caches(HOPPER.arch);
    add_packed_heads(HOPPER), add_packed_heads(OTHERS[0]), add_packed_heads(OTHERS[2]);
    for (size_t i = 0; i < FG_COUNT(OTHERS); i++) {
        for (int32_t d = 64; d <= 256; d *= 2) add_kinds(OTHERS[i], d, d);
        if (!OTHERS[i].family) add_kv_caches(OTHERS[i].arch);
    }
}

// A set of things that a sample must meet: a target, or for one family's pass a knob's setting, an
// option or a common head dim.
enum { MOST_TRAITS = 512 };
typedef struct traits {
    bool has[MOST_TRAITS];
} traits;
static char trait_names[MOST_TRAITS][96];

static void add_trait(traits *set, const char *kernel, const char *what, long value) {
    char name[sizeof *trait_names];
    snprintf(name, sizeof name, "%.24s, %.24s=%ld", kernel, what, value);
    size_t i = 0;
    while (*trait_names[i] && strcmp(trait_names[i], name) != 0) assert_true(++i < MOST_TRAITS);
    memcpy(trait_names[i], name, sizeof name);
    set->has[i] = true;
}

static bool has_common_dims(const fg_problem *p) {
    for (size_t i = 0; i < FG_COUNT(COMMON_DIMS); i++) {
        if (p->head_dim == COMMON_DIMS[i][0] && p->head_dim_v == COMMON_DIMS[i][1]) return true;
    }
    return false;
}

static void add_traits(traits *set, const fg_problem *p, const char *tiling) {
    const bool hopper = !p->family && strcmp(p->arch, HOPPER.arch) == 0;
    const char *kernel = p->pass == FG_PASS_DECODE ? "decode"
                         : p->kv_cache && hopper   ? "prefill"
                         : p->kv_cache             ? "prefill/sm80"
                         : p->pass == FG_PASS_BACKWARD
                             ? (hopper ? "sm90/backward" : "sm80/backward")
                             : (hopper ? "sm90/forward" : "sm80/forward");
    add_trait(set, p->arch, "forced_family", p->family != NULL);
    add_trait(set, kernel, "dtype", p->dtype), add_trait(set, kernel, "kv_dtype", p->kv_dtype);
    add_trait(set, kernel, "causal", p->causal), add_trait(set, kernel, "packed", p->layout);
    add_trait(set, kernel, "deterministic", p->deterministic);
    if (hopper && has_common_dims(p) && (!p->kv_cache || (p->head_dim & (p->head_dim - 1)) == 0))
        add_trait(set, kernel, "head_dim", p->head_dim);
    fg_knobs knobs;
    assert_true(fg_tiling_parse(tiling, &knobs));
    for (int i = 0; i < knobs.count; i++) {
        // Prefill is the forward and decode kernels together, whose knobs count on their own.
        if (!p->kv_cache || p->pass == FG_PASS_DECODE)
            add_trait(set, kernel, knobs.of[i].name, knobs.of[i].value);
    }
}

static void default_tiling(const fg_problem *p, char tiling[FG_TILING_BYTES]) {
    fg_engine *engine = NULL;
    fg_request request;
    assert_ok(fg_engine_resolve(&engine));
    assert_ok(fg_request_from(p, &request));
    fg_records_apply(engine, &request); // the shipped ones
    assert_ok(fg_complete_tiling(&request, tiling));
}

// Draws candidates, and keeps the one with the most traits not yet met until none is left. Returns
// the traits of them all.
static traits keep_a_sample(void) {
    static traits of[FG_COUNT(problems)];
    traits wanted = {0}, met = {0};
    uint64_t seed = (uint64_t)setting_or("SWEEP_SEED", 1);
    size_t drawn = 0;
    for (size_t i = 0; i < count; i++) {
        const fg_problem p = problems[i];
        if (!p.kv_cache && fg_random_below(&seed, has_common_dims(&p) ? 4 : 32)) continue;
        char tiling[FG_TILING_BYTES];
        default_tiling(&p, tiling);
        add_traits(&wanted, &p, tiling), add_traits(&of[drawn], &p, tiling);
        problems[drawn++] = p;
    }
    fg_problem sample[MOST_TRAITS];
    for (count = 0;; count++) {
        size_t best = 0, most = 0;
        for (size_t i = 0; i < drawn; i++) {
            size_t unmet = 0;
            for (size_t t = 0; t < MOST_TRAITS; t++) unmet += of[i].has[t] && !met.has[t];
            if (unmet > most) best = i, most = unmet;
        }
        if (!most) break;
        for (size_t t = 0; t < MOST_TRAITS; t++) met.has[t] |= of[best].has[t];
        sample[count] = problems[best];
    }
    memcpy(problems, sample, count * sizeof *sample);
    return wanted;
}

static void compile(void *reports, size_t i) {
    fg_kernel_report *k = (fg_kernel_report *)reports + i;
    k->size = sizeof *k;
    if (fg_compile(NULL, &problems[i], k) != FG_OK) print_error("%s\n", fg_last_error());
}

static bool is_clean(const fg_kernel_report *k) {
    return k->registers > 0 && !k->spill_bytes && !k->serialized;
}

static void defaults_compile_cleanly(void **state) {
    static fg_kernel_report reports[FG_COUNT(problems)];
    traits wanted = {0}, compiled = {0};
    list_problems();
    if (!whole_sweeps()) wanted = keep_a_sample();
    add_trait(&wanted, HOPPER.arch, "forced_family", 0);
    for (size_t i = 0; i < FG_COUNT(OTHERS); i++)
        add_trait(&wanted, OTHERS[i].arch, "forced_family", OTHERS[i].family != NULL);
    fg_parallel(count, compile, reports);

    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        const fg_kernel_report *k = &reports[i];
        const bool clean = is_clean(k);
        if (clean) add_traits(&compiled, &problems[i], k->tiling);
        if (clean && whole_sweeps()) continue;
        print_message("%s for %s, %s: %d bytes spilled, serialised %d\n", k->spec, problems[i].arch,
                      k->tiling, k->spill_bytes, k->serialized);
        failures += !clean;
    }
    assert_int_equal(failures, 0);
    for (size_t t = 0; t < MOST_TRAITS; t++) {
        if (wanted.has[t] && !compiled.has[t]) fail_msg("no kernel had %s", trait_names[t]);
    }
}

static void add_feature(uint32_t feature, int32_t pass, int32_t causal, int32_t d) {
    fg_problem p = problem_of(HOPPER, 4 * pass + causal, d, d);
    p.dtype = FG_DTYPE_BF16, p.features = feature;
    problems[count++] = p;
}

// Each feature alone. The sample has those that come nearest to spilling.
static void features_compile_cleanly(void **state) {
    static const uint32_t features[] = {FG_MASK,    FG_DROPOUT, FG_ALIBI, FG_BIAS,
                                        FG_SOFTCAP, FG_WINDOW,  FG_CHUNK};
    static fg_kernel_report reports[12 * FG_COUNT(features)];
    count = 0;
    if (whole_sweeps()) {
        for (int32_t i = 0; i < (int32_t)FG_COUNT(reports); i++)
            add_feature(features[i / 12], i / 2 % 2, i % 2, 64 << i / 4 % 3);
    } else {
        add_feature(FG_MASK, FG_PASS_BACKWARD, FG_CAUSAL_BOTTOM_RIGHT, 64);
        add_feature(FG_DROPOUT, FG_PASS_BACKWARD, FG_CAUSAL_BOTTOM_RIGHT, 64);
        add_feature(FG_ALIBI, FG_PASS_BACKWARD, 0, 64);
    }
    fg_parallel(count, compile, reports);
    for (const fg_kernel_report *k = reports; k < reports + count; k++) {
        if (!is_clean(k))
            fail_msg("%s: %d bytes spilled, serialised %d", k->spec, k->spill_bytes, k->serialized);
    }
}

// Choosing a tiling is quick, and rendering its source is not.
static void assert_default(target on, int32_t pass, int32_t d_qk, int32_t d_v, int64_t len_q) {
    static uint64_t seed = 1;
    fg_problem p = problem_of(on, 4 * pass, d_qk, d_v);
    p.len_q = len_q;
    char tiling[FG_TILING_BYTES], *source = NULL;
    if (whole_sweeps() || fg_random_below(&seed, 16) == 0) {
        assert_ok(fg_emit(NULL, &p, FG_EMIT_CUDA, &source));
    } else {
        default_tiling(&p, tiling);
    }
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

static void every_pair_of_cache_types_has_a_default(void **state) {
    static const int32_t types[] = {FG_DTYPE_F16, FG_DTYPE_BF16, FG_DTYPE_E4M3, FG_DTYPE_Q8_0,
                                    FG_DTYPE_Q4_0};
    for (int32_t i = 0; i < 25 * 2 * 2 * 2; i++) {
        fg_problem p = problem_of(i / 100 ? OTHERS[1] : HOPPER, i % 4, 64 << i % 3, 64 << i % 3);
        p.kv_cache = 1, p.kv_dtype = types[i % 5], p.v_dtype = types[i / 5 % 5];
        p.dtype = types[i / 25 % 2], p.q_dtype = i / 50 % 2 ? FG_DTYPE_F32 : 0;
        char tiling[FG_TILING_BYTES];
        default_tiling(&p, tiling);
    }
}

// The bits of a row depend on the width of a key tile.
static void invariant_tilings_agree_with_and_without_a_cache(void **state) {
    for (int32_t i = 0; i < 16 * 16 * 3; i += whole_sweeps() ? 1 : 17) {
        fg_problem p = problem_of(i / 256 ? OTHERS[i / 256 - 1] : HOPPER, i % 4,
                                  16 + i / 16 % 16 * 16, 16 + i % 16 * 16);
        char tilings[2][FG_TILING_BYTES];
        p.batch_invariant = 1;
        for (p.kv_cache = 0; p.kv_cache < 2; p.kv_cache++) default_tiling(&p, tilings[p.kv_cache]);
        if (strtol(strchr(tilings[0], 'x') + 1, NULL, 10) !=
            strtol(strchr(tilings[1], 'x') + 1, NULL, 10))
            fail_msg("d=%d/%d on %s: %s, but %s", p.head_dim, p.head_dim_v, p.arch, tilings[0],
                     tilings[1]);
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
        cmocka_unit_test(defaults_compile_cleanly),
        cmocka_unit_test(features_compile_cleanly),
        cmocka_unit_test(every_pair_of_dims_has_a_default),
        cmocka_unit_test(every_pair_of_cache_types_has_a_default),
        cmocka_unit_test(invariant_tilings_agree_with_and_without_a_cache),
        cmocka_unit_test(the_log_is_read_right)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
