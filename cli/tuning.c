// flashgen tune.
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
} progress;

static void draw_bar(const fg_tune_event *e, size_t tried) {
    enum { WIDTH = 24 };
    const int done = WIDTH * e->problem / e->problems;
    fprintf(stderr, "\r\033[K[%.*s%*s] %d/%d %.30s: %zu tried", done, "########################",
            WIDTH - done, "", e->problem + 1, e->problems, e->spec, tried);
}

static int32_t listen_to(void *user, const fg_tune_event *e) {
    progress *p = user;
    json_t *object = json_pack("{s:s s:s s:f s:f}", "tiling", e->tiling, "outcome", e->outcome,
                               "microseconds", e->microseconds, "tflops", e->tflops);
    if (e->kind == FG_TUNE_CANDIDATE) {
        json_array_append_new(p->candidates, object);
        if (p->terminal) draw_bar(e, json_array_size(p->candidates));
        return 0;
    }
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
    progress p = {o->json, isatty(STDERR_FILENO), json_array(), json_array()};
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
