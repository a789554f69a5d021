// Backward with so few key tiles that a group's query heads are split among blocks.
#include "tests/kernels/program_value.h"

static fg_case few_keys(int64_t heads, int32_t head_dim) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 330, 60);
    c.problem.heads = heads, c.problem.heads_kv = 1, c.problem.head_dim = head_dim;
    return c;
}

static int64_t count_splits(const fg_trial *trial) {
    return program_value(trial->plans[1], &trial->args, 0, "gqa_splits");
}

static void split_groups_give_the_right_gradients(void **state) {
    const int32_t queries[] = {2, 320}, keys[] = {3, 50};
    for (int32_t i = 0; i < 6; i++) {
        fg_case c = few_keys(7, i < 2 ? 64 : i < 4 ? 104 : 200);
        c.problem.causal = i % 3, c.problem.deterministic = i == 1;
        if (i % 2) pack_case(&c, 1, queries, keys);
        for (int id = 0; id < FG_TENSORS; id++)
            c.arrangements[id] = (fg_arrangement)((id + i) % FG_ARRANGEMENTS);
        fg_trial trial;
        assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
        assert_true(count_splits(&trial) > 1);
        assert_true(trial_passes(&trial));
        const uint64_t first = hash_outputs(&trial);
        assert_ok(fg_trial_rerun(&trial));
        assert_true(!c.problem.deterministic || hash_outputs(&trial) == first);
        fg_trial_destroy(&trial);
    }
}

// Where dQ is added up in no fixed order, so are the splits' dK and dV. Long causal groups are then
// split even if their key tiles fill the GPU.
static void splits_add_to_one_sum(void **state) {
    if (on_sm80_family()) skip();
    const int32_t queries[] = {2, 560, 600}, keys[] = {3, 70, 90};
    fg_case c = few_keys(13, 128);
    c.problem.len_q = 610, c.problem.len_k = 100;
    c.problem.causal = FG_CAUSAL_TOP_LEFT, c.problem.tiling = "64x128,fused=1,saved=0";
    pack_case(&c, 2, queries, keys);
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
    assert_true(trial_passes(&trial));
    assert_ok(fg_trial_rerun(&trial)); // on sums that the first run has left
    fg_check_report report;
    assert_ok(fg_trial_judge(&trial, &report));
    assert_true(report.passed);
    assert_true(count_splits(&trial) > 1);

    fg_args args = trial.args;
    args.batch = 64, args.len_q = args.len_k = 64L * 16384;
    assert_int_equal(program_value(trial.plans[1], &args, 0, "gqa_splits"), 13);
    args.batch = 16384;
    assert_int_equal(program_value(trial.plans[1], &args, 0, "gqa_splits"), 1);
    fg_trial_destroy(&trial);
}

static void a_workspace_serves_every_smaller_shape(void **state) {
    const fg_case c = few_keys(8, 64);
    fg_plan *plan;
    assert_ok(fg_plan_create(NULL, &c.problem, FG_CURRENT_DEVICE, &plan));
    fg_args args = {.size = sizeof args, .batch = 1, .heads = 8, .heads_kv = 1, .len_q = 100};
    for (uint64_t before = 0, bytes; args.len_k < 1 << 20;
         args.len_k += args.len_k / 2 + 1, before = bytes) {
        assert_ok(fg_workspace_size(plan, &args, &bytes));
        assert_true(bytes >= before);
    }
    fg_plan_destroy(plan);
}

static void batch_invariance_splits_nothing(void **state) {
    fg_case c = few_keys(7, 64);
    c.problem.batch_invariant = 1;
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
    assert_int_equal(count_splits(&trial), 1);
    fg_trial_destroy(&trial);
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {cmocka_unit_test(split_groups_give_the_right_gradients),
                                       cmocka_unit_test(splits_add_to_one_sum),
                                       cmocka_unit_test(a_workspace_serves_every_smaller_shape),
                                       cmocka_unit_test(batch_invariance_splits_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
