// From the public description of a trial to a case.
#include <stdlib.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "autotune/trial/trial.h"

// Sequences of the full length, or for `ragged` the first of it and the others of any less. A
// cached request keeps room for its queries.
static fg_status draw_lengths(fg_case *setup, const fg_request *request, bool ragged,
                              int32_t **offsets) {
    fg_problem *p = &setup->problem;
    const int64_t longest = p->len_q > p->len_k || request->cached ? p->len_q : p->len_k;
    if (request->packed && (double)p->batch * (double)longest > INT32_MAX)
        return FG_FAIL(FG_ERROR_INVALID, "batch times the length does not fit cu_seqlens' int32");
    FG_TRY(fg_check_extent("len_k", p->len_k, 0));
    int32_t *q = *offsets = calloc(2 * (size_t)(p->batch + 1), sizeof(int32_t));
    if (!q) return FG_OUT_OF_MEMORY();
    int32_t *k = q + p->batch + 1;
    uint64_t state = setup->seed;
    for (int64_t i = 0; i < p->batch; i++) {
        const int64_t share = ragged && i > 0 ? fg_random_below(&state, 1025) : 1024;
        const int64_t spare = p->len_k > p->len_q ? p->len_k - p->len_q : 0;
        if (request->packed)
            q[i + 1] = q[i] + (int32_t)((p->len_q * share + (request->cached ? 1023 : 0)) / 1024);
        if (request->cached) k[i] = (int32_t)(p->len_k - spare + spare * share / 1024);
        if (!request->cached) k[i + 1] = k[i] + (int32_t)(p->len_k * share / 1024);
    }
    if (request->packed) setup->offsets_q = q, p->len_q *= p->batch;
    if (request->cached) setup->used_k = k;
    if (!request->cached) setup->offsets_k = k, p->len_k *= p->batch;
    return FG_OK;
}

static fg_status read_values(const fg_trial_options *o, uint32_t features, fg_args *values) {
    *values = (fg_args){.softcap = o->softcap,
                        .window_left = o->window_left,
                        .window_right = o->window_right,
                        .chunk = o->chunk,
                        .dropout = o->dropout};
    fg_args more = {0};
    if (o->values) {
        FG_TRY(fg_read_struct(&more, sizeof more, o->values, FG_THROUGH(fg_args, dv_strides),
                              "fg_args"));
    }
    for (const fg_argument *a = FG_ARGUMENTS; a->name; a++) {
        if (!fg_argument_is_number(a)) continue;
        if (fg_argument_number(a, &more) != 0)
            memcpy((char *)values + a->offset, (char *)&more + a->offset, sizeof(int64_t));
        if (!fg_argument_is_set(a, values) || (features & a->feature)) continue;
        return FG_FAIL(FG_ERROR_INVALID, "%s has a value, but the problem's features lack it",
                       fg_feature_of(a->feature)->name);
    }
    values->bindings = o->bindings, values->binding_count = o->binding_count;
    return FG_OK;
}

static fg_status check_options(const fg_trial_options *o, bool cached) {
    if (o->reserved) return FG_FAIL(FG_ERROR_INVALID, "fg_trial_options.reserved must be 0");
    FG_TRY(fg_check_extent("page_size", o->page_size, 0));
    if (o->page_size && !cached)
        return FG_FAIL(FG_ERROR_INVALID, "page_size is set, but the problem has no kv_cache");
    return FG_OK;
}

fg_status fg_case_from(const fg_problem *problem, const fg_trial_options *options, bool ragged,
                       fg_case *setup, int32_t **offsets) {
    *offsets = NULL;
    fg_trial_options o = {0};
    if (options) {
        FG_TRY(fg_read_struct(&o, sizeof o, options, FG_THROUGH(fg_trial_options, seed),
                              "fg_trial_options"));
    }
    fg_request request;
    FG_TRY(fg_request_from(problem, &request));
    fg_problem given;
    FG_TRY(fg_problem_read(problem, &given));
    if (!o.page_size) o.page_size = given.page_size;
    if (!o.page_size && request.compiled.shared_prefix) o.page_size = 16; // only pages are shared
    if (!o.page_size && request.sparse && request.cached) o.page_size = 64;
    const bool turns = request.pass == FG_PASS_APPEND && (!given.kv_block || given.kv_tail);
    *setup = (fg_case){.problem = given,
                       .has_scale = o.has_scale,
                       .scale = o.scale,
                       .seed = o.seed,
                       .page_size = o.page_size,
                       .rotary = turns ? FG_ROTARY_HALVES : 0,
                       .rotary_dim = given.kv_tail,
                       .given_features = o.given_features};
    fg_problem *p = &setup->problem;
    FG_TRY(check_options(&o, request.cached));
    FG_TRY(read_values(&o, p->features, &setup->inputs));
    if (!p->len_k) p->len_k = p->len_q;
    if (!p->batch || !p->heads || !p->len_q) {
        return FG_FAIL(FG_ERROR_INVALID, "%s is 0, but a trial needs a shape",
                       !p->batch   ? "batch"
                       : !p->heads ? "heads"
                                   : "len_q");
    }
    if (request.pass == FG_PASS_APPEND && p->len_k < p->len_q)
        return FG_FAIL(FG_ERROR_INVALID,
                       "len_k is below len_q, so the cache cannot take the new keys");
    // A merge has no sequences to tell from the rows between them.
    return request.packed || request.cached
               ? draw_lengths(setup, &request, ragged && request.pass != FG_PASS_MERGE, offsets)
               : FG_OK;
}

fg_status fg_case_around_mean(const fg_problem *problem, fg_case *setup, int32_t **offsets) {
    fg_problem longest = *problem;
    longest.len_q *= 2, longest.len_k *= 2;
    FG_TRY(fg_case_from(&longest, NULL, true, setup, offsets));
    fg_problem *p = &setup->problem;
    p->len_q = setup->offsets_q[p->batch], p->len_k = setup->offsets_k[p->batch];
    return FG_OK;
}
