// The search, on the real tiling spaces with modelled timings.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/numbers.h"
#include "autotune/search.h"
#include "gen/generate.h"
#include "tests/support/harness.h"

enum { MOST = 256 };

typedef struct replay {
    char tilings[MOST][FG_TILING_BYTES];
    double microseconds[MOST]; // 0: it could not be timed
    fg_candidate candidates[MOST];
    size_t count;
    int tries, limit;
    double noise;
    uint64_t seed;
} replay;

static replay lab;

static fg_status try_batch(void *user, fg_candidate **batch, int count, double best) {
    for (int i = 0; i < count && lab.tries < lab.limit; i++, lab.tries++) {
        assert_false(batch[i]->tried);
        batch[i]->tried = true;
        batch[i]->microseconds = lab.microseconds[batch[i] - lab.candidates] *
                                 (1 + lab.noise * fg_random_normal(&lab.seed));
    }
    return FG_OK;
}

static fg_status compare(void *user, fg_candidate **finalists, int count) {
    for (int i = 0; i < count; i++)
        finalists[i]->final_microseconds = lab.microseconds[finalists[i] - lab.candidates];
    return FG_OK;
}

// The winner's number, or -1.
static long search(bool exhaustive, int limit) {
    lab.tries = 0, lab.limit = limit;
    for (size_t i = 0; i < lab.count; i++) {
        lab.candidates[i] = (fg_candidate){.tiling = lab.tilings[i]};
        assert_true(fg_tiling_parse(lab.tilings[i], &lab.candidates[i].knobs));
    }
    const fg_candidate *winner;
    bool finished;
    assert_ok(fg_search(lab.candidates, lab.count, exhaustive, &(fg_lab){NULL, try_batch, compare},
                        &winner, &finished));
    assert_int_equal(finished, lab.tries < limit);
    return winner ? winner - lab.candidates : -1;
}

// Each value of a knob costs a few percent, and so, less, does each pair of neighbouring knobs.
static double modelled_time(const char *tiling, uint64_t seed) {
    fg_knobs knobs;
    assert_true(fg_tiling_parse(tiling, &knobs));
    double cost = 0;
    for (int i = 0; i < knobs.count; i++) {
        uint64_t alone = (seed * 64 + (uint64_t)i) * 256 + (uint64_t)knobs.of[i].value;
        uint64_t paired = alone * 256 + (uint64_t)knobs.of[(i + 1) % knobs.count].value;
        cost += 0.03 * fg_random_normal(&alone) + 0.007 * fg_random_normal(&paired);
    }
    return 100 * exp(cost);
}

static void load(int number) {
    const fg_problem p = {.size = sizeof p,
                          .pass = number % 2,
                          .dtype = FG_DTYPE_BF16,
                          .causal = 1,
                          .head_dim = number % 4 < 2 ? 64 : 128,
                          .arch = "sm_90a"};
    fg_request request;
    char *lines;
    assert_ok(fg_request_from(&p, &request));
    assert_ok(fg_tiling_space(&request, &lines));
    lab = (replay){.seed = 1};
    for (char *rest = lines; rest && lab.count < MOST; lab.count++) {
        snprintf(lab.tilings[lab.count], FG_TILING_BYTES, "%s", strsep(&rest, "\n"));
        lab.microseconds[lab.count] = modelled_time(lab.tilings[lab.count], (uint64_t)number);
    }
    free(lines);
}

static void picks_are_within_3_percent_of_the_best(void **state) {
    for (int number = 0; number < 12; number++) {
        load(number);
        double best = INFINITY;
        for (size_t i = 0; i < lab.count; i++)
            best = lab.microseconds[i] > 0 ? fmin(best, lab.microseconds[i]) : best;
        for (int run = 0; run < 10; run++) {
            lab.noise = run ? 0.005 : 0;
            const double picked = lab.microseconds[search(false, 1000)];
            assert_true(picked <= 1.03 * best && picked <= lab.microseconds[0]);
            assert_in_range(lab.tries, FG_BATCH, 4 * FG_BATCH);
        }
        search(true, 1000);
        assert_int_equal(lab.tries, lab.count);
    }
}

static void a_tie_keeps_the_default_unless_it_fails(void **state) {
    load(0);
    for (size_t i = 0; i < lab.count; i++) lab.microseconds[i] = i ? 99 : 100;
    lab.noise = 0.02;
    for (int run = 0; run < 5; run++) assert_int_equal(search(false, 1000), 0);
    assert_int_equal(search(false, 3), 0);
    lab.microseconds[0] = 0;
    assert_true(search(false, 1000) > 0);
    memset(lab.microseconds, 0, sizeof lab.microseconds);
    assert_int_equal(search(false, 1000), -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(picks_are_within_3_percent_of_the_best),
                                       cmocka_unit_test(a_tie_keeps_the_default_unless_it_fails)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
