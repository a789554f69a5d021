#include "cli/problems.h"

#include <stdlib.h>
#include <string.h>

#include "cli/files.h"
#include "cli/output.h"
#include "cli/values.h"

// Counts through the flags' lists like an odometer.
typedef struct odometer {
    size_t at[FLAG_END]; // where each flag's current value begins
    char values[FLAG_END][128];
} odometer;

// Sets the current values in the options, which then point into the odometer.
static bool read_off(odometer *m, options *o) {
    const flag *f;
    for (int i = 0; (f = flag_of(TAKES_PROBLEM, i)); i++) {
        if (!o->texts[f->option.val] || !is_list(f)) continue;
        const char *value = o->texts[f->option.val] + m->at[i];
        value += strspn(value, " ");
        snprintf(m->values[i], sizeof m->values[i], "%.*s", (int)strcspn(value, ","), value);
        if (!apply_or_complain(f, m->values[i], o)) return false;
    }
    return true;
}

// False once it has been all the way round.
static bool turn(odometer *m, const options *o) {
    for (int i = FLAG_END - 1; i >= 0; m->at[i--] = 0) {
        const flag *f = flag_of(TAKES_PROBLEM, i);
        const char *text = f && is_list(f) ? o->texts[f->option.val] : NULL,
                   *comma = text ? strchr(text + m->at[i], ',') : NULL;
        if (!comma) continue;
        m->at[i] = (size_t)(comma + 1 - text);
        return true;
    }
    return false;
}

// `listed` holds the problems of the manifests, or is NULL.
static int add_combinations(options *o, const fg_manifest *listed, fg_manifest *manifest) {
    odometer m = {0};
    fg_status status = FG_OK;
    bool read;
    do {
        read = read_off(&m, o);
        if (read && !listed) status = fg_manifest_add(manifest, &o->problem);
        for (uint64_t i = 0; read && status == FG_OK && fg_manifest_problem(listed, i); i++) {
            fg_problem aimed = *fg_manifest_problem(listed, i);
            if (o->texts[ARCH]) aimed.arch = o->problem.arch;
            if (o->texts[TILE]) aimed.tiling = o->texts[TILE];
            status = fg_manifest_add(manifest, &aimed);
        }
    } while (read && status == FG_OK && turn(&m, o));
    o->problem.arch = o->problem.family = NULL;
    return read ? outcome_of(status) : EXIT_USAGE;
}

static int read_manifests(const options *o, fg_manifest **manifest) {
    int status = outcome_of(fg_manifest_create(manifest));
    for (int i = 0; status == EXIT_OK && i < o->word_count; i++) {
        char *text;
        size_t size;
        status = read_whole(o->words[i], &MANIFEST, &text, &size);
        if (status == EXIT_OK)
            status = outcome_of(fg_manifest_read(*manifest, text, size, o->words[i]));
        free(text);
    }
    return status;
}

int options_manifest(options *o, bool required, fg_manifest **manifest) {
    *manifest = NULL;
    if (!required && !o->narrowed && !o->texts[ARCH] && !o->word_count) return EXIT_OK;
    if (o->described && o->word_count) {
        return complain(
            EXIT_USAGE,
            "give manifests or a problem's flags, not both; only --arch and --tile go with them");
    }
    if (o->word_count && !o->texts[ARCH] && !o->texts[TILE]) return read_manifests(o, manifest);
    fg_manifest *listed = NULL;
    int status = o->word_count ? read_manifests(o, &listed) : EXIT_OK;
    if (status == EXIT_OK) status = outcome_of(fg_manifest_create(manifest));
    if (status == EXIT_OK) status = add_combinations(o, listed, *manifest);
    fg_manifest_destroy(listed);
    return status;
}

static int run_with_features(options *o, int (*run)(options *o)) {
    o->problem.features |= o->trial.given_features;
    const int status = run(o);
    fflush(stdout);
    return status;
}

int for_each_problem(options *o, int (*run)(options *o)) {
    odometer m = {0}, second = {0};
    if (!o->word_count && !turn(&second, o)) {
        const int status = read_off(&m, o) ? run_with_features(o, run) : EXIT_USAGE;
        o->problem.arch = o->problem.family = NULL;
        return status;
    }
    fg_manifest *manifest;
    int worst = options_manifest(o, true, &manifest), failures = 0, count = 0;
    const bool listed = worst == EXIT_OK;
    for (const fg_problem *p; listed && (p = fg_manifest_problem(manifest, (uint64_t)count));
         count++) {
        o->problem = *p;
        const int status = run_with_features(o, run);
        failures += status != EXIT_OK;
        if (status > worst) worst = status;
    }
    fg_manifest_destroy(manifest);
    return failures && !o->json ? complain(worst, "%d of %d problems failed", failures, count)
                                : worst;
}
