#include "cli/options.h"

#include <popt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
    {TAKES_CLEARING, SWITCH("records", WITH_RECORDS, "clear the tuning records and trials too")},
    {TAKES_HEALTH, SWITCH("require-gpu", REQUIRE_GPU, "fail unless kernels run on a GPU")},
    {TAKES_JSON, SWITCH("json", JSON, "print JSON")},
};
enum { FLAG_COUNT = sizeof ALL_FLAGS / sizeof ALL_FLAGS[0] };

static const char *name_of(int flag) {
    int i = 0;
    while (ALL_FLAGS[i].option.val != flag) i++;
    return ALL_FLAGS[i].option.longName;
}

const struct poptOption *flag_of(unsigned takes, int index) {
    for (int i = 0; i < FLAG_COUNT; i++) {
        if ((takes & ALL_FLAGS[i].group) && index-- == 0) return &ALL_FLAGS[i].option;
    }
    return NULL;
}

bool apply_or_complain(enum flag flag, const char *text, options *o) {
    const char *allowed = read_value(flag, text, o);
    if (allowed && *allowed)
        complain(EXIT_USAGE, "--%s is '%s'; allowed: %s", name_of((int)flag), text, allowed);
    return !allowed;
}

// A tiling has commas of its own, and a path may.
bool is_list(int flag) { return flag <= NK && flag != TILE && flag != VARIANT; }

static bool read_all(const command *c, poptContext context, options *o) {
    int flag;
    while ((flag = poptGetNextOpt(context)) > 0) {
        char *text = poptGetOptArg(context);
        if (text && o->texts[flag]) {
            complain(EXIT_USAGE, "--%s is given twice", name_of(flag));
            free(text);
            return false;
        }
        o->texts[flag] = text;
        o->narrowed |= flag <= NK && flag != ARCH;
        if (text && (c->takes & TAKES_LISTS) && is_list(flag)) continue;
        if (!apply_or_complain((enum flag)flag, text ? text : "", o)) return false;
    }
    if (flag < -1) {
        complain(EXIT_USAGE, "%s: %s; see `flashgen %s --help`", poptBadOption(context, 0),
                 poptStrerror(flag), c->name);
        return false;
    }
    o->trial.given_features =
        (o->texts[SOFTCAP] ? FG_SOFTCAP : 0U) | (o->texts[WINDOW] ? FG_WINDOW : 0U) |
        (o->texts[CHUNK] ? FG_CHUNK : 0U) | (o->texts[DROPOUT] ? FG_DROPOUT : 0U);
    if (!c->words && poptPeekArg(context)) {
        complain(EXIT_USAGE, "unexpected argument '%s'; see `flashgen %s --help`",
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
    for (; flag_of(c->takes, count); count++) table[count] = *flag_of(c->takes, count);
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
