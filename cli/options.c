#include "cli/options.h"

#include <errno.h>
#include <popt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum flag {
    ARCH = 1,
    PASS,
    DTYPE,
    D,
    DV,
    CAUSAL,
    TOP_LEFT,
    PACKED,
    DETERMINISTIC,
    TILE,
    BATCH,
    HEADS,
    KV_HEADS,
    N,
    NK,
    SCALE,
    SEED,
    DEVICE,
    PTX,
    JSON
};

#define VALUE(name, flag, help, shown)                                                             \
    { name, 0, POPT_ARG_STRING, NULL, flag, help, shown }
#define SWITCH(name, flag, help)                                                                   \
    { name, 0, POPT_ARG_NONE, NULL, flag, help, NULL }

static const struct {
    unsigned group;
    struct poptOption option;
} ALL_FLAGS[] = {
    {TAKES_PROBLEM, VALUE("arch", ARCH, "target (default: the GPU's, or sm_90a)", "sm_90a")},
    {TAKES_PROBLEM, VALUE("pass", PASS, "default: forward", "forward|backward")},
    {TAKES_PROBLEM, VALUE("dtype", DTYPE, "default: bf16", "bf16|fp16")},
    {TAKES_PROBLEM, VALUE("d", D, "head dim (default: 128)", "N")},
    {TAKES_PROBLEM, VALUE("dv", DV, "head dim of V (default: the same)", "N")},
    {TAKES_PROBLEM, SWITCH("causal", CAUSAL, "causal mask, aligned bottom-right")},
    {TAKES_PROBLEM, SWITCH("top-left", TOP_LEFT, "causal mask, aligned top-left")},
    {TAKES_PROBLEM, SWITCH("packed", PACKED, "variable-length batches")},
    {TAKES_PROBLEM, SWITCH("deterministic", DETERMINISTIC, "the same gradients on every run")},
    {TAKES_PROBLEM, VALUE("tile", TILE, "queries x keys, and any other knobs", "MxN[,knob=V]")},
    {TAKES_PROBLEM, VALUE("batch", BATCH, "sequences", "N")},
    {TAKES_PROBLEM, VALUE("heads", HEADS, "query heads", "N")},
    {TAKES_PROBLEM, VALUE("kv-heads", KV_HEADS, "key heads (default: the same)", "N")},
    {TAKES_PROBLEM, VALUE("n", N, "queries in a sequence", "N")},
    {TAKES_PROBLEM, VALUE("nk", NK, "keys in a sequence (default: the same)", "N")},
    {TAKES_TRIAL, VALUE("scale", SCALE, "of the scores (default: 1/sqrt(d))", "X")},
    {TAKES_TRIAL, VALUE("seed", SEED, "of the inputs", "N")},
    {TAKES_DEVICE, VALUE("device", DEVICE, "CUDA device ordinal", "N")},
    {TAKES_PTX, SWITCH("ptx", PTX, "print the PTX, not the CUDA source")},
    {TAKES_JSON, SWITCH("json", JSON, "print JSON")},
};
enum { FLAG_COUNT = sizeof ALL_FLAGS / sizeof ALL_FLAGS[0] };

typedef struct word {
    const char *text;
    int32_t value;
} word;

static const word PASSES[] = {{"forward", FG_PASS_FORWARD},
                              {"backward", FG_PASS_BACKWARD},
                              {"fwd", FG_PASS_FORWARD},
                              {"bwd", FG_PASS_BACKWARD},
                              {NULL, 0}};
static const word DTYPES[] = {{"bf16", FG_DTYPE_BF16},   {"bfloat16", FG_DTYPE_BF16},
                              {"fp16", FG_DTYPE_F16},    {"f16", FG_DTYPE_F16},
                              {"float16", FG_DTYPE_F16}, {"half", FG_DTYPE_F16},
                              {"fp32", FG_DTYPE_F32},    {"fp8", FG_DTYPE_E4M3},
                              {"e4m3", FG_DTYPE_E4M3},   {NULL, 0}};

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

static const char *read_scale(const char *text, fg_trial_options *trial) {
    char *end;
    trial->has_scale = 1;
    trial->scale = strtod(text, &end);
    return end != text && !*end ? NULL : "a number";
}

