// The search, on timings that exhaustive runs recorded. The argument is the fixtures' folder.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "autotune/search/search.h"
#include "gen/lua/sources.h"
#include "gen/records/records.h"
#include "runtime/os/file.h"
#include "tests/support/harness.h"

enum { MOST = 256 };

typedef struct replay {
    char tilings[MOST][FG_TILING_BYTES];
    double microseconds[MOST]; // 0: it could not be timed
    fg_candidate candidates[MOST];
    size_t count;
    int tries, limit;
    double noise, spread;
    double elsewhere; // the winner's time over the default's at a second shape; 0: there is none
    uint64_t seed;
} replay;

static char *timings;
static replay runner;

static fg_status try_batch(void *user, fg_candidate **batch, int count, double best) {
    for (int i = 0; i < count && runner.tries < runner.limit; i++, runner.tries++) {
        assert_false(batch[i]->tried);
        batch[i]->tried = true;
        batch[i]->microseconds = runner.microseconds[batch[i] - runner.candidates] *
                                 (1 + runner.noise * fg_random_normal(&runner.seed));
    }
    return FG_OK;
}

static fg_status compare(void *user, fg_candidate **finalists, int count) {
    for (int i = 0; i < count; i++) {
        finalists[i]->final_microseconds = runner.microseconds[finalists[i] - runner.candidates];
        finalists[i]->spread = runner.spread;
    }
    return FG_OK;
}

static fg_status compare_elsewhere(void *user, fg_candidate **finalists, int count) {
    for (int i = 0; i < count; i++)
        finalists[i]->final_microseconds =
            finalists[i]->tiling == runner.tilings[0] ? 1 : fmax(runner.elsewhere, 0);
    return FG_OK;
}

// The winner's number, or -1.
static long search(bool exhaustive, int limit) {
    runner.tries = 0, runner.limit = limit;
    for (size_t i = 0; i < runner.count; i++) {
        runner.candidates[i] = (fg_candidate){.tiling = runner.tilings[i]};
        assert_true(fg_tiling_parse(runner.tilings[i], &runner.candidates[i].knobs));
    }
    const fg_candidate *winner;
    bool finished;
    const fg_runner interface = {NULL, try_batch, compare,
                                 runner.elsewhere != 0 ? compare_elsewhere : NULL};
    assert_ok(
        fg_search(runner.candidates, runner.count, exhaustive, &interface, &winner, &finished));
    assert_int_equal(finished, runner.tries < limit);
    return winner ? winner - runner.candidates : -1;
}

// Loads the problem whose heading comes next. A line is a time and a tiling; the default is first.
static bool load_next(const char **at) {
    *at = strstr(*at, "\n[");
    if (!*at) return false;
    runner = (replay){.seed = 1};
    for (*at = strchr(*at + 1, '\n'); (*at)[1] >= '0' && (*at)[1] <= '9';
         *at = strchr(*at + 1, '\n')) {
        char *tiling;
        runner.microseconds[runner.count] = strtod(*at, &tiling);
        snprintf(runner.tilings[runner.count++], FG_TILING_BYTES, "%.*s",
                 (int)strcspn(tiling, "\n"), tiling);
    }
    return true;
}

static void picks_are_within_3_percent_of_the_best(void **state) {
    int problems = 0;
    for (const char *at = timings; load_next(&at); problems++) {
        double best = INFINITY;
        for (size_t i = 0; i < runner.count; i++)
            best = runner.microseconds[i] > 0 ? fmin(best, runner.microseconds[i]) : best;
        for (int run = 0; run < 10; run++) {
            runner.noise = run ? 0.005 : 0;
            const double picked = runner.microseconds[search(false, 1000)];
            assert_true(picked <= 1.03 * best && picked <= runner.microseconds[0]);
            assert_in_range(runner.tries, FG_BATCH, 4 * FG_BATCH);
        }
        search(true, 1000);
        assert_int_equal(runner.tries, runner.count);
    }
    assert_int_equal(problems, 5);
}

// The first problem's tilings, of which the default takes 100 microseconds.
static void load_with_rivals_at(double microseconds) {
    const char *at = timings;
    assert_true(load_next(&at));
    for (size_t i = 0; i < runner.count; i++) runner.microseconds[i] = i ? microseconds : 100;
}

static void a_tie_keeps_the_default_unless_it_fails(void **state) {
    load_with_rivals_at(99);
    runner.noise = 0.02;
    for (int run = 0; run < 5; run++) assert_int_equal(search(false, 1000), 0);
    assert_int_equal(search(false, 3), 0);
    runner.microseconds[0] = 0;
    assert_true(search(false, 1000) > 0);
    memset(runner.microseconds, 0, sizeof runner.microseconds);
    assert_int_equal(search(false, 1000), -1);
}

