// Inputs at which the main loops alone would be wrong: garbage that nobody may see, huge values,
// and rows with extreme scores. Each runs forward and through every form of backward.
#include <float.h>
#include <math.h>
#include <string.h>

#include "tests/support/harness.h"

typedef struct form {
    const char *name, *sm90, *sm80;
    int32_t dtype, d;
} form;

static const form FORMS[] = {
    {"fused", "128x128,fused=1", "team=1,fused=1", FG_DTYPE_BF16, 64},
    {"split", "fused=0,saved=0", "fused=0", FG_DTYPE_F16, 72},
    {"paired and saved", "64x64,fused=0,paired=1,saved=1",
     "64x64,warps=4,team=2,parts=1,stages=1,fused=1", FG_DTYPE_BF16, 128},
};
static const form *current;
static fg_trial trial;

static void begin(const fg_case *c) {
    fg_trial_destroy(&trial);
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
}

static fg_case both_passes(int64_t len_q, int64_t len_k, int32_t causal) {
    fg_case c = simple_case(FG_PASS_BACKWARD, len_q, len_k);
    c.problem.tiling = on_sm80_family() ? current->sm80 : current->sm90;
    c.problem.dtype = current->dtype, c.problem.head_dim = current->d, c.problem.causal = causal;
    return c;
}

static float *row_of(fg_tensor_id id, int64_t row) {
    return trial.tensors[id].values + row * trial.tensors[id].heads * trial.tensors[id].width;
}

// A third of the elements of those rows become NaN, and others infinite.
static void spoil(fg_tensor_id id, int64_t first, int64_t end) {
    for (float *x = row_of(id, first); x < row_of(id, end); x++) {
        const int64_t i = x - trial.tensors[id].values;
        *x = i % 3 == 0 ? NAN : i % 7 == 0 ? -INFINITY : *x;
    }
}

static void assert_unseen(fg_tensor_id id, int64_t first, int64_t end) {
    fg_standard clean;
    assert_ok(fg_trial_upload(&trial));
    assert_ok(fg_standard_compute(&trial, &clean));
    spoil(id, first, end);
    assert_ok(fg_trial_run(&trial));
    const fg_check_report report = fg_standard_apply(&clean, &trial);
    fg_results_release(&clean.exact);
    if (!report.passed) fail_msg("garbage in %s: %s", FG_TENSOR_KINDS[id].name, report.detail);
}

static void garbage_that_nobody_sees_changes_nothing(void **state) {
    const fg_tensor_id ids[] = {FG_K, FG_V, FG_Q, FG_D_O};
    for (size_t i = 0; i < FG_COUNT(ids); i++) {
        const bool keys = FG_TENSOR_KINDS[ids[i]].of_keys;
        fg_case c = keys ? both_passes(40, 70, FG_CAUSAL_TOP_LEFT)
                         : both_passes(70, 40, FG_CAUSAL_BOTTOM_RIGHT);
        c.problem.heads = 2, c.problem.heads_kv = 1, c.problem.batch = 2, c.with_d_lse = true;
        begin(&c);
        assert_unseen(ids[i], 70 + (keys ? 40 : 0), 70 + (keys ? 70 : 30));
    }
}

static void garbage_reaches_just_the_rows_that_see_it(void **state) {
    const fg_case c = both_passes(150, 150, FG_CAUSAL_BOTTOM_RIGHT);
    begin(&c);
    fill_ramp(&trial);
    row_of(FG_V, 140)[3] = NAN, row_of(FG_V, 20)[5] = -INFINITY;
    assert_ok(fg_trial_run(&trial));
    for (int64_t row = 0; row < 150; row++) {
        const float *o = row_of(FG_O, row), mean = (float)row / 2;
        assert_true(row < 140 ? o[3] == mean : isnan(o[3]));
        assert_true(o[5] == (row < 20 ? mean : -INFINITY) && o[4] == mean);
        assert_true(isfinite(*row_of(FG_DQ, row)) == (row < 20));
    }
}

// Earlier keys weigh 2^38 times as much as the later ones, which the main loop meets first.
static void the_largest_values_do_not_overflow(void **state) {
    if (current->dtype != FG_DTYPE_BF16) skip();
    fg_case c = both_passes(2, 600, 0);
    c.problem.pass = FG_PASS_FORWARD, c.problem.tiling = NULL, c.scale = 1;
    begin(&c);
    fill(&trial, FG_Q, 0), fill(&trial, FG_V, -0x1.fep127F);
    *row_of(FG_Q, 0) = 1;
    for (int64_t key = 0; key < 600; key++) *row_of(FG_K, key) = key < 300 ? 26.5F : 0;
    assert_ok(fg_trial_run(&trial));
    assert_rows(&trial, FG_O, 0, 2, -0x1.fep127F);
}

