#include "cli/options.h"

#include <popt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/files.h"
#include "cli/output.h"
#include "cli/values.h"

#define VALUE(name, flag, help, shown)                                                             \
    { name, 0, POPT_ARG_STRING, NULL, flag, help, shown }
#define SWITCH(name, flag, help)                                                                   \
    { name, 0, POPT_ARG_NONE, NULL, flag, help, NULL }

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
    {TAKES_TRIAL, VALUE("window", WINDOW, "that feature (default RIGHT: 0)", "LEFT[,RIGHT]")},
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

static const char *name_of(int flag) {
    int i = 0;
    while (ALL_FLAGS[i].option.val != flag) i++;
    return ALL_FLAGS[i].option.longName;
}

static bool apply_or_complain(enum flag flag, const char *text, options *o) {
    const char *allowed = read_value(flag, text, o);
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
    o->trial.given_features =
        (o->texts[SOFTCAP] ? FG_SOFTCAP : 0U) | (o->texts[WINDOW] ? FG_WINDOW : 0U) |
        (o->texts[CHUNK] ? FG_CHUNK : 0U) | (o->texts[DROPOUT] ? FG_DROPOUT : 0U);
    o->problem.features |= o->trial.given_features;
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
