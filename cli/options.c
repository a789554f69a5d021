#include "cli/options.h"

#include <errno.h>
#include <popt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/files.h"
#include "cli/output.h"

#define VALUE(name, flag, help, shown)                                                             \
    { name, 0, POPT_ARG_STRING, NULL, flag, help, shown }
#define SWITCH(name, flag, help)                                                                   \
    { name, 0, POPT_ARG_NONE, NULL, flag, help, NULL }

#define FEATURE_HELP                                                                               \
    "softcap, alibi, bias, window, chunk, mask, tree, sinks, dropout, bias_gradient"

static const struct {
    unsigned group;
    struct poptOption option;
} ALL_FLAGS[] = {
    {TAKES_PROBLEM, VALUE("arch", ARCH, "target (default: the GPU's, or sm_90a)", "sm_90a")},
    {TAKES_PROBLEM,
     VALUE("pass", PASS, "default: forward", "forward|backward|decode|append|merge")},
    {TAKES_PROBLEM, VALUE("dtype", DTYPE, "default: bf16", "bf16|fp16")},
    {TAKES_PROBLEM, VALUE("d", D, "head dim (default: 128)", "N")},
    {TAKES_PROBLEM, VALUE("dv", DV, "head dim of V (default: the same)", "N")},
    {TAKES_PROBLEM, SWITCH("causal", CAUSAL, "causal mask, aligned bottom-right")},
    {TAKES_PROBLEM, SWITCH("top-left", TOP_LEFT, "causal mask, aligned top-left")},
    {TAKES_PROBLEM, SWITCH("packed", PACKED, "variable-length batches")},
    {TAKES_PROBLEM, SWITCH("deterministic", DETERMINISTIC, "the same gradients on every run")},
    {TAKES_PROBLEM, SWITCH("kv-cache", KV_CACHE, "forward reads a KV cache, as decode does")},
    {TAKES_PROBLEM, VALUE("kv-dtype", KV_DTYPE, "of the cache (default: the dtype)", "e4m3")},
    {TAKES_PROBLEM,
     SWITCH("batch-invariant", BATCH_INVARIANT, "no request changes another's bits")},
    {TAKES_PROBLEM, VALUE("features", FEATURES, FEATURE_HELP, "A+B")},
    {TAKES_PROBLEM, VALUE("bias-dtype", BIAS_DTYPE, "default: the dtype", "fp32")},
    {TAKES_PROBLEM, VALUE("variant", VARIANT, "score and mask functions in Lua", "FILE")},
    {TAKES_PROBLEM, VALUE("family", FAMILY, "of kernels (default: the best)", "sm80|sm90")},
    {TAKES_PROBLEM, VALUE("shared-limit", SHARED_LIMIT, "on a block's shared memory", "BYTES")},
    {TAKES_PROBLEM, VALUE("tile", TILE, "queries x keys, and any other knobs", "MxN[,knob=V]")},
    {TAKES_PROBLEM, VALUE("batch", BATCH, "sequences", "N")},
    {TAKES_PROBLEM, VALUE("heads", HEADS, "query heads", "N")},
    {TAKES_PROBLEM, VALUE("kv-heads", KV_HEADS, "key heads (default: the same)", "N")},
    {TAKES_PROBLEM, VALUE("n", N, "queries in a sequence", "N")},
    {TAKES_PROBLEM, VALUE("nk", NK, "keys in a sequence (default: the same)", "N")},
    {TAKES_TRIAL, VALUE("scale", SCALE, "of the scores (default: 1/sqrt(d))", "X")},
    {TAKES_TRIAL, VALUE("seed", SEED, "of the inputs", "N")},
    {TAKES_TRIAL, VALUE("page-size", PAGE_SIZE, "of the KV cache (default: contiguous)", "N")},
    {TAKES_TRIAL, VALUE("softcap", SOFTCAP, "that feature, with this cap", "X")},
    {TAKES_TRIAL, VALUE("window", WINDOW, "that feature, with these bounds", "LEFT[,RIGHT]")},
    {TAKES_TRIAL, VALUE("chunk", CHUNK, "that feature, with this size", "N")},
    {TAKES_TRIAL, VALUE("dropout", DROPOUT, "that feature, at this rate", "X")},
    {TAKES_TRIAL, VALUE("set", SET, "a variant's parameters", "NAME=X[,...]")},
    {TAKES_DEVICE, VALUE("device", DEVICE, "CUDA device ordinal", "N")},
    {TAKES_PTX, SWITCH("ptx", PTX, "print the PTX, not the CUDA source")},
    {TAKES_TUNING, VALUE("budget", BUDGET, "start no more work after this long", "TIME")},
    {TAKES_TUNING, VALUE("timeout", TIMEOUT, "when a candidate counts as hung", "TIME")},
    {TAKES_TUNING, SWITCH("again", AGAIN, "ignore earlier runs' results")},
    {TAKES_TUNING, SWITCH("exhaustive", EXHAUSTIVE, "try the whole tiling space")},
    {TAKES_TUNING, VALUE("report", REPORT, "write an HTML page with plots", "FILE")},
    {TAKES_OUTPUT, {"output", 'o', POPT_ARG_STRING, NULL, OUTPUT, "where to write", "FILE"}},
    {TAKES_PACKING, VALUE("c-symbol", C_SYMBOL, "write C source that defines this array", "NAME")},
    {TAKES_PACKING, VALUE("gpu", GPU, "whose tuning records apply (default: any)", "NAME")},
    {TAKES_JSON, SWITCH("json", JSON, "print JSON")},
};
enum { FLAG_COUNT = sizeof ALL_FLAGS / sizeof ALL_FLAGS[0] };

