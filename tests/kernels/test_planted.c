// The emulator must catch real faults. Each is planted in a copy of a template, and a problem that
// passes without it must then fail, for the right reason. Whitespace in the text that a fault
// replaces does not count.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "gen/lua/sources.h"
#include "tests/support/harness.h"

typedef struct planted {
    const char *what;
    int problem;
    const char *file, *before, *after;
    const char *symptom; // in the driver's message; NULL: a wrong result
} planted;

// The problems: forward, backward, forward from a KV cache, forward that does not speculate, and
// deterministic backward.
enum { F, B, CACHED, PLAIN, ORDERED };

static const planted FAULTS[] = {
    {"no correction of the accumulator", F, "sm90/forward_loop.cuh",
     "scale_rows(o, softmax.correction);", ";", NULL},
    {"no correction of the normaliser", F, "softmax/softmax.cuh", "rows.sum[r] *= factor[r];", "",
     NULL},
    {"a failed speculation goes unnoticed", F, "sm90/speculation.cuh", "return !failed;",
     "return true;", NULL},
    {"no wait for the kernel before", F, "sm90/pipeline.cuh", "wait_for_earlier_kernels();", "",
     "earlier kernels"},
    {"causal bound off by one", F, "mask/mask.cuh", "query + shift + 1", "query + shift + 2", NULL},
    {"causal bound off by one, transposed", B, "mask/mask.cuh", "key - shift", "key - shift + 1",
     NULL},
    {"a stage released before its wgmma is waited for", F, "sm90/forward_loop.cuh",
     "wait_pv(); if (holds_v) release_v();", "if (holds_v) release_v(); wait_pv();",
     "may still read it"},
    {"a missing mbarrier arrival", F, "sm90/forward_loop.cuh", "if (holds_v) release_v();",
     "if (holds_v) v.next();", "threads 0-0: phase"},
    {"a missing named-barrier arrival", F, "sm90/pipeline.cuh",
     "if (group == GROUPS - 1) arrive();", "",
     "named barrier 1, which 128 of 256 threads have reached"},
    {"a wrong swizzle in the descriptors", F, "sm90/tile.cuh", "= 1u << 30", "= 2u << 30", "wgmma"},
    {"a wrong swizzle in ldmatrix", F, "sm90/tile.cuh", "^ lane % 8", "^ lane % 4", NULL},
    {"no wait for a load", F, "sm90/forward_steps.cuh", "v.wait_full();", "", "waited for"},
    {"scores read before their wait", PLAIN, "sm90/forward_steps.cuh", "wgmma_wait<1>();", "",
     "wgmma"},
    {"no proxy fence", B, "sm90/fused_dq.cuh", "fence_async();", "", "fence_async"},
    {"a store past the last row", F, "sm90/forward_steps.cuh", "r < 2 && slice.has(row)", "r < 2",
     "out of bounds"},
    {"unwritten shared memory read", B, "sm90/fused_dq.cuh", "k < BM / 16;", "k < BM / 16 - 1;",
     NULL},
    {"too many registers claimed", F, "sm90/block.lua", "{ 40, 232 }", "{ 40, 240 }",
     "registers to be free"},
    {"no fence after a gather", CACHED, "sm90/forward_steps.cuh",
     "if (with_v) v.wait_full(); fence_async();", "", "fence_async"},
    {"lengths planned with before they are final", CACHED, "schedule/plan.cu", "return settled;",
     "return true;", NULL},
    {"a turn passed on before dQ is written", ORDERED, "sm90/ordered_dq.cuh", "bulk_wait();", "",
     "before its bulk stores"},
    {"a turn that never comes", ORDERED, "sm90/ordered_dq.cuh", "slot), turn);",
     "slot), 2 * turn);", "a semaphore to reach"},
};

// The first piece of a template that differs from `wanted` in whitespace alone. Free it.
static char *as_spelt_in(const char *file, const char *wanted) {
    for (const char *start = (const char *)fg_source_named(file)->text; *start; start++) {
        const char *text = start, *rest = wanted;
        while (*rest && *text == *rest) {
            text++, rest++;
            while (isspace((unsigned char)*rest)) rest++;
            while (*rest && isspace((unsigned char)*text)) text++;
        }
        if (!*rest) return strndup(start, (size_t)(text - start));
    }
    fail_msg("%s does not hold '%s'", file, wanted);
    return NULL;
}

// There are more query tiles than blocks, and more key tiles than stages. Scores are spread
// widely, so that running maxima move often.
static fg_status run(int problem, fg_check_report *report) {
    static const int32_t used[] = {440, 300, 200};
    const bool backward = problem == B || problem == ORDERED;
    fg_case c = simple_case(backward ? FG_PASS_BACKWARD : FG_PASS_FORWARD,
                            problem == CACHED ? 100 : 400, 440);
    c.problem.head_dim = 128, c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT, c.scale = 1;
    c.problem.deterministic = problem == ORDERED;
    c.problem.tiling = backward ? "fused=1,saved=0" : problem == PLAIN ? "hope=0" : NULL;
    if (problem == CACHED)
        c.problem.kv_cache = 1, c.problem.batch = 3, c.used_k = used, c.page_size = 5;
    fg_engine *engine; // a new one, which has not seen the sound template
    fg_trial trial;
    assert_ok(fg_engine_create(NULL, &engine));
    assert_ok(fg_trial_create(engine, FG_CURRENT_DEVICE, &c, &trial));
    fg_status status = fg_trial_run(&trial);
    if (status == FG_OK) status = fg_trial_judge(&trial, report);
    fg_trial_destroy(&trial);
    fg_engine_destroy(engine);
    return status;
}

static void the_problem_passes_without_faults(void **state) {
    fg_check_report report = {0};
    assert_ok(run(B, &report));
    assert_true(report.passed);
    assert_ok(run(CACHED, &report));
    assert_true(report.passed);
}

static void is_caught(void **state) {
    const planted *fault = *state;
    char *folder = make_folder(), *before = as_spelt_in(fault->file, fault->before);
    write_edited_template(folder, fault->file, before, fault->after);
    free(before);
    write_failing_slow_path(folder);
    setenv("FLASHGEN_TEMPLATE_DIR", folder, 1);
    fg_check_report report = {0};
    const fg_status status = run(fault->problem, &report);
    unsetenv("FLASHGEN_TEMPLATE_DIR");
    remove_folder(folder);

    print_message("%.600s\n", status == FG_OK ? report.detail : fg_last_error());
    if (fault->symptom) {
        assert_refused(status, FG_ERROR_DRIVER, fault->symptom);
    } else {
        assert_ok(status);
        assert_false(report.passed);
    }
}

int main(void) {
    require_device();
    struct CMUnitTest tests[1 + FG_COUNT(FAULTS)] = {
        cmocka_unit_test(the_problem_passes_without_faults)};
    for (size_t i = 0; i < FG_COUNT(FAULTS); i++) {
        tests[1 + i] =
            (struct CMUnitTest){FAULTS[i].what, is_caught, .initial_state = (void *)&FAULTS[i]};
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
