// The first batch tries every value of every knob, as close to the default as fits. The second
// tries every tile that has no timing yet, since the default's switches may not suit it. The rest
// go to what promises most, judged from the best so far and from what each change did elsewhere.
#include "autotune/search/search.h"

#include <math.h>

enum { LEAST_ROUNDS = 3, MOST_ROUNDS = 4 };

// As logarithms of time: a smaller gain is noise; and each step away from the best is a small risk.
static const double TIE = 0.015, STEP_COST = 0.004;

// Quick timings favour tilings that draw more power, by up to this much.
static const double SCREENING_BIAS = 0.05;

typedef struct search {
    fg_candidate *all;
    size_t count;
    fg_candidate *batch[FG_BATCH];
    int size;
} search;

static int distance(const fg_candidate *a, const fg_candidate *b) {
    int differences = 0;
    for (int i = 0; i < a->knobs.count; i++)
        differences += a->knobs.of[i].value != b->knobs.of[i].value;
    return differences;
}

static bool in_batch(const search *s, const fg_candidate *c) {
    for (int i = 0; i < s->size; i++) {
        if (s->batch[i] == c) return true;
    }
    return false;
}

// The tile is the first two knobs.
static bool same_tile(const fg_candidate *a, const fg_candidate *b) {
    return a->knobs.of[0].value == b->knobs.of[0].value &&
           a->knobs.of[1].value == b->knobs.of[1].value;
}

static bool tile_in_batch(const search *s, const fg_candidate *c) {
    for (int i = 0; i < s->size; i++) {
        if (same_tile(s->batch[i], c)) return true;
    }
    return false;
}

// The fastest that is not in the batch, or with `new_tile` whose tile is not. NULL if none is.
static fg_candidate *fastest(const search *s, bool new_tile) {
    fg_candidate *best = NULL;
    for (fg_candidate *c = s->all; c < s->all + s->count; c++) {
        if (c->microseconds > 0 && !(new_tile ? tile_in_batch : in_batch)(s, c) &&
            (!best || c->microseconds < best->microseconds))
            best = c;
    }
    return best;
}

static bool has_new_value(const search *s, const fg_candidate *c) {
    for (int knob = 0; knob < c->knobs.count; knob++) {
        int i = 0;
        while (i < s->size && s->batch[i]->knobs.of[knob].value != c->knobs.of[knob].value) i++;
        if (i == s->size) return true;
    }
    return false;
}

static void cover_values(search *s) {
    for (int steps = 0; steps <= s->all->knobs.count; steps++) {
        for (fg_candidate *c = s->all; c < s->all + s->count && s->size < FG_BATCH; c++) {
            if (distance(c, s->all) == steps && (steps == 0 || has_new_value(s, c)))
                s->batch[s->size++] = c;
        }
    }
}

// Spaces list a tile's plainest tiling first, which is the likeliest to fit its registers.
static void cover_tiles(search *s) {
    for (fg_candidate *c = s->all; c < s->all + s->count && s->size < FG_BATCH; c++) {
        bool known = c->tried || tile_in_batch(s, c);
        for (const fg_candidate *other = s->all; !known && other < s->all + s->count; other++)
            known = other->microseconds > 0 && same_tile(other, c);
        if (!known) s->batch[s->size++] = c;
    }
}

// What changing one knob between two values did, among the pairs that differ in it. Pairs that
// differ in more share the blame, and count for less.
static double effect(fg_candidate *const *timed, int count, int knob, long from, long to) {
    double sum = 0, weights = 0;
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < count && timed[i]->knobs.of[knob].value == from; j++) {
            if (timed[j]->knobs.of[knob].value != to) continue;
            const double steps = distance(timed[i], timed[j]), weight = pow(steps, -6);
            sum += weight * log(timed[j]->microseconds / timed[i]->microseconds) / steps;
            weights += weight;
        }
    }
    return weights > 0 ? sum / weights : 0;
}