typedef struct word {
    const char *text;
    int32_t value;
} word;

static const word PASSES[] = {{"forward", FG_PASS_FORWARD}, {"backward", FG_PASS_BACKWARD},
                              {"fwd", FG_PASS_FORWARD},     {"bwd", FG_PASS_BACKWARD},
                              {"decode", FG_PASS_DECODE},   {"append", FG_PASS_APPEND},
                              {"merge", FG_PASS_MERGE},     {NULL, 0}};
static const word DTYPES[] = {{"bf16", FG_DTYPE_BF16},   {"bfloat16", FG_DTYPE_BF16},
                              {"fp16", FG_DTYPE_F16},    {"f16", FG_DTYPE_F16},
                              {"float16", FG_DTYPE_F16}, {"half", FG_DTYPE_F16},
                              {"fp32", FG_DTYPE_F32},    {"fp8", FG_DTYPE_E4M3},
                              {"e4m3", FG_DTYPE_E4M3},   {NULL, 0}};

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

// Each of these returns what would have been allowed, or NULL if the text is.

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
    o->problem.variant = o->variant = read_whole(path, &size);
    o->problem.variant_name = path;
    return o->variant && strlen(o->variant) == size ? NULL : "a Lua file in UTF-8";
}

static const char *read_seconds(const char *text, double *seconds) {
    char *unit;
    *seconds = strtod(text, &unit);
    *seconds *= strcmp(unit, "h") == 0   ? 3600
                : strcmp(unit, "m") == 0 ? 60
                                         : !*unit || strcmp(unit, "s") == 0;
    return *seconds > 0 ? NULL : "a time such as 90, 90s, 5m or 1h";
}

static const char *apply(enum flag flag, const char *text, options *o) {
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
    case JSON: o->json = true; break;
    case BUDGET: return read_seconds(text, &o->tune.budget_seconds);
    case TIMEOUT: return read_seconds(text, &o->tune.candidate_seconds);
    case AGAIN: o->tune.again = 1; break;
    case EXHAUSTIVE: o->tune.exhaustive = 1; break;
    default: break;
    }
    return NULL;
}

static const char *name_of(int flag) {
    int i = 0;
    while (ALL_FLAGS[i].option.val != flag) i++;
    return ALL_FLAGS[i].option.longName;
}

static bool apply_or_complain(enum flag flag, const char *text, options *o) {
    const char *allowed = apply(flag, text, o);
    if (allowed)
        fprintf(stderr, "flashgen: --%s is '%s'; allowed: %s\n", name_of((int)flag), text, allowed);
    return !allowed;
}

// A tiling has commas of its own, and a path may.
static bool is_list(int flag) { return flag <= NK && flag != TILE && flag != VARIANT; }

static bool read_all(const command *c, poptContext context, options *o) {
    int flag;
    while ((flag = poptGetNextOpt(context)) > 0) {
        char *text = poptGetOptArg(context);
        if (text && o->texts[flag]) {
            fprintf(stderr, "flashgen: --%s is given twice\n", name_of(flag));
            free(text);
            return false;
        }
        o->texts[flag] = text;
        o->narrowed |= flag <= NK;
        if (text && (c->takes & TAKES_LISTS) && is_list(flag)) continue;
        if (!apply_or_complain((enum flag)flag, text ? text : "", o)) return false;
    }
    if (flag < -1) {
        fprintf(stderr, "flashgen: %s: %s; see `flashgen %s --help`\n", poptBadOption(context, 0),
                poptStrerror(flag), c->name);
        return false;
    }
    o->problem.features |= (o->texts[SOFTCAP] ? FG_SOFTCAP : 0U) |
                           (o->texts[WINDOW] ? FG_WINDOW : 0U) | (o->texts[CHUNK] ? FG_CHUNK : 0U) |
                           (o->texts[DROPOUT] ? FG_DROPOUT : 0U);
    if (!c->words && poptPeekArg(context)) {
        fprintf(stderr, "flashgen: unexpected argument '%s'; see `flashgen %s --help`\n",
                poptPeekArg(context), c->name);
        return false;
    }
    while (o->words && poptPeekArg(context))
        o->words[o->word_count++] = strdup(poptGetArg(context));
    return o->words;
}

