// Inputs that have broken other libraries' forward passes, and their kinds.
#include <float.h>
#include <math.h>
#include <string.h>

#include "tests/support/harness.h"

static fg_trial trial;

static void begin(const fg_case *c) {
    fg_trial_destroy(&trial);
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
}

static fg_case forward(int64_t len_q, int64_t len_k) {
    return simple_case(FG_PASS_FORWARD, len_q, len_k);
}

static fg_case wide_and_grouped(int64_t len_q, int64_t len_k) {
    fg_case c = forward(len_q, len_k);
    c.problem.head_dim = 128, c.problem.heads = 32, c.problem.heads_kv = 8;
    return c;
}

static void scale_values(fg_tensor_id id, float factor) {
    for (size_t i = 0; i < fg_trial_count(&trial.tensors[id]); i++)
        trial.tensors[id].values[i] *= factor;
}

static void rows_without_keys_give_zero_and_minus_infinity(void **state) {
    fg_case c = wide_and_grouped(34, 1);
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    begin(&c);
    fill(&trial, FG_Q, 0), fill(&trial, FG_K, 0), fill(&trial, FG_V, 1);
    assert_ok(fg_trial_run(&trial));
    assert_rows(&trial, FG_O, 0, 33, 0);
    assert_rows(&trial, FG_LSE, 0, 33, -INFINITY);
    assert_rows(&trial, FG_O, 33, 34, 1);
    assert_rows(&trial, FG_LSE, 33, 34, 0);

    c = forward(700, 130); // whole tiles of such rows
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    assert_true(case_passes(NULL, &c));
}

static void causal_masks_align_to_either_corner(void **state) {
    fg_case c = forward(2, 5);
    for (int top_left = 0; top_left < 2; top_left++) {
        c.problem.causal = top_left ? FG_CAUSAL_TOP_LEFT : FG_CAUSAL_BOTTOM_RIGHT;
        begin(&c);
        fill_ramp(&trial);
        assert_ok(fg_trial_run(&trial));
        assert_rows(&trial, FG_O, 0, 1, top_left ? 0 : 1.5F);
        assert_rows(&trial, FG_O, 1, 2, top_left ? 0.5F : 2);
    }
}

static void a_very_negative_score_still_counts(void **state) {
    const fg_case c = wide_and_grouped(1, 1);
    begin(&c);
    fill(&trial, FG_Q, 64), fill(&trial, FG_K, -64), fill(&trial, FG_V, 1);
    assert_ok(fg_trial_run(&trial));
    assert_rows(&trial, FG_O, 0, 1, 1);
    assert_float_equal(trial.tensors[FG_LSE].values[0], -46340.95F, 0.01F);
}

static void large_values_do_not_overflow_the_sum(void **state) {
    const fg_case c = forward(1, 65536);
    begin(&c);
    fill(&trial, FG_Q, 0), fill(&trial, FG_V, 60000);
    assert_ok(fg_trial_run(&trial));
    assert_rows(&trial, FG_O, 0, 1, 60000);
    assert_float_equal(trial.tensors[FG_LSE].values[0], 11.090F, 1e-3F);
}

// Unfused attention is so poor at extreme scores that matching it proves nothing.
static void assert_accurate(void) {
    fg_check_report report;
    assert_true(trial_passes(&trial));
    assert_ok(fg_trial_judge(&trial, &report));
    if (!(report.relative_l2 < 4e-3)) fail_msg("scale %g: %s", trial.setup.scale, report.detail);
}

static void any_finite_scale_is_right(void **state) {
    const double scales[] = {0, -0.125, 1, -40, 3e3, 1e9, -1e20, FLT_MAX, -FLT_MAX, 1e-30, -1e-44};
    for (size_t i = 0; i < 2 * FG_COUNT(scales); i++) {
        fg_case c = forward(70, 400);
        c.problem.dtype = i % 2 ? FG_DTYPE_BF16 : FG_DTYPE_F16;
        c.problem.head_dim = i % 2 ? 128 : 64; // Q in registers, and in shared memory
        c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
        c.has_scale = true, c.scale = scales[i / 2];
        begin(&c);
        assert_accurate();
    }
}