static void a_gain_within_the_noise_keeps_the_default(void **state) {
    load_with_rivals_at(96);
    runner.spread = 0.02;
    assert_true(search(false, 1000) > 0);
    runner.spread = 0.1;
    assert_int_equal(search(false, 1000), 0);
}

static void a_winner_that_loses_or_fails_elsewhere_keeps_the_default(void **state) {
    load_with_rivals_at(80);
    runner.elsewhere = 1.01;
    assert_true(search(false, 1000) > 0);
    runner.elsewhere = 1.03;
    assert_int_equal(search(false, 1000), 0);
    runner.elsewhere = -1;
    assert_int_equal(search(false, 1000), 0);
}

static void an_uneven_batch_keeps_the_mean_length_and_has_no_padding(void **state) {
    const fg_problem p = {.size = sizeof p,
                          .dtype = FG_DTYPE_BF16,
                          .head_dim = 64,
                          .layout = FG_LAYOUT_PACKED,
                          .batch = 400,
                          .heads = 2,
                          .len_q = 300,
                          .len_k = 900};
    fg_case c;
    int32_t *offsets, short_ones = 0;
    assert_ok(fg_case_around_mean(&p, &c, &offsets));
    assert_in_range(c.problem.len_q / p.batch, 270, 330);
    assert_in_range(c.problem.len_k / p.batch, 810, 990);
    assert_int_equal(c.offsets_q[p.batch], c.problem.len_q);
    assert_int_equal(c.offsets_k[p.batch], c.problem.len_k);
    for (int i = 0; i < p.batch; i++) short_ones += c.offsets_q[i + 1] - c.offsets_q[i] < 150;
    assert_in_range(short_ones, 70, 130);
    free(offsets);
}

// Shipped records never go stale, so a change to the kernels must leave their tilings sound.
static void shipped_records_compile_cleanly(void **state) {
    const fg_source *shipped = fg_source_named("shipped.jsonl");
    int count = 0;
    fg_engine *engine; // without records of its own
    assert_ok(fg_engine_create(
        &(fg_engine_options){.size = sizeof(fg_engine_options), .no_disk_cache = 1}, &engine));
    for (fg_lines lines = fg_lines_of((const char *)shipped->text, shipped->size);
         fg_lines_next(&lines); count++) {
        fg_record record;
        assert_ok(fg_record_parse(&lines, &record));
        char *end;
        fg_problem p = {.size = sizeof p,
                        .pass = *record.spec == 'b',
                        .arch = record.arch,
                        .dtype = strstr(record.spec, "bf16") ? FG_DTYPE_BF16 : FG_DTYPE_F16,
                        .causal = strstr(record.spec, "causal") != NULL,
                        .layout = strstr(record.spec, "packed") != NULL,
                        .deterministic = strstr(record.spec, "deterministic") != NULL};
        p.head_dim = (int32_t)strtol(strstr(record.spec, "16-d") + 4, &end, 10);
        p.head_dim_v = *end == 'v' ? (int32_t)strtol(end + 1, NULL, 10) : 0;
        fg_request request;
        assert_ok(fg_request_from(&p, &request));
        assert_string_equal(request.spec, record.spec);
        request.bucket = record.bucket;
        fg_records_apply(engine, &request);
        assert_string_equal(request.tiling, record.tiling);
        fg_kernel_report k = {.size = sizeof k};
        p.tiling = record.tiling;
        assert_ok(fg_compile(NULL, &p, &k));
        assert_true(k.spill_bytes == 0 && !k.serialized);
    }
    assert_true(count > 0);
    fg_engine_destroy(engine);
}

int main(int argc, char **argv) {
    char path[PATH_MAX];
    size_t size;
    if (argc != 2 || !fg_file_path(argv[1], "timings.txt", "", path) ||
        !(timings = fg_file_read(path, 1 << 20, &size)))
        return EXIT_FAILURE;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(picks_are_within_3_percent_of_the_best),
        cmocka_unit_test(a_tie_keeps_the_default_unless_it_fails),
        cmocka_unit_test(a_gain_within_the_noise_keeps_the_default),
        cmocka_unit_test(a_winner_that_loses_or_fails_elsewhere_keeps_the_default),
        cmocka_unit_test(an_uneven_batch_keeps_the_mean_length_and_has_no_padding),
        cmocka_unit_test(shipped_records_compile_cleanly)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