bool options_parse(const command *c, int argc, const char **argv, options *o) {
    *o = (options){.problem = {.size = sizeof(fg_problem), .dtype = FG_DTYPE_BF16, .head_dim = 128},
                   .trial = {.size = sizeof(fg_trial_options)},
                   .tune = {.size = sizeof(fg_tune_options)},
                   .device = FG_CURRENT_DEVICE,
                   .words = calloc((size_t)argc, sizeof(char *))};
    struct poptOption table[FLAG_COUNT + 2] = {0};
    int count = 0;
    for (int i = 0; i < FLAG_COUNT; i++) {
        if (c->takes & ALL_FLAGS[i].group) table[count++] = ALL_FLAGS[i].option;
    }
    table[count] = (struct poptOption){.argInfo = POPT_ARG_INCLUDE_TABLE, .arg = poptHelpOptions};

    char name[64], usage[160];
    snprintf(name, sizeof name, "flashgen %s", c->name);
    snprintf(usage, sizeof usage, "%s%s[OPTION...]%s", c->words ? c->words : "",
             c->words ? " " : "",
             c->takes & TAKES_LISTS ? "\nValues may be lists, as in --d 64,128." : "");
    argv[0] = name;
    poptContext context = poptGetContext(NULL, argc, argv, table, 0);
    poptSetOtherOptionHelp(context, usage);
    const bool ok = read_all(c, context, o);
    poptFreeContext(context);
    argv[0] = c->name;
    return ok;
}

void options_release(options *o) {
    for (int flag = 0; flag < FLAG_END; flag++) free(o->texts[flag]);
    for (int i = 0; i < o->word_count; i++) free(o->words[i]);
    free(o->words);
    for (int i = 0; i < o->trial.binding_count; i++) free((char *)o->bindings[i].name);
    free(o->variant);
}

// Counts through the lists like an odometer. `at` is where each flag's current value begins.
static int add_combinations(options *o, fg_manifest *manifest) {
    size_t at[NK + 1] = {0};
    for (int turned = NK; turned > 0;) {
        char values[NK + 1][128];
        for (int flag = ARCH; flag <= NK; flag++) {
            if (!o->texts[flag] || !is_list(flag)) continue;
            const char *value = o->texts[flag] + at[flag];
            value += strspn(value, " ");
            snprintf(values[flag], sizeof values[flag], "%.*s", (int)strcspn(value, ","), value);
            if (!apply_or_complain((enum flag)flag, values[flag], o)) return EXIT_USAGE;
        }
        const fg_status status = fg_manifest_add(manifest, &o->problem);
        o->problem.arch = o->problem.family = NULL;
        if (status != FG_OK) return outcome_of(status);
        for (turned = NK; turned > 0; at[turned--] = 0) {
            const char *comma = o->texts[turned] && is_list(turned)
                                    ? strchr(o->texts[turned] + at[turned], ',')
                                    : NULL;
            if (!comma) continue;
            at[turned] = (size_t)(comma + 1 - o->texts[turned]);
            break;
        }
    }
    return EXIT_OK;
}

int options_manifest(options *o, bool required, fg_manifest **manifest) {
    *manifest = NULL;
    if (!required && !o->narrowed && !o->word_count) return EXIT_OK;
    if (o->narrowed && o->word_count) {
        fputs("flashgen: give manifests or a problem's flags, not both\n", stderr);
        return EXIT_USAGE;
    }
    int status = outcome_of(fg_manifest_create(manifest));
    for (int i = 0; status == EXIT_OK && i < o->word_count; i++) {
        size_t size;
        char *text = read_whole(o->words[i], &size);
        status =
            text ? outcome_of(fg_manifest_read(*manifest, text, size, o->words[i])) : EXIT_FAILED;
        free(text);
    }
    return status == EXIT_OK && !o->word_count ? add_combinations(o, *manifest) : status;
}