// One key's score stands out by `margin` in every row.
static void run_with_a_dominant_key(const fg_case *c, int64_t key, float margin) {
    begin(c);
    trial.setup.scale = trial.args.scale = 0.125;
    for (int64_t row = 0; row < c->problem.len_q; row++) *row_of(FG_Q, row) = 8;
    for (int64_t row = 0; row < c->problem.len_k; row++) *row_of(FG_K, row) = 0;
    *row_of(FG_K, key) = margin;
    assert_ok(fg_trial_run(&trial));
}

// The true gradients vanish, so these are held to a thousandth of their usual size.
static void assert_small_gradients(void) {
    fg_standard standard;
    assert_ok(fg_standard_compute(&trial, &standard));
    standard.allowed[FG_DQ] += 1e-3, standard.allowed[FG_DK] += 1e-3;
    const fg_check_report report = fg_standard_apply(&standard, &trial);
    fg_results_release(&standard.exact);
    if (!report.passed) fail_msg("%s", report.detail);
}

static void a_key_with_all_the_weight_has_small_gradients(void **state) {
    const float margins[] = {17, 20, 23, 27, 33, 60};
    const fg_case c = both_passes(130, 400, 0);
    for (size_t i = 0; i < FG_COUNT(margins); i++) {
        run_with_a_dominant_key(&c, 10 + 130 * (int64_t)(i % 3), margins[i]);
        assert_small_gradients();
    }
}

static void dropout_keeps_them_small(void **state) {
    fg_case c = both_passes(70, 200, 0);
    c.problem.features = FG_DROPOUT;
    run_with_a_dominant_key(&c, 30, 20);
    assert_small_gradients();
}

// Rounding then matters about as much as the other keys do. All rows' errors meet in one row of dK,
// which is a single draw, so this compares dQ.
static void a_key_with_most_of_the_weight_is_as_accurate_as_unfused(void **state) {
    const fg_case c = both_passes(130, 400, 0);
    for (int margin = 7; margin <= 15; margin += 2) {
        run_with_a_dominant_key(&c, 10 + 130 * (margin % 3), (float)margin);
        fg_results exact, unfused;
        assert_ok(fg_reference(&trial, false, &exact));
        assert_ok(fg_reference(&trial, true, &unfused));
        double ours = 0, theirs = 0;
        for (size_t i = 0; i < fg_trial_count(&trial.tensors[FG_DQ]); i++) {
            ours = hypot(ours, trial.tensors[FG_DQ].values[i] - exact.tensors[FG_DQ][i]);
            theirs = hypot(theirs, unfused.tensors[FG_DQ][i] - exact.tensors[FG_DQ][i]);
        }
        fg_results_release(&exact), fg_results_release(&unfused);
        if (!(ours <= 2 * theirs)) fail_msg("margin %d: %g, unfused %g", margin, ours, theirs);
    }
}

static void assert_accurate(void) {
    fg_check_report report;
    assert_ok(fg_trial_run(&trial));
    assert_ok(fg_trial_judge(&trial, &report));
    if (!(report.relative_l2 < 6e-3)) fail_msg("%s", report.detail);
}

// All scores of every third row are 2^30 or its negative, beside which LSE cannot hold log(90).
static void huge_ties_share_their_weight(void **state) {
    const fg_case c = both_passes(70, 90, FG_CAUSAL_BOTTOM_RIGHT);
    begin(&c);
    trial.setup.scale = trial.args.scale = 1;
    for (int64_t key = 0; key < 90; key++) row_of(FG_K, key)[0] = 0x1p15F;
    for (int64_t row = 0; row < 70; row++) {
        for (int i = 0; i < current->d; i++) row_of(FG_Q, row)[i] *= row % 3 ? 0.125F : 0;
        row_of(FG_Q, row)[0] = row % 3 ? 0 : row % 2 ? 0x1p15F : -0x1p15F;
    }
    fg_standard standard;
    assert_ok(fg_trial_run(&trial));
    assert_ok(fg_standard_compute(&trial, &standard));
    for (size_t i = 0; i < fg_trial_count(&trial.tensors[FG_DV]); i++)
        assert_true(fabs(trial.tensors[FG_DV].values[i] - standard.exact.tensors[FG_DV][i]) < 0.02);
    for (size_t i = 1; i < fg_trial_count(&trial.tensors[FG_DQ]); i += (size_t)current->d)
        assert_true(fabs(trial.tensors[FG_DQ].values[i] - standard.exact.tensors[FG_DQ][i]) < 0.06);
    fg_results_release(&standard.exact);
}

