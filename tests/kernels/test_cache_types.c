// KV caches of every type, and fp32 Q and O, against float64: through decode and through prefill.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "tests/support/harness.h"

enum { HEADS = 4, FEW = 2, MANY = 18 };

typedef struct form {
    const char *name, *family;
    int32_t q, k, v, dtype, d, d_v;
} form;

// CI takes the first. Its rows have 102 and 54 bytes, and so start at every even address.
static const form FORMS[] = {
    {"fp32 Q, q8_0 and q4_0", NULL, FG_DTYPE_F32, FG_DTYPE_Q8_0, FG_DTYPE_Q4_0, FG_DTYPE_F16, 96,
     96},
    {"fp32 Q, q4_0 and bf16, mma.sync", "sm80", FG_DTYPE_F32, FG_DTYPE_Q4_0, FG_DTYPE_BF16,
     FG_DTYPE_BF16, 128, 40},
    {"fp32 Q, fp16", NULL, FG_DTYPE_F32, 0, 0, FG_DTYPE_F16, 72, 72},
    {"bf16 Q, e4m3 and q8_0", NULL, 0, FG_DTYPE_E4M3, FG_DTYPE_Q8_0, FG_DTYPE_BF16, 64, 256},
    {"fp32 Q, wide", NULL, FG_DTYPE_F32, 0, 0, FG_DTYPE_F16, 576, 512},
    {"fp32 Q, wide, mma.sync", "sm80", FG_DTYPE_F32, 0, 0, FG_DTYPE_F16, 320, 256},
};
static const form *current;
static int64_t queries;
static fg_trial trial;

// Each form is one kernel, whatever the shape.
static fg_case masked(int64_t batch, int64_t keys, int64_t page_size) {
    fg_case c = simple_case(FG_PASS_FORWARD, queries, keys);
    fg_problem *p = &c.problem;
    p->kv_cache = 1, p->features = FG_BIAS | FG_BIAS_MASK;
    p->q_dtype = current->q, p->kv_dtype = current->k, p->v_dtype = current->v;
    p->dtype = current->dtype, p->head_dim = current->d, p->head_dim_v = current->d_v;
    p->v_in_k = current->d > 512, p->family = current->family ? current->family : p->family;
    p->tiling = current->d > 256 ? NULL : "decode_m=16,decode_n=32,decode_warps=2,decode_blocks=1";
    p->batch = batch, p->heads = HEADS, p->heads_kv = 1, c.page_size = page_size;
    return c;
}

// Every query sees the keys from `first` to `end` - 1, of which the later queries lose one.
static void begin(const fg_case *c, int64_t first, int64_t end) {
    fg_trial_destroy(&trial);
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
    const fg_host_input *bias = fg_trial_input(&trial, ".bias");
    for (int64_t i = 0; i < (int64_t)fg_element_count(bias); i++) {
        const int64_t key = i % bias->extent[3], query = i / bias->extent[3] % bias->extent[2];
        const bool seen = key >= first && key < end && (query == 0 || key != first + query);
        bias->values[i].real = seen ? (double)(i % 5) / 4 : -INFINITY;
    }
}

static void any_layout_is_right(void **state) {
    const int32_t used[] = {131, 0, 37};
    const int64_t page_sizes[] = {0, 1, 16, 7};
    for (int i = 0; i < FG_ARRANGEMENTS; i++) {
        fg_case c = masked(i ? 3 : 1, 131, page_sizes[i]);
        c.problem.heads_kv = 1 + i / 3, c.used_k = used;
        for (int id = 0; id < FG_TENSORS; id++) c.arrangements[id] = (fg_arrangement)i;
        begin(&c, 0, 131);
        assert_true(trial_passes(&trial));
    }
}

static void hidden_stretches_are_left_out(void **state) {
    // Decode interleaves its key tiles from sixteen of them on.
    const int64_t keys = !on_emulator() ? 30000 : queries == FEW ? 2100 : 300;
    const int64_t stretches[][2] = {{keys / 2, keys / 2 + 70}, {keys - 40, keys}, {0, 0}};
    for (size_t i = 0; i < FG_COUNT(stretches); i++) {
        const fg_case c = masked(1, keys, 0);
        begin(&c, stretches[i][0], stretches[i][1]);
        assert_true(trial_passes(&trial));
    }
}

