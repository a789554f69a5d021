// Timing by graph replay. A GPU under load is power-limited, so each round runs untimed first.
#include <math.h>
#include <stdlib.h>

#include "autotune/trial.h"

enum { ROUNDS = 3, CALLS_PER_GRAPH = 4 };
static const double PHASE_MILLISECONDS = 120;

typedef struct timer {
    const fg_trial *trial;
    CUgraph graph;
    CUgraphExec replay;
    CUevent start, end;
} timer;

static fg_status record(timer *t) {
    const fg_driver *driver = t->trial->driver;
    CUstream stream = t->trial->stream;
    FG_TRY(FG_CU(driver, cuEventCreate, &t->start, CU_EVENT_DEFAULT));
    FG_TRY(FG_CU(driver, cuEventCreate, &t->end, CU_EVENT_DEFAULT));
    FG_TRY(FG_CU(driver, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    fg_status status = FG_OK;
    for (int i = 0; status == FG_OK && i < CALLS_PER_GRAPH; i++) {
        status = fg_trial_launch(t->trial, t->trial->setup.problem.pass);
    }
    const CUresult ended = driver->cuStreamEndCapture(stream, &t->graph);
    FG_TRY(status);
    FG_TRY(fg_driver_status(driver, ended, "cuStreamEndCapture"));
    return FG_CU(driver, cuGraphInstantiateWithFlags, &t->replay, t->graph, 0);
}

// Milliseconds per replay.
static fg_status time_replays(const timer *t, int untimed, int timed, double *milliseconds) {
    const fg_driver *driver = t->trial->driver;
    CUstream stream = t->trial->stream;
    for (int i = 0; i < untimed + timed; i++) {
        if (i == untimed) FG_TRY(FG_CU(driver, cuEventRecord, t->start, stream));
        FG_TRY(FG_CU(driver, cuGraphLaunch, t->replay, stream));
    }
    float elapsed;
    FG_TRY(FG_CU(driver, cuEventRecord, t->end, stream));
    FG_TRY(FG_CU(driver, cuStreamSynchronize, stream));
    FG_TRY(FG_CU(driver, cuEventElapsedTime, &elapsed, t->start, t->end));
    *milliseconds = (double)elapsed / timed;
    return FG_OK;
}

// Counts the area under a causal mask, so a square one is half of the whole.
static double count_flops(const fg_trial *trial) {
    const fg_request *r = &trial->plans[trial->setup.problem.pass]->request;
    int64_t start, len_q, len_k;
    fg_trial_span(trial, false, 0, &start, &len_q);
    fg_trial_span(trial, true, 0, &start, &len_k);
    const double q = (double)len_q, k = (double)len_k, triangle = fmin(q, k) * fmin(q, k) / 2;
    double scores = q * k;
    if (r->causal) scores = (r->top_left ? q > k : k > q) ? q * k - triangle : triangle;
    const double per_score = r->backward ? 6.0 * r->d_qk + 4.0 * r->d_v : 2.0 * (r->d_qk + r->d_v);
    return (double)trial->args.batch * (double)trial->args.heads * scores * per_score;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static fg_status measure(fg_trial *trial, timer *t, fg_bench_report *report) {
    FG_TRY(fg_trial_upload(trial));
    FG_TRY(fg_trial_launch(trial, FG_PASS_FORWARD)); // backward reads its results
    FG_TRY(record(t));
    double estimate, rounds[ROUNDS];
    FG_TRY(time_replays(t, 1, 1, &estimate));
    const int replays = (int)ceil(PHASE_MILLISECONDS / fmax(estimate, 0.01));
    for (int i = 0; i < ROUNDS; i++) FG_TRY(time_replays(t, replays, replays, &rounds[i]));
    qsort(rounds, ROUNDS, sizeof rounds[0], ascending);

    const double median = rounds[ROUNDS / 2], microseconds = median * 1e3 / CALLS_PER_GRAPH;
    const fg_bench_report ours = {.rounds = ROUNDS,
                                  .microseconds = microseconds,
                                  .spread = (rounds[ROUNDS - 1] - rounds[0]) / median,
                                  .tflops = count_flops(trial) / microseconds / 1e6};
    fg_write_struct(report, &ours, sizeof ours);
    return FG_OK;
}

fg_status fg_bench(fg_engine *engine, const fg_problem *problem, int32_t device,
                   const fg_trial_options *options, fg_bench_report *report) {
    FG_TRY(fg_check_struct(report, FG_THROUGH(fg_bench_report, tflops), "fg_bench_report"));
    fg_case setup;
    int32_t *offsets;
    FG_TRY(fg_case_from(problem, options, false, &setup, &offsets));
    fg_trial trial;
    timer t = {.trial = &trial};
    fg_status status = fg_trial_create(engine, device, &setup, &trial);
    if (status == FG_OK) status = measure(&trial, &t, report);
    if (t.replay) trial.driver->cuGraphExecDestroy(t.replay);
    if (t.graph) trial.driver->cuGraphDestroy(t.graph);
    if (t.start) trial.driver->cuEventDestroy(t.start);
    if (t.end) trial.driver->cuEventDestroy(t.end);
    fg_trial_destroy(&trial);
    free(offsets);
    return status;
}
