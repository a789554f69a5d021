// Tunes a manifest's problems one after another, and records the winners.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "autotune/search/replay.h"
#include "autotune/search/runner.h"
#include "gen/lua/sources.h"
#include "gen/nvrtc/compiler.h"
#include "gen/pack/manifest.h"
#include "runtime/os/file.h"

// Cuts the text into lines, which the candidates point into. NULL if memory runs out.
static fg_candidate *list_candidates(char *lines, size_t *count) {
    *count = 1;
    for (const char *at = lines; (at = strchr(at, '\n')); at++) ++*count;
    fg_candidate *all = calloc(*count, sizeof *all);
    for (size_t i = 0; all && i < *count; i++) {
        all[i].tiling = strsep(&lines, "\n");
        fg_tiling_parse(all[i].tiling, &all[i].knobs);
    }
    return all;
}

// With `settled`, the record is that of an earlier search, which one that is cut short leaves
// alone.
static fg_status search_among(fg_gpu_runner *runner, fg_candidate *all, size_t count, bool settled,
                              fg_record *record) {
    snprintf(runner->worker.setup.tiling, FG_TILING_BYTES, "%s", all->tiling);
    fg_record begun = fg_record_for(&runner->request);
    snprintf(begun.tiling, sizeof begun.tiling, "%s", all->tiling);
    fg_gpu_runner_report(runner, FG_TUNE_SEARCH, &begun);
    const fg_runner interface = fg_gpu_runner_open(runner);
    const fg_candidate *winner;
    bool finished;
    FG_TRY(fg_search(all, count, runner->options->exhaustive, &interface, &winner, &finished));
    if (settled && !finished) return FG_OK;
    if (!winner) {
        return FG_FAIL(FG_ERROR_DRIVER, "no tiling of %s ran correctly; %s has each outcome",
                       runner->request.spec, runner->journal_path);
    }
    *record = fg_record_for(&runner->request);
    snprintf(record->tiling, sizeof record->tiling, "%s", winner->tiling);
    snprintf(record->outcome, sizeof record->outcome, winner == all ? "default" : "tuned");
    record->microseconds = winner->final_microseconds;
    record->default_microseconds = all->final_microseconds;
    record->spread = winner->spread;
    record->error = winner->error;
    record->unfinished = !finished;
    FG_TRY(fg_tiling_digest(&runner->request, record->tiling, record->digest));
    return fg_records_store(runner->engine, &runner->request, record);
}

static fg_status tune_problem(fg_gpu_runner *runner, fg_record *record) {
    const bool repeat = runner->options->again || runner->options->exhaustive;
    const bool found = fg_records_find(runner->engine, &runner->request, record),
               settled = found && !record->unfinished &&
                         fg_tiling_agrees(record->tiling, runner->request.tiling);
    snprintf(record->outcome, sizeof record->outcome, "recorded");
    if ((found && record->pinned) || (settled && !repeat)) return fg_replay_trials(runner, record);
    if (runner->options->dry_run) {
        *record = fg_record_for(&runner->request);
        snprintf(record->outcome, sizeof record->outcome, "pending");
        return fg_complete_tiling(&runner->request, record->tiling);
    }
    if (fg_seconds() > runner->deadline) {
        *record = fg_record_for(&runner->request);
        snprintf(record->outcome, sizeof record->outcome, "skipped");
        return FG_OK;
    }
    char *lines;
    size_t count;
    FG_TRY(fg_tiling_space(&runner->request, &lines));
    fg_candidate *all = list_candidates(lines, &count);
    const fg_status status =
        all ? search_among(runner, all, count, settled, record) : FG_OUT_OF_MEMORY();
    fg_worker_stop(&runner->worker);
    free(all);
    free(lines);
    return status;
}