// Each row is scaled on its own, so neither those past fp16's range nor tiny ones lose anything.
static void q_may_have_any_size(void **state) {
    const float sizes[] = {1e9F, 1e-12F};
    for (size_t i = 0; i < FG_COUNT(sizes); i++) {
        fg_case c = masked(1, 70, 0);
        c.scale = 0.1 / sizes[i];
        begin(&c, 0, 70);
        fg_trial_tensor *q = &trial.tensors[FG_Q];
        for (size_t n = 0; n < fg_trial_count(q); n++)
            q->values[n] *= sizes[i] * (n / (size_t)q->width % 3 ? 1 : 1e-6F);
        assert_true(trial_passes(&trial));
    }
}

// The first query alone sees that key. With 40 keys a block has them all, and with 400 its splits
// are combined.
static void a_nan_reaches_just_the_rows_that_see_it(void **state) {
    for (int64_t keys = 40; keys <= 400; keys += 360) {
        fg_case c = masked(1, keys, 16);
        begin(&c, 0, keys);
        const fg_host_input *bias = fg_trial_input(&trial, ".bias");
        for (int64_t i = 0; i < (int64_t)fg_element_count(bias) / keys; i++)
            bias->values[i * keys + 30].real = i % queries ? -INFINITY : 0;
        fg_standard clean;
        assert_ok(fg_trial_upload(&trial));
        assert_ok(fg_standard_compute(&trial, &clean));
        const fg_trial_tensor *v = &trial.tensors[c.problem.v_in_k ? FG_K : FG_V];
        for (int64_t i = 0; i < v->width; i++) v->values[30 * v->width + i] = NAN;
        assert_ok(fg_trial_run(&trial));
        for (int i = 0; i < HEADS * current->d_v; i++) {
            assert_true(isnan(trial.tensors[FG_O].values[i]));
            trial.tensors[FG_O].values[i] = (float)clean.exact.tensors[FG_O][i];
        }
        for (int i = 0; c.problem.v_in_k && i < HEADS; i++)
            trial.tensors[FG_LSE].values[i] = (float)clean.exact.tensors[FG_LSE][i];
        const fg_check_report report = fg_standard_apply(&clean, &trial);
        fg_results_release(&clean.exact);
        if (!report.passed) fail_msg("%s", report.detail);
    }
}

static void a_page_outside_the_cache_counts_only_where_it_is_seen(void **state) {
    const fg_case c = masked(1, 96, 16);
    begin(&c, 0, 80);
    assert_true(trial_passes(&trial));
    const int32_t outside = -1;
    for (int page = 5; page >= 4; page--) {
        assert_ok(FG_CU(trial.driver, cuMemcpyHtoD, (uintptr_t)(trial.args.block_table + page),
                        &outside, sizeof outside));
        assert_ok(fg_trial_rerun(&trial));
        for (size_t i = 0; i < fg_trial_count(&trial.tensors[FG_O]); i++)
            assert_true(!isnan(trial.tensors[FG_O].values[i]) == (page == 5));
    }
}

