#include "autotune/trial/synthetic.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/reference/numbers.h"

enum { MOST_ELEMENTS = 1 << 24, CORNERS = 8, SAMPLES = 4096, MOST_ROUNDS = 24 };

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static bool is(const fg_host_input *host, const char *name) {
    return strcmp(host->input.name, name) == 0;
}

// The most keys, or queries if that is more, in one sequence.
static int64_t longest_of(const fg_trial *trial) {
    int64_t longest = 1;
    for (int64_t i = 0; i < trial->setup.problem.batch; i++) {
        const fg_site site = fg_trial_site(trial, i);
        longest = larger(longest, larger(site.len_q, site.len_k));
    }
    return longest;
}

// `reach` is a length that suits the sequences.
static double argument_for(const fg_argument *a, const fg_case *c, double reach) {
    const double given = fg_argument_number(a, &c->inputs);
    const bool real = a->kind == FG_ARGUMENT_REAL;
    if (given == 0 && !(c->given_features & a->feature))
        return real ? a->typical : fmax(floor(a->typical * reach), a->least);
    if (real) return given;
    return a->kind == FG_ARGUMENT_BOUND && given < 0 ? INT32_MAX : fmin(given, INT32_MAX);
}

static double scalar_for(const fg_input *input, const fg_case *c, double reach) {
    if (input->argument) return argument_for(input->argument, c, reach);
    if (input->has_default) return input->default_value;
    return fmin(fmax(input->type == FG_DTYPE_I32 ? reach : 1, input->min), input->max);
}

void fg_synthesize_scalars(fg_trial *trial) {
    const fg_case *c = &trial->setup;
    const double reach = fmin(ceil((double)longest_of(trial) / 3), 1024);
    for (int i = 0; i < trial->inputs->count; i++) {
        fg_host_input *host = &trial->inputs->host[i];
        if (!host->input.rank) host->scalar = scalar_for(&host->input, c, reach);
    }
    if (!(c->problem.features & FG_DROPOUT)) return;
    uint64_t state = c->seed;
    trial->args.dropout = argument_for(fg_argument_named("dropout"), c, reach);
    trial->args.dropout_seed = fg_random(&state);
}

// The first samples are the corners.
static int64_t sample_of(int64_t count, int64_t sample, int bit, uint64_t *state) {
    if (count == 0 || (sample < CORNERS && !(sample & bit))) return 0;
    return sample < CORNERS ? count - 1 : fg_random_below(state, count);
}

// The largest index of each axis, over some scores of every sequence.
static void find_reach(const fg_trial *trial, fg_value *values, int64_t reach[][4]) {
    const fg_formula *f = &trial->inputs->formula;
    uint64_t state = 0;
    const int64_t batch = trial->setup.problem.batch;
    for (int64_t n = 0; batch && n < batch * CORNERS + SAMPLES; n++) {
        fg_site site = fg_trial_site(trial, n % batch);
        site.head = sample_of(site.heads, n / batch, 1, &state);
        site.query = sample_of(site.len_q, n / batch, 2, &state);
        site.key = sample_of(site.len_k, n / batch, 4, &state);
        site.score = 2 * fg_random_normal(&state);
        fg_formula_evaluate(f, trial->inputs->host, &site, 0, f->node_count, values);
        for (const fg_node *node = f->nodes; node < f->nodes + f->node_count; node++) {
            for (int axis = 0; node->input >= 0 && axis < node->operand_count; axis++) {
                int64_t *most = &reach[node->input][axis];
                *most = larger(*most, values[node->operands[axis]].whole);
            }
        }
    }
}

// Axes that do not fit are broadcast, from the first on.
static void shape(const fg_trial *trial, fg_host_input *t, const int64_t reach[4]) {
    const bool dense = t->input.argument && t->input.rank == 4;
    int64_t room = MOST_ELEMENTS;
    for (int axis = 3; axis >= 0; axis--) {
        const bool kept = reach[axis] < room && !(dense && (trial->setup.seed >> axis & 1));
        t->extent[axis] = kept ? reach[axis] + 1 : 1;
        room /= t->extent[axis];
    }
    if (is(t, ".sinks")) t->extent[0] = larger(trial->setup.problem.heads, 1);
}

// Each query sees itself and what a random earlier one sees.
static void draw_trees(fg_host_input *t, uint64_t *state) {
    const int64_t queries = t->extent[1], words = t->extent[2];
    for (int64_t row = 0; row < t->extent[0] * queries; row++) {
        const int64_t query = row % queries;
        fg_value *own = t->values + row * words;
        if (query)
            memcpy(own, own - (1 + fg_random_below(state, query)) * words,
                   (size_t)words * sizeof *own);
        own[query / 32].whole |= INT64_C(1) << query % 32;
    }
}

// Blocks, at odds with any tile, that are all 0, all 1 or mixed.
static int64_t mask_byte(int64_t row, int64_t column, uint64_t *state) {
    uint64_t block = (uint64_t)(row / 150 * 1009 + column / 170);
    const int64_t kind = block ? fg_random_below(&block, 3) : 2;
    return kind < 2 ? kind : fg_random_below(state, 4) != 0;
}

// Integers come in a few runs along the last axis, as the ids of documents do.
static void draw(fg_host_input *t, int64_t longest, uint64_t state) {
    const int64_t width = t->extent[t->input.rank - 1];
    if (is(t, ".tree")) {
        draw_trees(t, &state);
        return;
    }
    for (int64_t i = 0; i < (int64_t)fg_element_count(t); i++) {
        fg_value *x = &t->values[i];
        if (is(t, ".alibi_slopes"))
            x->real =
                exp2(-8 * (double)(i % width + 1) / (double)width) * (i / width % 2 ? 1.5 : 1);
        else if (fg_input_is_real(&t->input))
            x->real = fg_random_normal(&state);
        else if (t->input.type == FG_DTYPE_U8)
            x->whole = mask_byte(i / width, i % width, &state);
        else if (i % width == 0 || fg_random_below(&state, width) < 4)
            x->whole = fg_random_below(&state, longest);
        else
            *x = x[-1];
    }
}

// Later rounds size the axes whose indices depend on a tensor's values or lengths.
fg_status fg_synthesize_tensors(fg_trial *trial) {
    fg_trial_inputs *in = trial->inputs;
    const int64_t longest = longest_of(trial);
    int64_t reach[FG_TRIAL_INPUTS][4] = {0};
    for (int i = 0; i < 4 * in->count; i++) in->host[i / 4].extent[i % 4] = longest;
    for (int round = 0, changed = 1; changed && round < MOST_ROUNDS; round++) {
        changed = 0;
        fg_value *values = calloc((size_t)in->formula.node_count, sizeof *values);
        if (!values) return FG_OUT_OF_MEMORY();
        find_reach(trial, values, reach);
        free(values);
        for (int i = 0; i < in->count; i++) {
            fg_host_input *t = &in->host[i];
            const size_t before = t->values ? fg_element_count(t) : 0;
            shape(trial, t, reach[i]);
            if (!t->input.rank || fg_element_count(t) == before) continue;
            changed = 1;
            free(t->values);
            t->values = calloc(fg_element_count(t), sizeof *t->values);
            if (!t->values) return FG_OUT_OF_MEMORY();
            draw(t, longest, trial->setup.seed * FG_TRIAL_INPUTS + (uint64_t)i);
        }
    }
    return FG_OK;
}