static void add_promising(search *s, const fg_candidate *best) {
    fg_candidate *timed[MOST_ROUNDS * FG_BATCH];
    int count = 0;
    for (fg_candidate *c = s->all; c < s->all + s->count && count < (int)FG_COUNT(timed); c++) {
        if (c->microseconds > 0) timed[count++] = c;
    }
    double costs[FG_BATCH];
    const int first = s->size;
    for (fg_candidate *c = s->all; c < s->all + s->count; c++) {
        if (c->tried || in_batch(s, c)) continue;
        double cost = STEP_COST * distance(c, best);
        for (int knob = 0; knob < c->knobs.count; knob++) {
            const long from = best->knobs.of[knob].value, to = c->knobs.of[knob].value;
            if (from != to) cost += effect(timed, count, knob, from, to);
        }
        int at = s->size < FG_BATCH ? s->size++ : FG_BATCH; // insertion, keeping the cheapest
        for (; at > first && costs[at - 1] > cost; at--) {
            if (at < FG_BATCH) costs[at] = costs[at - 1], s->batch[at] = s->batch[at - 1];
        }
        if (at < FG_BATCH) costs[at] = cost, s->batch[at] = c;
    }
}

static fg_status explore(search *s, bool exhaustive, const fg_runner *runner, bool *finished) {
    double before = INFINITY;
    *finished = true;
    for (int round = 0; *finished; round++) {
        s->size = 0;
        const fg_candidate *best = fastest(s, false);
        const bool gaining = !best || log(before / best->microseconds) > TIE;
        if (!exhaustive && (round == MOST_ROUNDS || (round >= LEAST_ROUNDS && !gaining))) break;
        before = best ? best->microseconds : INFINITY;
        if (round == 0) cover_values(s);
        if (round == 1) cover_tiles(s);
        add_promising(s, best ? best : s->all);
        if (s->size == 0) break;
        FG_TRY(runner->try_batch(runner->user, s->batch, s->size, best ? before : 0));
        for (int i = 0; i < s->size; i++) *finished &= s->batch[i]->tried;
    }
    return FG_OK;
}

// The default and the fastest; then the best of other tiles, while they come close; then the next.
static void choose_finalists(search *s) {
    s->size = 0;
    const fg_candidate *best = fastest(s, false);
    if (s->all->microseconds > 0) s->batch[s->size++] = s->all;
    for (fg_candidate *next; s->size < FG_FINALISTS && (next = fastest(s, false));) {
        fg_candidate *other = s->size >= 2 && s->size < FG_FINALISTS - 1 ? fastest(s, true) : NULL;
        const bool close = other && log(other->microseconds / best->microseconds) < SCREENING_BIAS;
        s->batch[s->size++] = close ? other : next;
    }
}

// By how much a finalist must beat the default. A power-limited GPU's rounds can lie far apart.
static double margin(const fg_candidate *c, const fg_candidate *by_default) {
    return fmax(TIE, (c->spread + by_default->spread) / 4);
}

static fg_status confirm(const fg_runner *runner, const fg_candidate *by_default,
                         const fg_candidate **winner) {
    fg_candidate ours = **winner, theirs = *by_default;
    ours.final_microseconds = theirs.final_microseconds = 0;
    FG_TRY(runner->compare_elsewhere(runner->user, (fg_candidate *[]){&ours, &theirs}, 2));
    const double loss = log(ours.final_microseconds / theirs.final_microseconds);
    if (ours.final_microseconds == 0 || loss > TIE) *winner = by_default;
    return FG_OK;
}

fg_status fg_search(fg_candidate *candidates, size_t count, bool exhaustive,
                    const fg_runner *runner, const fg_candidate **winner, bool *finished) {
    search s = {.all = candidates, .count = count};
    FG_TRY(explore(&s, exhaustive, runner, finished));

    choose_finalists(&s);
    FG_TRY(runner->compare(runner->user, s.batch, s.size));

    *winner = NULL;
    double best = INFINITY;
    for (int i = 0; i < s.size; i++) {
        const fg_candidate *c = s.batch[i];
        const double time =
            log(c->final_microseconds) + (c == candidates ? 0 : margin(c, candidates));
        if (c->final_microseconds > 0 && time < best) best = time, *winner = c;
    }
    const bool has_won = *winner && *winner != candidates && candidates->final_microseconds > 0;
    return has_won && runner->compare_elsewhere ? confirm(runner, candidates, winner) : FG_OK;
}