static void extreme_inputs_and_scales_may_cancel(void **state) {
    const float sizes[] = {0x1p-64F, 0x1p-30F, 0x1p30F, 0x1p64F};
    for (size_t i = 0; i < FG_COUNT(sizes); i++) {
        fg_case c = forward(70, 300);
        c.problem.dtype = FG_DTYPE_BF16;
        c.scale = (i ? 0.125 : 0.9) / sizes[i] / sizes[i];
        begin(&c);
        scale_values(FG_Q, sizes[i]), scale_values(FG_K, sizes[i]);
        assert_accurate();
    }
}

// Scores that climb or fall along the keys, from far below zero or far above, take every path of
// the running maximum. Their parts are whole numbers, so the products are exact.
static void scores_of_any_size_and_trend_are_right(void **state) {
    const float levels[] = {0, -40, 900, -30000, 3e6F}, slopes[] = {0.0625F, -0.0625F, -3};
    for (size_t i = 0; i < FG_COUNT(levels) * FG_COUNT(slopes); i++) {
        fg_case c = forward(66, 600);
        c.scale = 1;
        begin(&c);
        fill(&trial, FG_Q, 0);
        for (int64_t row = 0; row < 66; row++) {
            float *q = trial.tensors[FG_Q].values + row * 64;
            q[0] = 64, q[1] = row % 3 ? slopes[i % 3] : 0;
        }
        for (int64_t key = 0; key < 600; key++) {
            float *k = trial.tensors[FG_K].values + key * 64;
            k[0] = levels[i / 3] / 64, k[1] = (float)(i / 3 == 4 ? key / 16 * 16 : key);
        }
        assert_accurate();
    }
}

// Every seventh row meets a key far above all before it, by more than a weight can hold or by less.
static void a_sudden_score_changes_no_other_row(void **state) {
    enum { ROWS = 150, KEYS = 700 };
    const float jumps[] = {0, 9, 26, 40, 500};
    static float calm[ROWS * 256], calm_lse[ROWS];
    for (size_t i = 0; i < 6 * FG_COUNT(jumps); i++) {
        const size_t kind = i / FG_COUNT(jumps), d = 64UL << kind / 2;
        const float jump = jumps[i % FG_COUNT(jumps)];
        fg_case c = forward(ROWS, KEYS);
        c.problem.head_dim = (int32_t)d, c.scale = 0.0625;
        c.problem.dtype = kind % 2 ? FG_DTYPE_BF16 : FG_DTYPE_F16;
        begin(&c);
        for (size_t row = 0; row < ROWS; row++)
            trial.tensors[FG_Q].values[row * d] = row % 7 ? 0 : 16;
        for (size_t key = 0; key < KEYS; key++)
            trial.tensors[FG_K].values[key * d] = key == 300 ? jump : key == 140 ? 2 * jump : 0;
        assert_accurate();
        const float *o = trial.tensors[FG_O].values, *lse = trial.tensors[FG_LSE].values;
        if (jump == 0)
            memcpy(calm, o, ROWS * d * sizeof *o), memcpy(calm_lse, lse, sizeof calm_lse);
        for (size_t row = 0; row < ROWS; row++) {
            if (row % 7 == 0) continue;
            assert_memory_equal(calm + row * d, o + row * d, d * sizeof *o);
            assert_memory_equal(calm_lse + row, lse + row, sizeof *lse);
        }
    }
}

static void empty_problems_succeed(void **state) {
    for (int32_t causal = 0; causal < 3; causal++) {
        fg_case c = forward(64, 0);
        c.problem.causal = causal;
        begin(&c);
        assert_ok(fg_trial_run(&trial));
        assert_rows(&trial, FG_O, 0, 64, 0);
        assert_rows(&trial, FG_LSE, 0, 64, -INFINITY);
    }
    fg_case no_queries = forward(0, 4096), no_batch = forward(64, 64), no_heads = no_batch;
    no_batch.problem.batch = 0;
    no_heads.problem.heads = 0;
    assert_true(case_passes(NULL, &no_queries));
    assert_true(case_passes(NULL, &no_batch));
    assert_true(case_passes(NULL, &no_heads));
}

