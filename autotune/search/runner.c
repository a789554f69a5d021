#include "autotune/search/runner.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "autotune/reference/numbers.h"
#include "gen/parallel.h"
#include "runtime/os/file.h"

enum { FINAL_ROUNDS = 5, LARGEST_JOURNAL = 256 << 20 };

// Screening is brief, and briefer still for what is this much slower than the best.
static const double GIVE_UP = 1.15;
static const fg_pace SCREENING = {0, 6, INFINITY}, FINAL = {60, 60, INFINITY};

void fg_gpu_runner_report(fg_gpu_runner *runner, int32_t kind, const fg_record *r) {
    const double megaflops = fg_count_flops(&runner->request) / 1e6;
    const bool same_shape = strcmp(r->shape, fg_record_for(&runner->request).shape) == 0;
    fg_tune_event event = runner->event;
    event.kind = kind;
    event.gpu = r->gpu, event.spec = r->spec, event.shape = r->shape;
    event.tiling = r->tiling, event.outcome = r->outcome;
    event.microseconds = r->microseconds, event.default_microseconds = r->default_microseconds;
    if (same_shape && r->microseconds > 0) event.tflops = megaflops / r->microseconds;
    if (same_shape && r->default_microseconds > 0)
        event.default_tflops = megaflops / r->default_microseconds;
    if (runner->options->listener && runner->options->listener(runner->options->user, &event))
        runner->deadline = 0;
}

typedef struct batch {
    fg_gpu_runner *runner;
    char *journal;
    size_t journal_size;
    fg_record records[FG_BATCH];
    bool recalled[FG_BATCH];
} batch;

static bool recall(const batch *b, fg_record *wanted) {
    bool found = false;
    fg_record past;
    for (fg_lines lines = fg_lines_of(b->journal, b->journal_size); fg_lines_next(&lines);) {
        if (!memmem(lines.line, lines.length, wanted->digest, strlen(wanted->digest)) ||
            fg_record_parse(&lines, &past) != FG_OK)
            continue;
        if (fg_record_same_key(&past, wanted) && past.nvrtc == wanted->nvrtc &&
            strcmp(past.shape, wanted->shape) == 0 && strcmp(past.tiling, wanted->tiling) == 0) {
            *wanted = past;
            found = true;
        }
    }
    return found;
}

// What spills always loses, so it is not worth a run. The default is run whatever the log says.
static void prepare(void *user, size_t i) {
    batch *b = user;
    fg_record *r = &b->records[i];
    fg_request request = b->runner->request;
    const bool is_default = strcmp(r->tiling, b->runner->worker.setup.tiling) == 0;
    memcpy(request.tiling, r->tiling, sizeof request.tiling);
    const bool generates = fg_tiling_digest(&request, r->tiling, r->digest) == FG_OK;
    b->recalled[i] = generates && b->journal && recall(b, r);
    if (b->recalled[i] || (!is_default && fg_seconds() > b->runner->deadline)) return;
    fg_module *module;
    bool compiled;
    if (fg_provide(b->runner->engine, &request, &module, &compiled) != FG_OK ||
        (!is_default && (module->kernel.spill_bytes || module->kernel.serialized))) {
        snprintf(r->outcome, sizeof r->outcome, "rejected");
    }
}

// Generous: a GPU that manages 1 TFLOP/s would be done in time.
static double patience(const fg_gpu_runner *runner) {
    const double chosen = runner->options->candidate_seconds;
    return chosen > 0 ? chosen : 15 + 8 * fg_count_flops(&runner->request) / 1e12;
}

static fg_status run(fg_gpu_runner *runner, bool check, fg_pace pace, fg_record *r) {
    fg_worker_order order = {.check = check, .pace = pace};
    fg_worker_reply reply;
    const char *outcome;
    memcpy(order.tiling, r->tiling, sizeof order.tiling);
    FG_TRY(fg_worker_run(&runner->worker, &order, patience(runner), &reply, &outcome));
    snprintf(r->outcome, sizeof r->outcome, "%s", outcome);
    r->microseconds = strcmp(outcome, "timed") == 0 ? reply.microseconds : 0;
    r->error = reply.error;
    return FG_OK;
}

static fg_status journal(const fg_gpu_runner *runner, const fg_record *record) {
    char *line = fg_record_format(record);
    const bool written = line && fg_file_append(runner->journal_path, line);
    const int error = errno;
    free(line);
    return written
               ? FG_OK
               : FG_FAIL(FG_ERROR_IO, "cannot write %s: %s", runner->journal_path, strerror(error));
}

