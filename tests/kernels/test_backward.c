// Inputs that have broken other libraries' backward passes, and their kinds. Each runs through
// each form of the pass. A trial's outputs and workspace start out as NaN.
#include <math.h>
#include <string.h>

#include "tests/support/harness.h"

enum { FORMS = 5 };
static const char ORDERED[] = "fused=1,saved=0"; // and deterministic
static const char *const SM90_FORMS[FORMS] = {
    "128x128,fused=1", "fused=0", "64x64,fused=0,paired=1", "m=64,fused=0,saved=1", ORDERED};
static const char *const SM80_FORMS[FORMS] = {"team=1,fused=1", "fused=0",
                                              "64x64,warps=4,team=2,parts=1,stages=1,fused=1"};
static const char *form;
static fg_trial trial;

static void begin(const fg_case *c) {
    fg_trial_destroy(&trial);
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
}

// That form is for dense batches, and saves nothing for narrow heads.
static bool saves(void) { return form && strstr(form, "saved=1"); }

static fg_case backward(int64_t len_q, int64_t len_k) {
    fg_case c = simple_case(FG_PASS_BACKWARD, len_q, len_k);
    c.problem.tiling = form, c.problem.head_dim = saves() ? 128 : 64;
    c.problem.deterministic = form == ORDERED;
    return c;
}

static void pack(fg_case *c, int64_t batch, const int32_t *offsets_q, const int32_t *offsets_k) {
    if (saves()) skip();
    pack_case(c, batch, offsets_q, offsets_k);
}

static void a_lone_key_has_exact_gradients(void **state) {
    fg_case c = backward(1, 1);
    if (!saves()) c.problem.head_dim = 16;
    const float sizes[] = {8, 64, 30000};
    for (size_t i = 0; i < FG_COUNT(sizes); i++) {
        begin(&c);
        fill(&trial, FG_Q, sizes[i]), fill(&trial, FG_K, -sizes[i]);
        if (i == 0) fill(&trial, FG_V, 1);
        fill(&trial, FG_D_O, 1);
        assert_ok(fg_trial_run(&trial));
        assert_rows(&trial, FG_DQ, 0, 1, 0);
        assert_rows(&trial, FG_DK, 0, 1, 0);
        assert_rows(&trial, FG_DV, 0, 1, 1);
    }
}

// dP then cancels so closely with its weighted mean that taking the mean from a rounded O would
// show.
static void a_dominant_key_among_few_keeps_its_accuracy(void **state) {
    for (int64_t keys = 2; keys <= 8; keys += 3) {
        fg_case c = backward(100, keys);
        c.scale = keys == 5 ? -0.5 : 0.5, c.problem.causal = keys == 8 ? FG_CAUSAL_TOP_LEFT : 0;
        begin(&c);
        fg_check_report report;
        assert_ok(fg_trial_run(&trial));
        assert_ok(fg_trial_judge(&trial, &report));
        assert_true(report.passed && report.relative_l2 < 4e-4);
    }
}

static void gradients_are_zero_where_nothing_attends(void **state) {
    fg_case c = backward(300, 40);
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT, c.with_d_lse = true;
    begin(&c);
    assert_true(trial_passes(&trial));
    assert_rows(&trial, FG_DQ, 0, 260, 0);

    c.problem.causal = FG_CAUSAL_TOP_LEFT, c.problem.len_q = 40, c.problem.len_k = 300;
    begin(&c);
    assert_true(trial_passes(&trial));
    assert_rows(&trial, FG_DK, 40, 300, 0);
    assert_rows(&trial, FG_DV, 40, 300, 0);
}

static void an_empty_side_zeroes_the_other(void **state) {
    for (int no_keys = 0; no_keys < 2; no_keys++) {
        const fg_case c = no_keys ? backward(150, 0) : backward(0, 150);
        begin(&c);
        assert_true(trial_passes(&trial));
        assert_rows(&trial, no_keys ? FG_DQ : FG_DV, 0, 150, 0);
    }
}

static void rows_beyond_the_last_offset_are_zero(void **state) {
    const int32_t offsets[] = {0, 144, 432, 944};
    fg_case c = backward(946, 946);
    c.problem.heads = on_emulator() ? 2 : 16, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    pack(&c, 3, offsets, offsets);
    begin(&c);
    assert_true(trial_passes(&trial));
    for (fg_tensor_id id = FG_DQ; id <= FG_DV; id++) assert_rows(&trial, id, 944, 946, 0);
}