// Q is 0 in the masked rows, so that they are uniform in float64 as they are in fp32.
static void rows_under_a_huge_negative_bias_are_uniform(void **state) {
    const float fills[] = {-1e5F, -1e9F, -3e12F};
    for (size_t i = 0; i < FG_COUNT(fills); i++) {
        fg_case c = both_passes(40, 70, 0);
        c.problem.features = FG_BIAS | FG_BIAS_GRADIENT | (current == FORMS ? FG_SOFTCAP : 0);
        c.problem.bias_dtype = FG_DTYPE_F32;
        begin(&c);
        fg_value *bias = fg_trial_input(&trial, ".bias")->values;
        for (int64_t row = 3; row < 40; row += 5) {
            memset(row_of(FG_Q, row), 0, (size_t)current->d * sizeof(float));
            for (int64_t key = 0; key < 70; key++)
                bias[70 * row + key].real = key < 60 ? fills[i] : -INFINITY;
        }
        assert_accurate();
    }
}

static void an_infinite_sink_takes_all_the_weight(void **state) {
    fg_case c = both_passes(40, 70, 0);
    c.problem.features = FG_SINKS;
    begin(&c);
    fg_trial_input(&trial, ".sinks")->values[0].real = INFINITY;
    assert_ok(fg_trial_run(&trial));
    assert_rows(&trial, FG_LSE, 0, 40, INFINITY);
    assert_rows(&trial, FG_O, 0, 40, 0), assert_rows(&trial, FG_DQ, 0, 40, 0);
    assert_rows(&trial, FG_DK, 0, 70, 0), assert_rows(&trial, FG_DV, 0, 70, 0);
    assert_true(*trial.inputs->gradients[trial.inputs->count - 1] == 0);
}

static void a_mask_hides_garbage_in_a_packed_batch(void **state) {
    const int32_t offsets_q[] = {0, 9, 40}, offsets_k[] = {0, 20, 120};
    fg_case c = both_passes(40, 120, FG_CAUSAL_BOTTOM_RIGHT);
    c.problem.features = FG_WINDOW | FG_DROPOUT | FG_SOFTCAP;
    pack_case(&c, 2, offsets_q, offsets_k);
    for (fg_tensor_id id = FG_K; id <= FG_V; id++) {
        begin(&c);
        fg_trial_input(&trial, ".window_left")->scalar = 15;
        assert_unseen(id, 20, 20 + 69 - 15);
    }
}

static void a_bias_of_minus_infinity_hides_garbage(void **state) {
    fg_case c = both_passes(40, 70, 0);
    c.problem.features = FG_BIAS | FG_BIAS_GRADIENT | FG_SOFTCAP,
    c.problem.bias_dtype = FG_DTYPE_F32;
    for (fg_tensor_id id = FG_K; id <= FG_V; id++) {
        begin(&c);
        for (int i = 0; i < 40 * 70; i++) {
            if (i % 70 >= 50) fg_trial_input(&trial, ".bias")->values[i].real = -INFINITY;
        }
        assert_unseen(id, 50, 70);
    }
}

static void a_sequence_that_overruns_its_tensor_is_nan(void **state) {
    const int32_t offsets[] = {0, 9, 40}, beyond[] = {0, 9, 41};
    fg_case c = both_passes(40, 40, FG_CAUSAL_BOTTOM_RIGHT);
    c.problem.pass = FG_PASS_FORWARD, c.problem.tiling = NULL;
    pack_case(&c, 2, offsets, offsets);
    for (int keys = 0; keys < 2; keys++) {
        begin(&c);
        fill(&trial, FG_V, 1);
        assert_ok(FG_CU(trial.driver, cuMemcpyHtoD, trial.offsets[keys], beyond, sizeof beyond));
        assert_ok(fg_trial_run(&trial));
        assert_true(fabsf(*row_of(FG_O, 8) - 1) < 0.01F);
        for (int64_t row = 9; row < 40; row++)
            assert_true(isnan(*row_of(FG_O, row)) && isnan(*row_of(FG_LSE, row)));
    }
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(garbage_that_nobody_sees_changes_nothing),
        cmocka_unit_test(garbage_reaches_just_the_rows_that_see_it),
        cmocka_unit_test(the_largest_values_do_not_overflow),
        cmocka_unit_test(a_key_with_all_the_weight_has_small_gradients),
        cmocka_unit_test(a_key_with_most_of_the_weight_is_as_accurate_as_unfused),
        cmocka_unit_test(dropout_keeps_them_small),
        cmocka_unit_test(huge_ties_share_their_weight),
        cmocka_unit_test(rows_under_a_huge_negative_bias_are_uniform),
    };
    const struct CMUnitTest once[] = {
        cmocka_unit_test(an_infinite_sink_takes_all_the_weight),
        cmocka_unit_test(a_mask_hides_garbage_in_a_packed_batch),
        cmocka_unit_test(a_bias_of_minus_infinity_hides_garbage),
        cmocka_unit_test(a_sequence_that_overruns_its_tensor_is_nan),
    };
    current = FORMS;
    int failed = cmocka_run_group_tests(once, NULL, NULL);
    for (; current < FORMS + FG_COUNT(FORMS); current++)
        failed += cmocka_run_group_tests_name(current->name, tests, NULL, NULL);
    fg_trial_destroy(&trial);
    return failed;
}
