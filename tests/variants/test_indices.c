// Indices outside a variant's tensors: refused, NaN in exactly the rows that they affect, or
// harmless.
#include <math.h>
#include <string.h>

#include "tests/support/harness.h"

// Both have indices that bounds can judge, and others that come from a tensor.
static const char SCORE[] =
    "local t, near = tensor('t', 'float32', 2, { gradient = true }), int('near', 40)\n"
    "function score(s, b, h, q, k) local d = q + offset - k\n"
    "  return s + where(d >= 0 and d < near, t[h][d], 0) end";
static const char LOOKUPS[] =
    "local id, t = tensor('id', 'int32', 2), tensor('t', 'float32', 1)\n"
    "local last = tensor('last', 'int32', 1)\n"
    "function score(s, b, h, q, k) return s + t[id[b][k] // 2] end\n"
    "function mask(b, h, q, k) return k <= last[id[b][k]] + 50 and abs(q + offset - k) < 90 end";
static const char DOCUMENTS[] =
    "local id = tensor('id', 'int32', 2)\n"
    "function mask(b, h, q, k) return id[b][q + offset] == id[b][k] end";

static const int32_t OFFSETS_Q[] = {0, 140, 141, 141, 150}, OFFSETS_K[] = {0, 300, 420, 430, 700},
                     USED[] = {300, 120, 10, 270};

enum { DENSE, PACKED, CACHED, DECODE, CALLS };

static void start(fg_trial *trial, const char *text, uint32_t features, int call,
                  const char *family) {
    fg_case c = simple_case(call == DECODE ? FG_PASS_DECODE : FG_PASS_FORWARD, 150, 300);
    c.problem.batch = 2, c.problem.heads = 2, c.problem.heads_kv = 1;
    c.problem.variant = text, c.problem.features = features;
    if (family) c.problem.family = family;
    if (call == PACKED || call == CACHED) pack_case(&c, 4, OFFSETS_Q, OFFSETS_K);
    if (call == PACKED) c.problem.len_k = 700;
    if (call != DENSE) c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    if (call == DECODE) c.problem.len_q = 3, c.problem.batch = 4;
    if (call >= CACHED) {
        c.problem.kv_cache = 1, c.problem.len_k = 300;
        c.offsets_k = NULL, c.used_k = USED, c.page_size = 16;
    }
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, trial));
}

static void shorten(const fg_trial *trial, const char *name, int axis, int64_t length) {
    fg_host_input *host = fg_trial_input(trial, name);
    assert_true(length < host->extent[axis]);
    trial->inputs->device[host - trial->inputs->host].shape[axis] = host->extent[axis] = length;
}

// How many rows are NaN, once they match the reference.
static size_t lost_rows(fg_trial *trial) {
    assert_true(trial_passes(trial));
    size_t lost = 0;
    for (size_t i = 0; i < fg_trial_count(&trial->tensors[FG_LSE]); i++)
        lost += isnan(trial->tensors[FG_LSE].values[i]) != 0;
    return lost;
}

// Decode is the same for both families, and Hopper's kernel serves a cache's long requests.
static void for_each_call(const char *text, uint32_t features, void (*visit)(fg_trial *, int)) {
    for (int i = 0; i <= CALLS; i++) {
        fg_trial trial;
        start(&trial, text, features, i % CALLS, i == CALLS ? "sm80" : NULL);
        assert_int_equal(lost_rows(&trial), 0);
        visit(&trial, i % CALLS);
        fg_trial_destroy(&trial);
    }
}

// Only queries that stand at key 200 or later can be that far from one.
static void shorten_distances(fg_trial *trial, int call) {
    const size_t far[CALLS] = {100 + 100, 100 + 9, 100 + 9, 3 + 3};
    shorten(trial, "t", 1, 200);
    fg_trial_input(trial, "near")->scalar = 200;
    assert_int_equal(lost_rows(trial), 0);
    fg_trial_input(trial, "near")->scalar = 201;
    assert_int_equal(lost_rows(trial), 2 * far[call]);
    shorten(trial, "t", 1, 1);
    assert_int_equal(lost_rows(trial), 0);
}

static void a_score_spoils_the_rows_that_use_it(void **state) {
    for_each_call(SCORE, 0, shorten_distances);
}

// Documents of 100 tokens, so that the tile map would skip some of the keys without an id.
static void shorten_documents(fg_trial *trial, int call) {
    const size_t late[CALLS] = {0, 20, 20, 3};
    const fg_host_input *ids = fg_trial_input(trial, "id");
    if (call == DENSE) {
        shorten(trial, "id", 1, 299);
        assert_refused(fg_trial_run(trial), FG_ERROR_INVALID,
                       "axis 1 of id has length 299, but the variant indexes it by k");
        return;
    }
    shorten(trial, "id", 1, 280);
    for (size_t i = 0; i < fg_element_count(ids); i++) ids->values[i].whole = (int)i % 280 / 100;
    assert_int_equal(lost_rows(trial), 2 * late[call]);
    shorten(trial, "id", 0, 3);
    assert_int_equal(lost_rows(trial), 2 * (late[call] + (call == DECODE ? 3 : 9)));
}