static fg_status try_batch(void *user, fg_candidate **candidates, int count, double best) {
    fg_gpu_runner *runner = user;
    batch b = {.runner = runner};
    if (!runner->worker.pid)
        FG_TRY(fg_worker_start(&runner->worker)); // it prepares while we compile
    if (!runner->options->again)
        b.journal = fg_file_read(runner->journal_path, LARGEST_JOURNAL, &b.journal_size);
    for (int i = 0; i < count; i++) {
        b.records[i] = fg_record_for(&runner->request);
        snprintf(b.records[i].tiling, FG_TILING_BYTES, "%s", candidates[i]->tiling);
    }
    fg_parallel((size_t)count, prepare, &b);
    free(b.journal);

    for (int i = 0; i < count; i++) {
        fg_record *r = &b.records[i];
        if (!*r->outcome && best > 0 && fg_seconds() > runner->deadline) continue;
        fg_pace pace = SCREENING;
        if (best > 0) pace.give_up_microseconds = GIVE_UP * best;
        if (!*r->outcome) FG_TRY(run(runner, true, pace, r));
        if (!b.recalled[i]) FG_TRY(journal(runner, r));
        fg_gpu_runner_report(runner, FG_TUNE_CANDIDATE, r);
        candidates[i]->tried = true;
        candidates[i]->microseconds = r->microseconds;
        candidates[i]->error = r->error;
        if (r->microseconds > 0 && (best == 0 || r->microseconds < best)) best = r->microseconds;
    }
    return FG_OK;
}

// Whoever runs after a pause is favoured, so each round has an order of its own.
static fg_status compare(void *user, fg_candidate **finalists, int count) {
    fg_gpu_runner *runner = user;
    double times[FG_FINALISTS][FINAL_ROUNDS] = {{0}};
    bool failed[FG_FINALISTS] = {false};
    uint64_t seed = 1;
    for (int round = 0; round < FINAL_ROUNDS; round++) {
        int order[FG_FINALISTS] = {0};
        for (int i = 0; i < count; i++) {
            const int64_t j = fg_random_below(&seed, i + 1);
            order[i] = order[j], order[j] = i;
        }
        for (const int *i = order; i < order + count; i++) {
            fg_record r = fg_record_for(&runner->request);
            snprintf(r.tiling, sizeof r.tiling, "%s", finalists[*i]->tiling);
            if (!failed[*i]) FG_TRY(run(runner, false, FINAL, &r));
            times[*i][round] = r.microseconds;
            failed[*i] = r.microseconds == 0;
        }
    }
    for (int i = 0; i < count; i++) {
        if (!failed[i])
            finalists[i]->final_microseconds =
                fg_median(times[i], FINAL_ROUNDS, &finalists[i]->spread);
    }
    return FG_OK;
}

// The typical shape of a packed step has its requests' mean length, but most of its queries may be
// one chunk of prefill. So this gives them to the fewest requests that have keys enough.
static int64_t fewest_requests(const fg_problem *p) {
    return (int64_t)ceil((double)p->batch * (double)p->len_q / (double)p->len_k);
}

// Whether a packed batch with the typical mean lengths can be far from even.
static bool can_be_uneven(const fg_request *request, const fg_problem *p) {
    if (!request->packed || p->batch < 2) return false;
    if (request->cached) return p->pass == FG_PASS_FORWARD && 2 * fewest_requests(p) <= p->batch;
    return 2.0 * (double)p->batch * fmax((double)p->len_q, (double)p->len_k) <= INT32_MAX;
}

static fg_status compare_uneven(void *user, fg_candidate **finalists, int count) {
    fg_gpu_runner *runner = user;
    fg_worker_setup *setup = &runner->worker.setup;
    fg_problem *p = &setup->problem;
    const fg_problem typical = *p;
    setup->ragged = !runner->request.cached;
    if (runner->request.cached)
        p->batch = fewest_requests(&typical), p->len_q = typical.batch * typical.len_q / p->batch;
    fg_worker_stop(&runner->worker);
    const fg_status status = compare(user, finalists, count);
    fg_worker_stop(&runner->worker);
    *p = typical, setup->ragged = false;
    return status;
}

fg_runner fg_gpu_runner_open(fg_gpu_runner *runner) {
    const bool uneven = can_be_uneven(&runner->request, &runner->worker.setup.problem);
    return (fg_runner){runner, try_batch, compare, uneven ? compare_uneven : NULL};
}
