// Backward that saves dS, a round of key heads at a time. Only Hopper's family has it.
#include "autotune/reference/numbers.h"
#include "runtime/launch/division.h"
#include "tests/support/harness.h"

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

static fg_call divided(const fg_plan *plan, const fg_args *args, uint64_t room) {
    fg_call call;
    assert_ok(fg_call_read_shape(&plan->request, args, &call));
    call.gqa_splits = fg_choose_shares(plan, &call);
    call.round = fg_choose_round(plan, &call, room);
    return call;
}

// Takes the room for dS down to this part of what it would like. Returns the number of rounds.
static int squeeze(double part) {
    const fg_plan *plan = trial.plans[1];
    const fg_call roomy = divided(plan, &trial.args, UINT64_MAX);
    const uint64_t wanted = fg_round_bytes(&roomy, &roomy.round),
                   room = (uint64_t)(part * (double)wanted);
    assert_ok(fg_workspace_size(plan, &trial.args, &trial.args.workspace_bytes));
    trial.args.workspace_bytes -= wanted - room;
    fg_call call = divided(plan, &trial.args, room);
    int rounds = call.round.heads > 0;
    while (rounds && fg_round_next(&call, &call.round)) rounds++;
    return rounds;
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
        for (int i = 0; i < 2000; i++) {
            fg_args a = {.size = sizeof a, .batch = 1 + fg_random_below(&seed, 64)};
            a.heads_kv = 1 + fg_random_below(&seed, 16), a.heads = a.heads_kv << i % 4;
            a.len_q = fg_random_below(&seed, 1 << i % 22);
            a.len_k = i % 3 ? a.len_q : fg_random_below(&seed, 1 << i % 22);
            const uint64_t room = i % 2 ? UINT64_MAX : (uint64_t)fg_random_below(&seed, 1 << 30),
                           tensors = 2048 * (uint64_t)a.batch *
                                     (uint64_t)(a.len_q * a.heads + a.len_k * a.heads_kv);
            fg_call call = divided(trial.plans[1], &a, room);
            if (!call.round.heads) continue;
            int64_t heads = 0;
            do {
                assert_int_equal(call.round.first_head, heads);
                assert_true(fg_round_bytes(&call, &call.round) <= fg_least(room, tensors));
                heads += call.round.heads;
            } while (fg_round_next(&call, &call.round));
            assert_int_equal(heads, a.batch * a.heads_kv);
            saved++;
        }
    }
    assert_true(saved > 1000);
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