static void a_mask_spoils_the_rows_that_use_it(void **state) {
    for_each_call(DOCUMENTS, 0, shorten_documents);
}

// Keys 0 and 299 are within reach of 0 and of 90 queries of each dense sequence.
static void values_that_are_indices_are_checked(void **state) {
    for (int i = 0; i < 3; i++) {
        fg_trial trial;
        start(&trial, LOOKUPS, 0, i == 2 ? DECODE : DENSE, i == 1 ? "sm80" : NULL);
        const fg_host_input *ids = fg_trial_input(&trial, "id"),
                            *last = fg_trial_input(&trial, "last");
        for (size_t n = 0; n < fg_element_count(ids); n++) ids->values[n].whole = 0;
        shorten(&trial, "t", 0, 2), shorten(&trial, "last", 0, 6);
        last->values[0].whole = last->values[4].whole = 300, last->values[5].whole = -99;
        const struct {
            int key, id;
            bool spoils;
        } cases[] = {
            {0, -1, false}, {299, 5, false}, {299, 4, true}, {299, 6, true}, {299, -1, true}};
        for (size_t n = 0; n < FG_COUNT(cases); n++) {
            ids->values[cases[n].key].whole = cases[n].id;
            assert_int_equal(lost_rows(&trial), 2 * cases[n].spoils * (i == 2 ? 1 : 90));
        }
        fg_trial_destroy(&trial);
    }
}

// The host cannot know the longest sequence of a packed batch.
static void a_short_bias_or_mask_spoils_rows_too(void **state) {
    fg_trial trial;
    start(&trial, NULL, FG_BIAS | FG_MASK, PACKED, NULL);
    const fg_host_input *mask = fg_trial_input(&trial, ".mask");
    for (size_t i = 0; i < fg_element_count(mask); i++) mask->values[i].whole = 1;
    assert_int_equal(lost_rows(&trial), 0);
    shorten(&trial, ".bias", 3, 290);
    assert_int_equal(lost_rows(&trial), 2 * 10);
    shorten(&trial, ".mask", 2, 100);
    assert_int_equal(lost_rows(&trial), 2 * 40);
    fg_trial_destroy(&trial);
}

// With more queries than keys, the first stand before key 0.
static void spoiled_rows_have_no_gradient(void **state) {
    enum { EARLY = 70, LEN_Q = 200, D = 64 };
    for (int i = 0; i < 2; i++) {
        fg_case c = simple_case(FG_PASS_BACKWARD, LEN_Q, LEN_Q - EARLY);
        c.problem.variant = DOCUMENTS;
        if (i) c.problem.family = "sm80";
        fg_trial trial;
        assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
        assert_ok(fg_trial_run(&trial));
        for (int n = 0; n < LEN_Q * D; n++) {
            assert_int_equal(isnan(trial.tensors[FG_O].values[n]) != 0, n < EARLY * D);
            assert_int_equal(isnan(trial.tensors[FG_DQ].values[n]) != 0, n < EARLY * D);
        }
        fg_trial_destroy(&trial);
    }
}

static fg_status check(const char *text, fg_check_report *report) {
    fg_problem p = simple_case(FG_PASS_FORWARD, 100, 130).problem;
    p.variant = text;
    *report = (fg_check_report){.size = sizeof *report};
    return fg_check(NULL, &p, FG_CURRENT_DEVICE, NULL, report);
}

static void check_makes_up_tensors_that_fit(void **state) {
    fg_check_report report;
    assert_ok(check("local t, u = tensor('t', 'float32', 1), tensor('u', 'float32', 1)\n"
                    "local id = tensor('id', 'int32', 1)\n"
                    "function score(s, b, h, q, k)\n"
                    "  return s + t[#t // 2 + q - k] + u[id[k] - 500] end",
                    &report));
    assert_true(report.passed && report.relative_l2 > 0);
    assert_refused(check("local t = tensor('t', 'float32', 1)\n"
                         "function score(s, b, h, q, k) return s + t[q - k] end",
                         &report),
                   FG_ERROR_INVALID, "indexes axis 0 of t by -1 for query 0 and key 1");
}

int main(int argc, char **argv) {
    require_device();
    if (argc == 2) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_score_spoils_the_rows_that_use_it),
        cmocka_unit_test(a_mask_spoils_the_rows_that_use_it),
        cmocka_unit_test(values_that_are_indices_are_checked),
        cmocka_unit_test(a_short_bias_or_mask_spoils_rows_too),
        cmocka_unit_test(spoiled_rows_have_no_gradient),
        cmocka_unit_test(check_makes_up_tensors_that_fit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