// TMA takes rows of blocks only where those of all heads make a multiple of 16 bytes, as they do
// here, and whole boxes of them. Some heads then start in the middle of a chunk.
static void tma_gives_the_bits_of_cp_async(void **state) {
    static const int32_t forms[][4] = {{FG_DTYPE_Q8_0, FG_DTYPE_Q4_0, 128, 2},
                                       {FG_DTYPE_Q4_0, FG_DTYPE_E4M3, 96, 8},
                                       {FG_DTYPE_F16, FG_DTYPE_Q8_0, 64, 4}};
    if (!is_hopper()) skip();
    const int32_t used[] = {320, 151};
    for (int i = 0; i < (on_emulator() ? small_or(2, 6) : 6); i++) {
        uint64_t hashes[2];
        for (int tma = 0; tma < 2; tma++) {
            fg_case c = simple_case(FG_PASS_DECODE, 3, 320);
            fg_problem *p = &c.problem;
            p->tiling = i % 2 ? "32x32,warps=4,blocks=1" : "16x32,warps=4,blocks=1";
            p->kv_cache = 1, p->dtype = FG_DTYPE_F16, p->family = tma ? "sm90" : "sm80";
            p->batch = 2;
            p->kv_dtype = forms[i % 3][0], p->v_dtype = forms[i % 3][1];
            p->head_dim = forms[i % 3][2], p->heads_kv = forms[i % 3][3];
            p->heads = 7 * p->heads_kv, c.page_size = 16L * (i % 3), c.used_k = used;
            fg_trial_destroy(&trial);
            assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
            assert_true(trial_passes(&trial));
            hashes[tma] = hash_outputs(&trial);
        }
        assert_true(hashes[0] == hashes[1]);
    }
}

static void the_copy_has_limits(void **state) {
    current = FORMS, queries = MANY;
    const fg_case c = masked(1, 70, 16);
    begin(&c, 0, 70);
    fg_args args = trial.args;
    size_t small, large, larger;
    assert_ok(fg_workspace_size(trial.plans[0], &args, &small));
    args.len_k = 1 << 24;
    assert_ok(fg_workspace_size(trial.plans[0], &args, &large));
    args.len_k = 1 << 25;
    assert_ok(fg_workspace_size(trial.plans[0], &args, &larger));
    assert_true(large - small > 1U << 30 && larger - large < 1U << 24);

    fg_case shared = c;
    shared.problem.features = 0, shared.problem.shared_prefix = 1, shared.problem.tiling = NULL;
    fg_plan *plan;
    assert_refused(fg_plan_create(NULL, &shared.problem, FG_CURRENT_DEVICE, &plan),
                   FG_ERROR_UNSUPPORTED, "shared_prefix needs K and V of one type");
}

static void append_rotates_and_quantises(void **state) {
    static const int32_t types[] = {FG_DTYPE_Q4_0, FG_DTYPE_Q8_0, FG_DTYPE_BF16, FG_DTYPE_E4M3};
    const int32_t used[] = {3, 37};
    for (int32_t i = 0; i < (on_emulator() ? small_or(3, 12) : 12); i++) {
        fg_case c = simple_case(FG_PASS_APPEND, 3, 40);
        c.problem.batch = 2, c.problem.heads = 2, c.problem.head_dim = 96,
        c.problem.head_dim_v = 32;
        c.problem.kv_dtype = types[i / 3], c.problem.v_dtype = types[(i / 3 + 1) % 4];
        c.rotary = i % 3, c.rotary_dim = 44, c.used_k = used, c.page_size = i % 2 * 4L;
        assert_true(case_passes(NULL, &c));
    }
}

static uint64_t generator;
static int32_t below(int64_t bound) { return (int32_t)fg_random_below(&generator, bound); }