static const char *keep_text(const char *text, char **kept) {
    free(*kept);
    *kept = strdup(text);
    return *kept ? NULL : "what fits in memory";
}

static const char *apply(enum flag flag, const char *text, options *o) {
    fg_problem *p = &o->problem;
    switch (flag) {
    case ARCH: return keep_text(text, &o->arch);
    case TILE: return keep_text(text, &o->tiling);
    case PASS: return read_word(text, PASSES, "forward, backward", &p->pass);
    case DTYPE: return read_word(text, DTYPES, "bf16, fp16", &p->dtype);
    case D: return read_int(text, 1, &p->head_dim);
    case DV: return read_int(text, 1, &p->head_dim_v);
    case BATCH: return read_size(text, &p->batch);
    case HEADS: return read_size(text, &p->heads);
    case KV_HEADS: return read_size(text, &p->heads_kv);
    case N: return read_size(text, &p->len_q);
    case NK: return read_size(text, &p->len_k);
    case SCALE: return read_scale(text, &o->trial);
    case SEED: return read_number(text, 0, INT64_MAX, (int64_t *)&o->trial.seed);
    case DEVICE: return read_int(text, 0, &o->device);
    case CAUSAL: p->causal = p->causal ? p->causal : FG_CAUSAL_BOTTOM_RIGHT; break;
    case TOP_LEFT: p->causal = FG_CAUSAL_TOP_LEFT; break;
    case PACKED: p->layout = FG_LAYOUT_PACKED; break;
    case DETERMINISTIC: p->deterministic = 1; break;
    case PTX: o->ptx = true; break;
    case JSON: o->json = true; break;
    }
    return NULL;
}

static const char *name_of(int flag) {
    int i = 0;
    while (ALL_FLAGS[i].option.val != flag) i++;
    return ALL_FLAGS[i].option.longName;
}

static bool read_all(const command *c, poptContext context, options *o) {
    int flag;
    while ((flag = poptGetNextOpt(context)) > 0) {
        char *text = poptGetOptArg(context);
        const char *allowed = apply((enum flag)flag, text ? text : "", o);
        if (allowed)
            fprintf(stderr, "flashgen: --%s is '%s'; allowed: %s\n", name_of(flag), text, allowed);
        free(text);
        if (allowed) return false;
    }
    if (flag < -1) {
        fprintf(stderr, "flashgen: %s: %s; see `flashgen %s --help`\n", poptBadOption(context, 0),
                poptStrerror(flag), c->name);
        return false;
    }
    if ((c->takes & TAKES_ACTION) && poptPeekArg(context))
        keep_text(poptGetArg(context), &o->action);
    if (poptPeekArg(context)) {
        fprintf(stderr, "flashgen: unexpected argument '%s'; see `flashgen %s --help`\n",
                poptPeekArg(context), c->name);
        return false;
    }
    return true;
}

bool options_parse(const command *c, int argc, const char **argv, options *o) {
    *o = (options){.problem = {.size = sizeof(fg_problem), .dtype = FG_DTYPE_BF16, .head_dim = 128},
                   .trial = {.size = sizeof(fg_trial_options)},
                   .device = FG_CURRENT_DEVICE};
    struct poptOption table[FLAG_COUNT + 2] = {0};
    int count = 0;
    for (int i = 0; i < FLAG_COUNT; i++) {
        if (c->takes & ALL_FLAGS[i].group) table[count++] = ALL_FLAGS[i].option;
    }
    table[count] = (struct poptOption){.argInfo = POPT_ARG_INCLUDE_TABLE, .arg = poptHelpOptions};

    char name[64];
    snprintf(name, sizeof name, "flashgen %s", c->name);
    argv[0] = name;
    poptContext context = poptGetContext(NULL, argc, argv, table, 0);
    if (c->takes & TAKES_ACTION) poptSetOtherOptionHelp(context, "[list|clear|dir] [OPTION...]");
    const bool ok = read_all(c, context, o);
    poptFreeContext(context);
    argv[0] = c->name;
    o->problem.tiling = o->tiling;
    o->problem.arch = o->arch;
    return ok;
}

void options_release(options *o) {
    free(o->action);
    free(o->tiling);
    free(o->arch);
}
