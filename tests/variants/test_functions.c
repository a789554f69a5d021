// The generated CUDA functions on their own, against the graph in float64, at lengths that no whole
// kernel could be tried at. Bounds must hold for every score of a box.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "autotune/reference/numbers.h"
#include "autotune/trial/inputs.h"
#include "tests/support/harness.h"
#include "tests/variants/expressions.h"

enum { BOXES = 64, HEADS = 3, LONGEST = INT32_MAX - 1023, EXPRESSIONS = 21, MOST_NODES = 6000 };

// As in probe/probe.cu.
typedef struct range {
    int low, high;
} range;
typedef struct box {
    int batch, len_q, len_k;
    range heads, q, k;
    float dot;
} box;
typedef struct findings {
    int some, all, shown;
    float score, slope;
} findings;

// What is asked besides sound bounds.
enum { SAME_MASK = 1, TIGHT = 2, SAME_SCORE = 4 };

static uint64_t random_state;
static int below(int64_t bound) { return (int)fg_random_below(&random_state, bound); }

static range range_near(int64_t place, int length) {
    place += below(41) - 20;
    const int low = (int)(place < 0         ? 0
                          : place >= length ? length - 1
                                            : place),
              high = low + below(7);
    return (range){low, high < length ? high : length - 1};
}

// At either end of the queries or anywhere; and on the diagonal, at either end or anywhere.
static box random_box(int longest) {
    box b = {.batch = below(2), .dot = 8 * fg_random_normal(&random_state)};
    b.len_q = below(3) ? longest : 1 + below(below(2) ? 60 : longest);
    b.len_k = below(3) ? longest : 1 + below(longest);
    b.heads.low = below(HEADS), b.heads.high = b.heads.low + below(HEADS - b.heads.low);
    b.q = range_near(below(2) ? below(b.len_q) : below(2) * b.len_q, b.len_q);
    const int64_t diagonal = (int64_t)b.q.low + b.len_k - b.len_q;
    b.k = range_near(below(2) ? diagonal : below(2) ? below(b.len_k) : below(2) * b.len_k, b.len_k);
    return b;
}

static int size_of(range r) { return r.high - r.low + 1; }

// Returns what is wrong, if anything.
static const char *fault_in(const fg_trial *trial, const box *b, const findings *found, int asked) {
    static fg_value values[MOST_NODES];
    const fg_formula *f = &trial->inputs->formula;
    const int count = size_of(b->heads) * size_of(b->q) * size_of(b->k);
    int shown = 0;
    for (int i = count - 1; i >= 0; i--) {
        const fg_site site = {.score = b->dot / 8,
                              .batch = b->batch,
                              .head = b->heads.low + i % size_of(b->heads),
                              .query = b->q.low + i / size_of(b->heads) % size_of(b->q),
                              .key = b->k.low + i / size_of(b->heads) / size_of(b->q),
                              .len_q = b->len_q,
                              .len_k = b->len_k,
                              .offset = b->len_k - b->len_q,
                              .heads = HEADS,
                              .heads_kv = HEADS};
        fg_formula_evaluate(f, trial->inputs->host, &site, 0, f->node_count, values);
        shown += (int)values[f->mask].whole;
    }
    if (!found->some && found->shown) return "bounds hide what is shown";
    if (found->all && found->shown < count) return "bounds show what is hidden";
    if ((asked & SAME_MASK) && shown != found->shown) return "the mask differs";
    if ((asked & TIGHT) && (found->some != (shown > 0) || found->all != (shown == count)))
        return "bounds are loose";
    const double score = values[f->score].real, slope = values[f->slope].real;
    const double allowed = (on_emulator() ? 1e-4 : 4e-3) * (1 + fabs(score) + fabs(slope));
    if ((asked & SAME_SCORE) &&
        !(fabs(found->score - score) + fabs(found->slope - slope) <= allowed))
        return "the score or its slope differs";
    return NULL;
}

// Returns how many boxes the bounds settled.
static int probe(fg_trial *trial, int longest, int asked) {
    box boxes[BOXES];
    findings found[BOXES];
    for (int i = 0; i < BOXES; i++) boxes[i] = random_box(longest);
    assert_ok(fg_trial_inputs_upload(trial));
    assert_ok(FG_CU(trial->driver, cuMemcpyHtoD, trial->tensors[FG_Q].buffer, boxes, sizeof boxes));
    trial->args.len_k = LONGEST;          // or windows and chunks would be cut to the trial's
    trial->args.tile_map = trial->args.o; // so that none is built
    assert_ok(fg_trial_launch(trial, FG_PASS_FORWARD));
    assert_ok(FG_CU(trial->driver, cuStreamSynchronize, trial->stream));
    assert_ok(FG_CU(trial->driver, cuMemcpyDtoH, found, trial->tensors[FG_O].buffer, sizeof found));
    int settled = 0;
    for (const box *b = boxes; b < boxes + BOXES; b++) {
        const char *fault = fault_in(trial, b, &found[b - boxes], asked),
                   *text = trial->setup.problem.variant;
        const fg_host_input *which = fg_trial_input(trial, "which");
        if (fault) {
            fprintf(stderr, "%s\n", text ? text : "");
            fail_msg("%s, for queries %d to %d of %d and keys %d to %d of %d; which = %g", fault,
                     b->q.low, b->q.high, b->len_q, b->k.low, b->k.high, b->len_k,
                     which ? which->scalar : 0);
        }
        settled += found[b - boxes].all || !found[b - boxes].some;
    }
    return settled;
}

