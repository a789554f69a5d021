#include "cli/values.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cli/files.h"
#include "cli/output.h"

// Each of these returns what would have been allowed, or NULL if the text is. It is empty if the
// mistake has been reported.

static const char *read_number(const char *text, int64_t least, int64_t most, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (end != text && !*end && !errno && *value >= least && *value <= most) return NULL;
    return least > 0 ? "a positive whole number below 2^31" : "a whole number, 0 or more";
}

static const char *read_size(const char *text, int64_t *value) {
    return read_number(text, 1, INT32_MAX, value);
}

static const char *read_int(const char *text, int64_t least, int32_t *value) {
    int64_t wide;
    const char *allowed = read_number(text, least, INT32_MAX, &wide);
    *value = (int32_t)wide;
    return allowed;
}

static const char *read_real(const char *text, double *value) {
    char *end;
    *value = strtod(text, &end);
    return end != text && !*end ? NULL : "a number";
}

static const char *read_window(const char *text, options *o) {
    char *end;
    o->trial.given_features |= FG_WINDOW;
    o->values.window_left = strtoll(text, &end, 10);
    if (end != text && *end == ',')
        text = end + 1, o->values.window_right = strtoll(text, &end, 10);
    return end != text && !*end ? NULL : "LEFT or LEFT,RIGHT, where -1 is no bound";
}

// A feature's value, which also turns the feature on.
static const char *read_argument(json_t *row, const char *text, options *o) {
    void *field = (char *)&o->values + (size_t)number_of(row, "offset");
    const char *kind = text_of(row, "kind");
    o->trial.given_features |= (uint32_t)number_of(row, "feature");
    if (strcmp(kind, "real") == 0) return read_real(text, field);
    if (strcmp(kind, "length") == 0) return read_size(text, field);
    return read_number(text, -1, INT32_MAX, field) ? "a whole number, where -1 is no bound" : NULL;
}

static const char *read_field(json_t *row, const char *text, options *o) {
    return fg_problem_set(&o->problem, text_of(row, "name"), text) == FG_OK
               ? NULL
               : text_of(row, "allowed");
}

static const char *read_bindings(const char *text, options *o) {
    o->trial.bindings = o->bindings;
    for (char *end;; text = end + 1) {
        const size_t length = strcspn(text, "=,");
        if (!length || text[length] != '=' ||
            o->trial.binding_count == sizeof o->bindings / sizeof o->bindings[0])
            break;
        fg_binding *b = &o->bindings[o->trial.binding_count++];
        *b = (fg_binding){.size = sizeof *b,
                          .name = strndup(text, length),
                          .value = strtod(text + length + 1, &end)};
        if (end == text + length + 1 || (*end && *end != ',')) break;
        if (!*end) return NULL;
    }
    return "NAME=NUMBER, or several split by commas";
}

static const char *read_variant(const char *path, options *o) {
    size_t size;
    free(o->variant);
    if (read_whole(path, &VARIANT_FILE, &o->variant, &size) != EXIT_OK) return "";
    o->problem.variant = o->variant;
    o->problem.variant_name = path;
    return strlen(o->variant) == size ? NULL : "a Lua file in UTF-8";
}

static const char *read_seconds(const char *text, double *seconds) {
    char *unit;
    *seconds = strtod(text, &unit);
    *seconds *= strcmp(unit, "h") == 0   ? 3600
                : strcmp(unit, "m") == 0 ? 60
                                         : !*unit || strcmp(unit, "s") == 0;
    return *seconds > 0 ? NULL : "a time such as 90, 90s, 5m or 1h";
}

static const char *read_value(const flag *f, const char *text, options *o) {
    if (f->option.val == VARIANT) return read_variant(text, o);
    if (f->row) return (f->group == TAKES_PROBLEM ? read_field : read_argument)(f->row, text, o);
    switch (f->option.val) {
    case WINDOW: return read_window(text, o);
    case SET: return read_bindings(text, o);
    case SCALE: o->trial.has_scale = 1; return read_real(text, &o->trial.scale);
    case SEED: return read_number(text, 0, INT64_MAX, (int64_t *)&o->trial.seed);
    case DEVICE: return read_int(text, 0, &o->device);
    case PTX: o->format = FG_EMIT_PTX; break;
    case LAUNCHES: o->format = FG_EMIT_LAUNCHES; break;
    case WITH_RECORDS: o->with_records = true; break;
    case REQUIRE_GPU: o->require_gpu = true; break;
    case JSON: o->json = true; break;
    case BUDGET: return read_seconds(text, &o->tune.budget_seconds);
    case TIMEOUT: return read_seconds(text, &o->tune.candidate_seconds);
    case AGAIN: o->tune.again = 1; break;
    case EXHAUSTIVE: o->tune.exhaustive = 1; break;
    case DRY_RUN: o->tune.dry_run = 1; break;
    default: break;
    }
    return NULL;
}

bool apply_or_complain(const flag *f, const char *text, options *o) {
    const char *allowed = read_value(f, text, o);
    if (allowed && *allowed)
        complain(EXIT_USAGE, "--%s is '%s'; allowed: %s", f->option.longName, text, allowed);
    return !allowed;
}
