#include "cli/values.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/files.h"

typedef struct word {
    const char *text;
    int32_t value;
} word;

static const word PASSES[] = {{"forward", FG_PASS_FORWARD}, {"backward", FG_PASS_BACKWARD},
                              {"fwd", FG_PASS_FORWARD},     {"bwd", FG_PASS_BACKWARD},
                              {"decode", FG_PASS_DECODE},   {"append", FG_PASS_APPEND},
                              {"merge", FG_PASS_MERGE},     {NULL, 0}};
static const word DTYPES[] = {{"bf16", FG_DTYPE_BF16},
                              {"bfloat16", FG_DTYPE_BF16},
                              {"fp16", FG_DTYPE_F16},
                              {"f16", FG_DTYPE_F16},
                              {"float16", FG_DTYPE_F16},
                              {"half", FG_DTYPE_F16},
                              {"fp32", FG_DTYPE_F32},
                              {"float32", FG_DTYPE_F32},
                              {"fp8", FG_DTYPE_E4M3},
                              {"e4m3", FG_DTYPE_E4M3},
                              {NULL, 0}};

static const word FEATURE_WORDS[] = {{"none", 0},
                                     {"softcap", FG_SOFTCAP},
                                     {"alibi", FG_ALIBI},
                                     {"bias", FG_BIAS},
                                     {"window", FG_WINDOW},
                                     {"chunk", FG_CHUNK},
                                     {"mask", FG_MASK},
                                     {"tree", FG_TREE},
                                     {"sinks", FG_SINKS},
                                     {"dropout", FG_DROPOUT},
                                     {"bias_gradient", FG_BIAS_GRADIENT},
                                     {"bias-gradient", FG_BIAS_GRADIENT},
                                     {NULL, 0}};

// Each of these returns what read_value does.

static const char *read_word(const char *text, const word *words, const char *allowed,
                             int32_t *value) {
    for (; words->text; words++) {
        *value = words->value;
        if (strcasecmp(text, words->text) == 0) return NULL;
    }
    return allowed;
}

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

static const char *read_features(const char *text, uint32_t *features) {
    for (*features = 0;; text++) {
        char name[32];
        int32_t bit;
        const int length = (int)strcspn(text, "+");
        snprintf(name, sizeof name, "%.*s", length, text);
        if (read_word(name, FEATURE_WORDS, "", &bit)) return FEATURE_HELP ", joined by +";
        *features |= (uint32_t)bit;
        text += length;
        if (!*text) return NULL;
    }
}

static const char *read_window(const char *text, fg_trial_options *trial) {
    char *end;
    trial->window_left = strtoll(text, &end, 10);
    if (end != text && *end == ',') text = end + 1, trial->window_right = strtoll(text, &end, 10);
    return end != text && !*end ? NULL : "LEFT or LEFT,RIGHT, where -1 is no bound";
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

const char *read_value(enum flag flag, const char *text, options *o) {
    fg_problem *p = &o->problem;
    switch (flag) {
    case ARCH: p->arch = text; break;
    case TILE: p->tiling = text; break;
    case PASS: return read_word(text, PASSES, "forward, backward, decode, append, merge", &p->pass);
    case DTYPE: return read_word(text, DTYPES, "bf16, fp16", &p->dtype);
    case D: return read_int(text, 1, &p->head_dim);
    case DV: return read_int(text, 1, &p->head_dim_v);
    case BATCH: return read_size(text, &p->batch);
    case HEADS: return read_size(text, &p->heads);
    case KV_HEADS: return read_size(text, &p->heads_kv);
    case N: return read_size(text, &p->len_q);
    case NK: return read_size(text, &p->len_k);
    case KV_CACHE: p->kv_cache = 1; break;
    case KV_DTYPE: return read_word(text, DTYPES, "e4m3, bf16, fp16", &p->kv_dtype);
    case BATCH_INVARIANT: p->batch_invariant = 1; break;
    case FEATURES: return read_features(text, &p->features);
    case BIAS_DTYPE: return read_word(text, DTYPES, "fp32, bf16, fp16", &p->bias_dtype);
    case VARIANT: return read_variant(text, o);
    case FAMILY: p->family = text; break;
    case SHARED_LIMIT: return read_int(text, 1, &p->shared_limit);
    case PAGE_SIZE: return read_size(text, &o->trial.page_size);
    case SOFTCAP: return read_real(text, &o->trial.softcap);
    case WINDOW: return read_window(text, &o->trial);
    case CHUNK: return read_size(text, &o->trial.chunk);
    case DROPOUT: return read_real(text, &o->trial.dropout);
    case SET: return read_bindings(text, o);
    case SCALE: o->trial.has_scale = 1; return read_real(text, &o->trial.scale);
    case SEED: return read_number(text, 0, INT64_MAX, (int64_t *)&o->trial.seed);
    case DEVICE: return read_int(text, 0, &o->device);
    case CAUSAL: p->causal = p->causal ? p->causal : FG_CAUSAL_BOTTOM_RIGHT; break;
    case TOP_LEFT: p->causal = FG_CAUSAL_TOP_LEFT; break;
    case PACKED: p->layout = FG_LAYOUT_PACKED; break;
    case DETERMINISTIC: p->deterministic = 1; break;
    case PTX: o->ptx = true; break;
    case WITH_RECORDS: o->with_records = true; break;
    case REQUIRE_GPU: o->require_gpu = true; break;
    case JSON: o->json = true; break;
    case BUDGET: return read_seconds(text, &o->tune.budget_seconds);
    case TIMEOUT: return read_seconds(text, &o->tune.candidate_seconds);
    case AGAIN: o->tune.again = 1; break;
    case EXHAUSTIVE: o->tune.exhaustive = 1; break;
    default: break;
    }
    return NULL;
}
