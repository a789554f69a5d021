// flashgen tune.
#include <time.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/output.h"
#include "cli/problems.h"
#include "cli/report.h"

typedef struct progress {
    bool json, terminal;
    json_t *results;    // each with its "candidates"
    json_t *candidates; // of the problem under way
    time_t told;        // when a line last said how its search goes; 0: it is not being searched
} progress;

static void draw_bar(const fg_tune_event *e, size_t tried) {
    enum { WIDTH = 24 };
    const int done = WIDTH * e->problem / e->problems;
    fprintf(stderr, "\r\033[K[%.*s%*s] %d/%d %.30s: %zu tried", done, "########################",
            WIDTH - done, "", e->problem + 1, e->problems, e->spec, tried);
}

// Where there is no terminal for a bar, a search gets a line at its start, at its end, and now and
// then between.
static void show_progress(progress *p, const fg_tune_event *e) {
    enum { SECONDS_APART = 5 };
    const size_t tried = json_array_size(p->candidates);
    if (p->terminal) draw_bar(e, tried);
    if (p->terminal || p->json || (e->kind != FG_TUNE_SEARCH && !p->told)) return;
    if (e->kind == FG_TUNE_CANDIDATE && time(NULL) - p->told < SECONDS_APART) return;
    fprintf(stderr, "%d/%d %s %s: ", e->problem + 1, e->problems, e->spec, e->shape);
    if (e->kind == FG_TUNE_SEARCH)
        fputs("searching\n", stderr);
    else
        fprintf(stderr, "%zu tried%s\n", tried, e->kind == FG_TUNE_RESULT ? ", done" : "");
    p->told = e->kind == FG_TUNE_RESULT ? 0 : time(NULL);
}

static json_t *timing_json(const fg_tune_event *e) {
    return json_pack("{s:s s:s s:f s:f}", "tiling", e->tiling, "outcome", e->outcome,
                     "microseconds", e->microseconds, "tflops", e->tflops);
}

static int32_t listen_to(void *user, const fg_tune_event *e) {
    progress *p = user;
    if (e->kind == FG_TUNE_CANDIDATE) json_array_append_new(p->candidates, timing_json(e));
    show_progress(p, e);
    if (e->kind != FG_TUNE_RESULT) return 0;
    json_t *object = timing_json(e);
    json_object_update_new(object, json_pack("{s:s s:s s:s s:f s:f s:o}", "gpu", e->gpu, "spec",
                                             e->spec, "shape", e->shape, "default_microseconds",
                                             e->default_microseconds, "default_tflops",
                                             e->default_tflops, "candidates", p->candidates));
    p->candidates = json_array();
    json_array_append(p->results, object);
    if (p->terminal) fputs("\r\033[K", stderr);
    if (p->json) print_json(json_incref(object));
    fflush(stdout);
    json_decref(object);
    return 0;
}

int run_tune(options *o) {
    fg_manifest *manifest;
    int status = o->texts[REPORT] ? check_output(o, o->texts[REPORT], &PAGE) : EXIT_OK;
    if (status != EXIT_OK) return status;
    status = options_manifest(o, false, &manifest);
    if (!o->json) show_log(FG_LOG_WARNING);
    progress p = {o->json, isatty(STDERR_FILENO), json_array(), json_array(), 0};
    o->tune.listener = listen_to, o->tune.user = &p;
    const fg_status tuned =
        status == EXIT_OK ? fg_tune(NULL, manifest, o->device, &o->tune) : FG_OK;
    if (p.terminal) fputs("\r\033[K", stderr);
    if (json_array_size(p.results) > 0) {
        if (!o->json) print_table(p.results);
        if (o->texts[REPORT]) status = write_report(o->texts[REPORT], p.results);
    }
    json_decref(p.results);
    json_decref(p.candidates);
    fg_manifest_destroy(manifest);
    return status != EXIT_OK ? status : outcome_of(tuned);
}