static fg_status aim(fg_gpu_runner *runner, const fg_manifest_item *item, const fg_device *device) {
    runner->request = item->request;
    const fg_shape *s = &runner->request.shape;
    fg_problem *p = &runner->worker.setup.problem;
    *p = *item->problem;
    fg_worker_setup *setup = &runner->worker.setup;
    snprintf(setup->family, sizeof setup->family, "%s", p->family ? p->family : "");
    snprintf(setup->variant, sizeof setup->variant, "%s", p->variant ? p->variant : "");
    p->tiling = p->arch = p->family = p->variant = p->variant_name = NULL;
    p->batch = s->batch, p->heads = s->heads, p->heads_kv = s->heads_kv, p->len_q = s->len_q,
    p->len_k = s->len_k;
    return fg_request_target(&runner->request, device);
}

static fg_status tune_all(fg_gpu_runner *runner, const fg_manifest *manifest, int32_t ordinal) {
    const fg_driver *driver;
    const fg_compiler *compiler;
    fg_device device;
    char lock_name[32], lock_path[PATH_MAX];
    FG_TRY(fg_driver_get(&driver));
    FG_TRY(fg_device_query(driver, ordinal, &device));
    FG_TRY(fg_compiler_get(&compiler)); // or every candidate would count as rejected
    snprintf(lock_name, sizeof lock_name, "tuning-%d.lock", device.handle);
    FG_TRY(fg_records_path(runner->engine, lock_name, lock_path));
    FG_TRY(fg_records_path(runner->engine, "trials.jsonl", runner->journal_path));
    snprintf(runner->worker.setup.cache_dir, PATH_MAX, "%s", runner->engine->cache_dir);
    snprintf(runner->worker.setup.nvrtc, PATH_MAX, "%s", compiler->path);
    runner->worker.setup.cache_limit = runner->engine->cache_limit;
    runner->worker.setup.device = device.handle;

    runner->event =
        (fg_tune_event){.size = sizeof runner->event, .problems = (int32_t)manifest->count};
    for (; runner->event.problem < runner->event.problems; runner->event.problem++) {
        FG_TRY(aim(runner, &manifest->items[runner->event.problem], &device));
        // Two tuners on one GPU would spoil each other's timings, and the second may find it done.
        const int lock = runner->options->dry_run ? -1 : fg_file_lock(lock_path);
        fg_record record;
        const fg_status status = tune_problem(runner, &record);
        fg_file_unlock(lock);
        FG_TRY(status);
        fg_gpu_runner_report(runner, FG_TUNE_RESULT, &record);
    }
    return FG_OK;
}

static fg_status read_options(const fg_tune_options *theirs, fg_tune_options *o) {
    *o = (fg_tune_options){0};
    if (theirs)
        FG_TRY(fg_read_struct(o, sizeof *o, theirs, FG_THROUGH(fg_tune_options, user),
                              "fg_tune_options"));
    if (o->budget_seconds >= 0 && o->candidate_seconds >= 0) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID,
                   "budget_seconds is %g and candidate_seconds %g; both must be 0 or more",
                   o->budget_seconds, o->candidate_seconds);
}

fg_status fg_tune(fg_engine *engine, const fg_manifest *manifest, int32_t device,
                  const fg_tune_options *options) {
    fg_tune_options o;
    FG_TRY(read_options(options, &o));
    FG_TRY(fg_engine_resolve(&engine));
    fg_gpu_runner runner = {.engine = engine,
                            .options = &o,
                            .deadline =
                                o.budget_seconds > 0 ? fg_seconds() + o.budget_seconds : INFINITY};
    if (manifest) return tune_all(&runner, manifest, device);

    const fg_source *text = fg_source_named("suite.lua");
    fg_manifest *suite;
    FG_TRY(fg_manifest_create(&suite));
    fg_status status = fg_manifest_read(suite, (const char *)text->text, text->size, text->name);
    if (status == FG_OK) status = tune_all(&runner, suite, device);
    fg_manifest_destroy(suite);
    return status;
}