// Problem i has the i-th pair of types, and depends only on i, as in test_sweep.
static fg_case draw_case(long i, int32_t *offsets, int32_t *used) {
    static const int32_t types[] = {FG_DTYPE_Q8_0, FG_DTYPE_Q4_0, FG_DTYPE_F16, FG_DTYPE_BF16,
                                    FG_DTYPE_E4M3};
    static const uint32_t features[] = {
        FG_SINKS | FG_WINDOW, FG_SOFTCAP, FG_ALIBI, FG_TREE, FG_MASK, FG_BIAS | FG_BIAS_MASK};
    static const int64_t page_sizes[] = {0, 0, 1, 3, 16, 256};
    generator = (uint64_t)i << 32;
    const bool prefill = below(2);
    fg_case c = simple_case(prefill ? FG_PASS_FORWARD : FG_PASS_DECODE, 0, 0);
    fg_problem *p = &c.problem;
    p->kv_cache = 1, p->kv_dtype = types[i % 5], p->v_dtype = types[(i + i / 5) % 5];
    p->dtype = below(2) ? FG_DTYPE_F16 : FG_DTYPE_BF16, p->q_dtype = below(2) ? FG_DTYPE_F32 : 0;
    p->family = below(3) ? p->family : "sm80";
    p->layout = below(2), p->causal = below(3), p->batch_invariant = below(8) == 0;
    p->head_dim = below(2) ? 128 : 32 + 32 * below(8),
    p->head_dim_v = below(4) ? 0 : 32 << below(4);
    p->features = below(2) ? 0 : features[below(FG_COUNT(features))];
    p->batch = 1 + below(4), p->heads_kv = 1 + below(3), p->heads = p->heads_kv * (1 + below(5));
    p->len_k = below(on_emulator() ? 400 : 2500), p->len_q = 1 + below(prefill ? 90 : 12);
    offsets[0] = 0;
    for (int64_t b = 0; b < p->batch; b++)
        used[b] = below(p->len_k + 1), offsets[b + 1] = offsets[b] + below(p->len_q + 1);
    if (p->layout == FG_LAYOUT_PACKED)
        c.offsets_q = offsets, p->len_q = offsets[p->batch] + below(3);
    c.used_k = below(4) ? used : NULL, c.page_size = page_sizes[below(FG_COUNT(page_sizes))];
    c.scale = below(3) ? 0 : (double)(below(200) - 50) / 600, c.seed = (uint64_t)i;
    for (int id = 0; id < FG_TENSORS; id++)
        c.arrangements[id] = (fg_arrangement)below(FG_ARRANGEMENTS);
    return c;
}

static void random_problems_of_every_pair_match_the_reference(void **state) {
    const long first = setting_or("SWEEP_FIRST", 0),
               count = setting_or("SWEEP_COUNT", on_emulator() ? small_or(2, 25) : 100);
    int failures = 0;
    for (long i = first; i < first + count; i++) {
        int32_t offsets[5], used[4];
        const fg_case c = draw_case(i, offsets, used);
        failures += !case_passes(NULL, &c);
    }
    printf("%ld random problems from number %ld on: %d failed\n", count, first, failures);
    assert_int_equal(failures, 0);
}

// With SWEEP_FIRST it runs only the sweep, and with FORM only that form.
int main(void) {
    require_device();
    const struct CMUnitTest sweep[] = {
        cmocka_unit_test(random_problems_of_every_pair_match_the_reference)};
    const struct CMUnitTest finite[] = {cmocka_unit_test(any_layout_is_right),
                                        cmocka_unit_test(hidden_stretches_are_left_out),
                                        cmocka_unit_test(q_may_have_any_size)};
    const struct CMUnitTest faults[] = {
        cmocka_unit_test(a_nan_reaches_just_the_rows_that_see_it),
        cmocka_unit_test(a_page_outside_the_cache_counts_only_where_it_is_seen)};
    const struct CMUnitTest once[] = {cmocka_unit_test(tma_gives_the_bits_of_cp_async),
                                      cmocka_unit_test(the_copy_has_limits),
                                      cmocka_unit_test(append_rotates_and_quantises)};
    const long only = setting_or("FORM", -1), all = (long)FG_COUNT(FORMS);
    const long end = setting_or("SWEEP_FIRST", -1) >= 0 ? 0
                     : only >= 0 && only < all          ? only + 1
                     : on_emulator()                    ? small_or(1, all)
                                                        : all;
    int failures = 0;
    for (long i = only < 0 ? 0 : only; i < end; i++) {
        for (queries = FEW, current = &FORMS[i]; queries <= MANY; queries += MANY - FEW) {
            printf("%s, %d queries\n", current->name, (int)queries);
            failures += cmocka_run_group_tests(finite, NULL, NULL);
            failures += cmocka_run_group_tests(faults, NULL, NULL);
        }
        if (i == 0) failures += cmocka_run_group_tests(once, NULL, NULL);
    }
    fg_trial_destroy(&trial);
    return failures + (only < 0 ? run_without_slow_paths(sweep, FG_COUNT(sweep)) : 0);
}
