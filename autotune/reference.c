#include "autotune/reference.h"

#include <math.h>
#include <stdlib.h>

#include "autotune/numbers.h"
#include "gen/parallel.h"

#ifdef __x86_64__
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

typedef struct job {
    const fg_trial *trial;
    bool unfused;
    double scale;
    double *const *out;
    atomic_bool out_of_memory;
} job;

// One query and the keys that it sees.
typedef struct row {
    int64_t query, head;
    int64_t first_key, keys, key_head;
} row;

static double store(const job *j, double x) {
    return j->unfused ? fg_round(j->trial->setup.problem.dtype, x) : x;
}

// The rows of a tensor that go with the query: one for each key, or its own for all of them.
typedef struct rows {
    size_t first, pitch;
    int64_t width;
} rows;

static rows rows_of(const job *j, const row *r, fg_tensor_id id) {
    const fg_trial_tensor *t = &j->trial->tensors[id];
    const size_t token = (size_t)(t->heads * t->width);
    if (!FG_TENSOR_KINDS[id].of_keys)
        return (rows){(size_t)r->query * token + (size_t)(r->head * t->width), 0, t->width};
    return (rows){(size_t)r->first_key * token + (size_t)(r->key_head * t->width), token, t->width};
}

// For each key, the dot product of the rows of tensors `a` and `b`.
WIDE static void dots(const job *j, const row *r, double *to, fg_tensor_id a, fg_tensor_id b) {
    const rows in_a = rows_of(j, r, a), in_b = rows_of(j, r, b);
    const float *x = j->trial->tensors[a].values + in_a.first,
                *y = j->trial->tensors[b].values + in_b.first;
    for (int64_t key = 0; key < r->keys; key++, x += in_a.pitch, y += in_b.pitch) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t c = 0; c < in_a.width; c++) sum += (double)x[c] * y[c];
        to[key] = sum;
    }
}

// For each key, adds a multiple of an input's row to a result's.
WIDE static void add(const job *j, const row *r, fg_tensor_id to, const double *factors,
                     fg_tensor_id from) {
    const rows in_to = rows_of(j, r, to), in_from = rows_of(j, r, from);
    double *x = j->out[to] + in_to.first;
    const float *y = j->trial->tensors[from].values + in_from.first;
    for (int64_t key = 0; key < r->keys; key++, x += in_to.pitch, y += in_from.pitch) {
        const double factor = factors[key];
#pragma omp simd
        for (int64_t c = 0; c < in_to.width; c++) x[c] += factor * y[c];
    }
}

static void forward_row(const job *j, const row *r, double *p) {
    double top = -INFINITY, sum = 0;
    dots(j, r, p, FG_Q, FG_K);
    for (int64_t key = 0; key < r->keys; key++) {
        p[key] = store(j, j->scale * p[key]);
        if (p[key] > top) top = p[key];
    }
    for (int64_t key = 0; key < r->keys; key++) sum += p[key] = exp(p[key] - top);
    for (int64_t key = 0; key < r->keys; key++) p[key] = store(j, p[key] / sum);
    add(j, r, FG_O, p, FG_V);
    j->out[FG_LSE][rows_of(j, r, FG_LSE).first] = top + log(sum);
}

// `d` holds dP, and then dS.
static void backward_row(const job *j, const row *r, const double *p, double *d) {
    const float *d_lse = j->trial->tensors[FG_D_LSE].values;
    double delta = d_lse ? -d_lse[rows_of(j, r, FG_D_LSE).first] : 0;
    dots(j, r, d, FG_D_O, FG_V);
    for (int64_t key = 0; key < r->keys; key++) {
        d[key] = store(j, d[key]);
        delta += p[key] * d[key];
    }
    for (int64_t key = 0; key < r->keys; key++)
        d[key] = j->scale * store(j, p[key] * (d[key] - delta));
    add(j, r, FG_DV, p, FG_D_O);
    add(j, r, FG_DK, d, FG_Q);
    add(j, r, FG_DQ, d, FG_K);
}

static void compute_unit(const job *j, int64_t unit, double *p, double *dp) {
    const fg_problem *problem = &j->trial->setup.problem;
    const int64_t group = problem->heads / problem->heads_kv;
    int64_t first_query, len_q, len_k;
    row r = {.key_head = unit % problem->heads_kv};
    fg_trial_span(j->trial, false, unit / problem->heads_kv, &first_query, &len_q);
    fg_trial_span(j->trial, true, unit / problem->heads_kv, &r.first_key, &len_k);

    for (r.head = r.key_head * group; r.head < (r.key_head + 1) * group; r.head++) {
        for (int64_t i = 0; i < len_q; i++) {
            r.query = first_query + i;
            r.keys = problem->causal == FG_CAUSAL_NONE       ? len_k
                     : problem->causal == FG_CAUSAL_TOP_LEFT ? i + 1
                                                             : i + 1 + len_k - len_q;
            if (r.keys > len_k) r.keys = len_k;
            if (r.keys <= 0) continue;
            forward_row(j, &r, p);
            if (problem->pass == FG_PASS_BACKWARD) backward_row(j, &r, p, dp);
        }
    }
}

static void work(void *user, size_t unit) {
    job *j = user;
    const size_t keys = (size_t)j->trial->setup.problem.len_k;
    double *scratch = malloc((2 * keys + 1) * sizeof(double));
    if (scratch)
        compute_unit(j, (int64_t)unit, scratch, scratch + keys);
    else
        j->out_of_memory = true;
    free(scratch);
}

fg_status fg_reference(const fg_trial *trial, bool unfused, fg_results *results) {
    *results = (fg_results){0};
    for (int id = 0; id < FG_TENSORS; id++) {
        if (!fg_trial_writes(trial, (fg_tensor_id)id)) continue;
        results->tensors[id] = calloc(fg_trial_count(&trial->tensors[id]) + 1, sizeof(double));
        if (!results->tensors[id]) return FG_OUT_OF_MEMORY();
    }
    for (size_t i = 0; i < fg_trial_count(&trial->tensors[FG_LSE]); i++) {
        results->tensors[FG_LSE][i] = -INFINITY;
    }

    const fg_case *c = &trial->setup;
    job j = {.trial = trial,
             .unfused = unfused,
             .scale = c->has_scale || c->scale != 0 ? c->scale : 1 / sqrt(c->problem.head_dim),
             .out = results->tensors};
    // A thread takes one key head of one sequence at a time, so that dK and dV need no lock.
    fg_parallel((size_t)(c->problem.batch * c->problem.heads_kv), work, &j);
    if (j.out_of_memory) return FG_OUT_OF_MEMORY();

    for (int id = 0; id < FG_TENSORS; id++) {
        double *x = results->tensors[id];
        if (!x || id == FG_LSE) continue;
        for (size_t i = 0; i < fg_trial_count(&trial->tensors[id]); i++) x[i] = store(&j, x[i]);
    }
    return FG_OK;
}

void fg_results_release(fg_results *results) {
    for (int id = 0; id < FG_TENSORS; id++) free(results->tensors[id]);
    *results = (fg_results){0};
}