static void packed_batches_may_hold_empty_sequences(void **state) {
    fg_case c = forward(2, 8);
    c.problem.dtype = FG_DTYPE_BF16, c.problem.heads = 9, c.problem.heads_kv = 3;
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT, c.scale = 1;
    pack_case(&c, 4, (int32_t[]){0, 0, 1, 1, 2}, (int32_t[]){0, 0, 3, 3, 8});
    assert_true(case_passes(NULL, &c));

    int32_t offsets[101] = {0}; // more than the scheduler sees at once
    for (int i = 0; i < 100; i++) offsets[i + 1] = offsets[i] + (i % 45 < 5 ? i % 7 : 0);
    c.problem.len_q = c.problem.len_k = offsets[100];
    pack_case(&c, 100, offsets, offsets);
    assert_true(case_passes(NULL, &c));
    pack_case(&c, 0, offsets, offsets);
    assert_true(case_passes(NULL, &c));
}

static void neighbours_never_reach_a_sequence(void **state) {
    const int32_t offsets_q[] = {3, 40, 171, 200}, offsets_k[] = {5, 70, 215, 250};
    fg_case c = forward(210, 260);
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT,
    c.problem.tiling = on_sm80_family() ? NULL : "192x128";
    pack_case(&c, 3, offsets_q, offsets_k);
    begin(&c);
    assert_true(trial_passes(&trial)); // with NaN before the first sequence and after the last
    assert_rows(&trial, FG_O, 0, 3, 0);
    assert_rows(&trial, FG_LSE, 200, 210, -INFINITY);

    static float before[131 * 64];
    float *middle = trial.tensors[FG_O].values + 40L * 64;
    memcpy(before, middle, sizeof before);
    for (fg_tensor_id id = FG_Q; id <= FG_V; id++) {
        const int32_t *offsets = id == FG_Q ? offsets_q : offsets_k;
        for (size_t i = 0; i < fg_trial_count(&trial.tensors[id]); i++) {
            const int32_t row = (int32_t)(i / 64);
            if (row < offsets[1] || row >= offsets[2])
                trial.tensors[id].values[i] = i % 2 ? NAN : INFINITY;
        }
    }
    assert_ok(fg_trial_run(&trial));
    assert_memory_equal(before, middle, sizeof before);
}

static void odd_head_dims_and_ratios_are_right(void **state) {
    const int32_t dims[] = {72, 80, 96, 112, 136};
    for (size_t i = 0; i < FG_COUNT(dims); i++) {
        fg_case c = forward(129, 129);
        c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT, c.problem.head_dim = dims[i];
        assert_true(case_passes(NULL, &c));
    }
    const int64_t heads[][2] = {{28, 4}, {40, 8}, {71, 1}};
    for (size_t i = 0; i < FG_COUNT(heads); i++) {
        fg_case c = wide_and_grouped(1, 256);
        c.problem.heads = heads[i][0], c.problem.heads_kv = heads[i][1];
        assert_true(case_passes(NULL, &c));
    }
}

static void every_schedule_gives_the_same_bits(void **state) {
    fg_case c = forward(520, 520);
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT, c.problem.heads = on_emulator() ? 7 : 211;
    uint64_t hashes[3];
    for (int i = 0; i < 3; i++) {
        c.without_workspace = i == 2;
        begin(&c);
        assert_true(i ? fg_trial_run(&trial) == FG_OK : trial_passes(&trial));
        hashes[i] = hash_outputs(&trial);
        assert_int_equal(hashes[i], hashes[0]);
    }
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_without_keys_give_zero_and_minus_infinity),
        cmocka_unit_test(causal_masks_align_to_either_corner),
        cmocka_unit_test(a_very_negative_score_still_counts),
        cmocka_unit_test(large_values_do_not_overflow_the_sum),
        cmocka_unit_test(any_finite_scale_is_right),
        cmocka_unit_test(extreme_inputs_and_scales_may_cancel),
        cmocka_unit_test(scores_of_any_size_and_trend_are_right),
        cmocka_unit_test(a_sudden_score_changes_no_other_row),
        cmocka_unit_test(empty_problems_succeed),
        cmocka_unit_test(packed_batches_may_hold_empty_sequences),
        cmocka_unit_test(neighbours_never_reach_a_sequence),
        cmocka_unit_test(odd_head_dims_and_ratios_are_right),
        cmocka_unit_test(every_schedule_gives_the_same_bits),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    fg_trial_destroy(&trial);
    return failed;
}
