// Tries one problem's candidates for the search: compiles them, has the worker run them, and keeps
// a journal from which an interrupted run resumes.
#ifndef FG_RUNNER_H
#define FG_RUNNER_H

#include "autotune/search/search.h"
#include "autotune/search/worker.h"
#include "gen/records/records.h"

typedef struct fg_gpu_runner {
    fg_engine *engine;
    fg_request request;
    const fg_tune_options *options;
    double deadline;
    fg_tune_event event; // what all of this problem's events share
    fg_worker worker;    // with its setup filled in
    char journal_path[PATH_MAX];
} fg_gpu_runner;

// Stop the worker afterwards.
fg_runner fg_gpu_runner_open(fg_gpu_runner *runner);

// Tells the listener about a record.
void fg_gpu_runner_report(fg_gpu_runner *runner, int32_t kind, const fg_record *record);

#endif
