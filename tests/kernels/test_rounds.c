// Backward that saves dS, a round of key heads at a time. Only Hopper's family has it.
#include "autotune/reference/numbers.h"
#include "tests/kernels/program_value.h"

static fg_trial trial;

static fg_case saving(int64_t len_q, int64_t len_k, int32_t head_dim, int64_t group) {
    if (on_sm80_family()) skip();
    fg_case c = simple_case(FG_PASS_BACKWARD, len_q, len_k);
    c.problem.head_dim = head_dim, c.problem.batch = 3;
    c.problem.heads_kv = 1, c.problem.heads = group;
    c.problem.tiling = "m=64,fused=0,saved=1";
    return c;
}

static void begin(const fg_case *c) {
    fg_trial_destroy(&trial);
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
}

// Takes the room for dS down to this part of what it would like. Returns the number of rounds.
static int64_t squeeze(double part) {
    const fg_plan *plan = trial.plans[1];
    uint64_t *bytes = &trial.args.workspace_bytes;
    assert_ok(fg_workspace_size(plan, &trial.args, bytes));
    const int64_t wanted = program_value(plan, &trial.args, *bytes, "saved_ds_bytes");
    *bytes -= (uint64_t)wanted - (uint64_t)(part * (double)wanted);
    return program_value(plan, &trial.args, *bytes, "round_heads && rounds");
}

static void saved_scores_give_the_right_gradients(void **state) {
    const int64_t lengths[][2] = {{200, 200}, {65, 330}, {330, 129}};
    for (int32_t i = 0; i < 9; i++) {
        fg_case c =
            saving(lengths[i % 3][0], lengths[i % 3][1], i % 2 ? 128 : 200, 1 + (i % 4 == 1));
        c.problem.causal = i / 3, c.problem.head_dim_v = i % 2 ? 0 : 136;
        begin(&c);
        assert_true(squeeze(1) > 0);
        assert_true(trial_passes(&trial));
    }
}

// Before rounds pay on a GPU, it needs more heads than the reference has time for.
static void rounds_change_no_bits(void **state) {
    fg_case c = saving(520, 520, 256, 1);
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT, c.problem.batch = on_emulator() ? 3 : 131;
    begin(&c);
    assert_int_equal(squeeze(1), 1);
    assert_true(on_emulator() ? trial_passes(&trial) : fg_trial_run(&trial) == FG_OK);
    const uint64_t whole = hash_outputs(&trial);
    assert_true(squeeze(0.7) > 1);
    assert_ok(fg_trial_rerun(&trial));
    assert_int_equal(hash_outputs(&trial), whole);
}

static void without_room_nothing_is_saved(void **state) {
    const fg_case c = saving(130, 200, 256, 1);
    begin(&c);
    assert_int_equal(squeeze(0), 0);
    assert_true(trial_passes(&trial));
}

static void rounds_cover_every_head_within_their_room(void **state) {
    uint64_t seed = 1;
    int saved = 0;
    for (int32_t causal = 0; causal < 3; causal++) {
        fg_case c = saving(1, 1, 256, 4);
        c.problem.causal = causal;
        begin(&c);
        for (int i = 0; i < 200; i++) {
            fg_args a = {.size = sizeof a, .batch = 1 + fg_random_below(&seed, 64)};
            a.heads_kv = 1 + fg_random_below(&seed, 16), a.heads = a.heads_kv << i % 4;
            a.len_q = fg_random_below(&seed, 1 << i % 22);
            a.len_k = i % 3 ? a.len_q : fg_random_below(&seed, 1 << i % 22);
            const fg_plan *plan = trial.plans[1];
            const int64_t room = i % 2 ? INT64_C(1) << 50 : fg_random_below(&seed, 1 << 30),
                          tensors = 2048 * a.batch * (a.len_q * a.heads + a.len_k * a.heads_kv);
            const uint64_t bytes =
                (uint64_t)(program_value(plan, &a, 0, "buffers_end") + 256 + room);
            const int64_t heads = program_value(plan, &a, bytes, "round_heads");
            if (!heads) continue;
            const int64_t rounds = program_value(plan, &a, bytes, "rounds"),
                          used = program_value(plan, &a, bytes, "saved_ds_bytes");
            assert_in_range(a.batch * a.heads_kv, (rounds - 1) * heads + 1, rounds * heads);
            assert_true(used > 0 && used <= room && used <= tensors);
            saved++;
        }
    }
    assert_true(saved > 100);
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {cmocka_unit_test(saved_scores_give_the_right_gradients),
                                       cmocka_unit_test(rounds_change_no_bits),
                                       cmocka_unit_test(without_room_nothing_is_saved),
                                       cmocka_unit_test(rounds_cover_every_head_within_their_room)};
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    fg_trial_destroy(&trial);
    return failed;
}