static fg_trial start(uint32_t features, const char *text) {
    fg_case c = simple_case(FG_PASS_FORWARD, 60, 300);
    c.problem.batch = 2, c.problem.heads = HEADS;
    c.problem.features = features, c.problem.variant = text;
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
    return trial;
}

static void set(const fg_trial *trial, const char *name, double value) {
    fg_trial_input(trial, name)->scalar = value;
}

static void windows_and_chunks_are_exact_at_any_length(void **state) {
    const double sizes[] = {1, 9, 1 << 30, LONGEST - 9, LONGEST, INT32_MAX};
    fg_trial window = start(FG_WINDOW | FG_ALIBI, NULL), chunk = start(FG_CHUNK, NULL);
    for (size_t i = 0; i < 20 * FG_COUNT(sizes); i++) {
        set(&window, ".window_left", sizes[below(FG_COUNT(sizes))] - 1);
        set(&window, ".window_right", sizes[below(FG_COUNT(sizes))] - 1);
        set(&chunk, ".chunk", sizes[below(FG_COUNT(sizes))]);
        probe(&window, i % 2 ? LONGEST : 300, SAME_MASK | TIGHT | SAME_SCORE);
        probe(&chunk, i % 2 ? LONGEST : 300, SAME_MASK | TIGHT);
    }
    fg_trial_destroy(&chunk);
    fg_trial_destroy(&window);
}

static void a_tree_is_right_at_any_length(void **state) {
    fg_trial trial = start(FG_TREE, NULL);
    int settled = 0;
    for (int i = 0; i < 40; i++) settled += probe(&trial, i % 2 ? LONGEST : 90, SAME_MASK);
    assert_in_range(settled, 30 * BOXES, 39 * BOXES);
    fg_trial_destroy(&trial);
}

static void common_masks_have_tight_bounds(void **state) {
    fg_trial trial =
        start(0, "local which, t = int('which'), tensor('t', 'int32', 2)\n"
                 "function mask(b, h, q, k) return where(which == 0, q + offset >= k,\n"
                 "  where(which == 1, k < t[b][0] or k <= q + offset,\n"
                 "  where(which == 2, q - k < t[0][h], floor(q / 12) == k // 12))) end");
    for (int i = 0; i < 80; i++) {
        set(&trial, "which", i % 8 >> 1);
        probe(&trial, i % 2 ? LONGEST : 300, SAME_MASK | TIGHT);
    }
    fg_trial_destroy(&trial);
}

static void try_random(char *(*make)(uint64_t, int), int asked) {
    const int divisors[] = {7, 0, -3, 1, -1, 100, INT32_MAX, -INT32_MAX};
    int settled = 0, boxes = 0;
    const uint64_t first = (uint64_t)setting_or("SWEEP_FIRST", 0);
    for (uint64_t seed = first; seed < first + (uint64_t)setting_or("SWEEP_COUNT", 3); seed++) {
        char *text = make(seed, EXPRESSIONS);
        fg_trial trial = start(0, text);
        for (int i = 0; i < 8 * EXPRESSIONS; i++, boxes += BOXES) {
            set(&trial, "which", i % EXPRESSIONS), set(&trial, "n", divisors[i % 8]),
                set(&trial, "m", below(41));
            settled += probe(&trial, asked == SAME_SCORE || below(2) ? 300 : LONGEST, asked);
        }
        fg_trial_destroy(&trial);
        free(text);
    }
    assert_true(settled > boxes / 4);
}

static void random_scores_match(void **state) { try_random(random_scores, SAME_SCORE); }
static void random_masks_match(void **state) { try_random(random_exact_masks, SAME_MASK); }
static void bounds_of_floats_are_sound(void **state) { try_random(random_wild_masks, 0); }

int main(int argc, char **argv) {
    if (argc != 2) return EXIT_FAILURE;
    setenv("FLASHGEN_TEMPLATE_DIR", argv[1], 1);
    require_device();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(windows_and_chunks_are_exact_at_any_length),
        cmocka_unit_test(a_tree_is_right_at_any_length),
        cmocka_unit_test(common_masks_have_tight_bounds),
        cmocka_unit_test(random_scores_match),
        cmocka_unit_test(random_masks_match),
        cmocka_unit_test(bounds_of_floats_are_sound),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