static void empty_sequences_may_be_anywhere(void **state) {
    fg_case c = backward(270, 300);
    c.problem.heads = 4, c.problem.heads_kv = 2, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    pack(&c, 7, (int32_t[]){2, 2, 131, 131, 140, 140, 268, 268},
         (int32_t[]){1, 1, 90, 130, 130, 130, 290, 290});
    assert_true(case_passes(NULL, &c));
    pack(&c, 0, (int32_t[]){0}, (int32_t[]){0});
    assert_true(case_passes(NULL, &c));
}

static void any_scale_gives_the_right_gradients(void **state) {
    const double scales[] = {0, -0.125, 1, 1e8, -1e30};
    for (size_t i = 0; i < FG_COUNT(scales); i++) {
        fg_case c = backward(130, 150);
        c.has_scale = true, c.scale = scales[i];
        begin(&c);
        assert_true(trial_passes(&trial));
        if (fabs(scales[i]) != 1 && fabs(scales[i]) != 0.125) assert_rows(&trial, FG_DQ, 0, 130, 0);
    }
}

// Adding the same to all of a row's scores changes no gradient, but makes LSE large.
static void large_scores_give_the_right_gradients(void **state) {
    const fg_case c = backward(150, 150);
    begin(&c);
    for (int64_t row = 0; row < 150; row++) {
        trial.tensors[FG_Q].values[row * c.problem.head_dim] = row < 100 ? 0
                                                               : row % 2 ? 2e3F
                                                                         : -2e3F;
        trial.tensors[FG_K].values[row * c.problem.head_dim] = 4;
    }
    fg_check_report report;
    assert_true(trial_passes(&trial));
    assert_ok(fg_trial_judge(&trial, &report));
    assert_true(report.relative_l2 < 2e-3);
}

static void deterministic_mode_repeats_its_bits(void **state) {
    const int32_t dims[] = {64, 128, 256};
    for (size_t i = 0; i < FG_COUNT(dims); i++) {
        fg_case c = backward(small_or(260, 400), small_or(260, 400));
        c.problem.head_dim = dims[i], c.problem.heads = 2, c.problem.heads_kv = 1;
        c.problem.deterministic = 1, c.problem.tiling = NULL;
        begin(&c);
        assert_true(trial_passes(&trial));
        const uint64_t first = hash_outputs(&trial);
        assert_ok(fg_trial_run(&trial));
        assert_int_equal(hash_outputs(&trial), first);
    }
}

// Blocks meet at every query tile, in an order that changes from run to run.
static void ordered_sums_repeat_their_bits(void **state) {
    if (on_sm80_family()) skip();
    const int32_t offsets_q[] = {0, 150, 150, 270}, offsets_k[] = {0, 390, 400, 530};
    for (int i = 0; i < 3; i++) {
        fg_case c = on_emulator() || i == 2 ? backward(270, 530) : backward(1100, 1500);
        c.problem.head_dim = i ? 104 : 64, c.problem.causal = i;
        c.problem.heads_kv = on_emulator() ? 1 : 12, c.problem.heads = (1 + i) * c.problem.heads_kv;
        c.problem.deterministic = 1, c.problem.tiling = ORDERED;
        if (i == 2) pack_case(&c, 3, offsets_q, offsets_k);
        begin(&c);
        assert_true(trial_passes(&trial));
        const uint64_t first = hash_outputs(&trial);
        for (int run = 0; run < (on_emulator() ? 1 : 20); run++) {
            assert_ok(fg_trial_rerun(&trial));
            assert_int_equal(hash_outputs(&trial), first);
        }
    }
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lone_key_has_exact_gradients),
        cmocka_unit_test(a_dominant_key_among_few_keeps_its_accuracy),
        cmocka_unit_test(gradients_are_zero_where_nothing_attends),
        cmocka_unit_test(an_empty_side_zeroes_the_other),
        cmocka_unit_test(rows_beyond_the_last_offset_are_zero),
        cmocka_unit_test(empty_sequences_may_be_anywhere),
        cmocka_unit_test(any_scale_gives_the_right_gradients),
        cmocka_unit_test(large_scores_give_the_right_gradients),
    };
    const struct CMUnitTest once[] = {cmocka_unit_test(deterministic_mode_repeats_its_bits),
                                      cmocka_unit_test(ordered_sums_repeat_their_bits)};
    int failed = cmocka_run_group_tests(once, NULL, NULL);
    for (size_t i = 0; i < FORMS; i++) {
        form = (on_sm80_family() ? SM80_FORMS : SM90_FORMS)[i];
        if (form) failed += cmocka_run_group_tests_name(form, tests, NULL, NULL);
    }
    fg_trial_destroy(&trial);
    return failed;
}
