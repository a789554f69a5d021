// A GPU that is no Hopper gets the mma.sync family unasked, with tilings that fit it.
#include <string.h>

#include "tests/emulator/control.h"
#include "tests/support/harness.h"

static void an_sm_86_trains_within_its_shared_memory(void **state) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 140, 150);
    c.problem.head_dim = 256, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, EMULATOR_AMPERE_DEVICE, &c, &trial));
    assert_true(trial_passes(&trial));
    for (int pass = 0; pass < 2; pass++) {
        const fg_kernel_report k = fg_kernel_describe(&trial.plans[pass]->module->kernel);
        assert_string_equal(k.arch, "sm_86");
        assert_in_range(k.shared_bytes, 1, 101376);
    }
    fg_trial_destroy(&trial);
}

static void it_refuses_the_hopper_family(void **state) {
    fg_case c = simple_case(FG_PASS_FORWARD, 1, 1);
    c.problem.family = "sm90";
    fg_plan *plan;
    assert_refused(fg_plan_create(NULL, &c.problem, EMULATOR_AMPERE_DEVICE, &plan),
                   FG_ERROR_UNSUPPORTED, "sm_86");
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_sm_86_trains_within_its_shared_memory),
                                       cmocka_unit_test(it_refuses_the_hopper_family)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
