#include "runtime/problem/spelling.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "runtime/os/text.h"

static const char *dtype_name(const fg_request *r) {
    return r->dtype == FG_DTYPE_F16 ? "fp16" : "bf16";
}

// A byte order mark and the kind of line ends make no difference.
static fg_status hash_variant(const char *text, uint64_t *hash) {
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3;
    char *plain = malloc(strlen(text) + 1);
    if (!plain) return FG_OUT_OF_MEMORY();
    size_t size = 0;
    for (; *text; text++) {
        if (*text == '\r' && text[1] == '\n') continue;
        plain[size++] = (char)(*text == '\r' ? '\n' : *text);
    }
    *hash = XXH3_64bits(plain, size);
    free(plain);
    return FG_OK;
}

#define ADD(...) snprintf(r->spec + strlen(r->spec), FG_SPEC_BYTES - strlen(r->spec), __VA_ARGS__)

fg_status fg_request_name(fg_request *r) {
    *r->spec = '\0';
    ADD("%s-%s-d%d", FG_PASS_NAMES[r->pass], dtype_name(r), r->d_qk);
    if (r->d_v != r->d_qk) ADD("v%d", r->d_v);
    if (r->causal) ADD("-causal");
    if (r->packed) ADD("-packed");
    if (r->deterministic) ADD("-deterministic");
    if (r->cached && r->pass == FG_PASS_FORWARD) ADD("-cache");
    if (r->fp8) ADD("-e4m3");
    if (r->invariant) ADD("-invariant");
    for (int bit = 0; bit < FG_FEATURES; bit++) {
        if (r->features >> bit & 1)
            ADD("-%s%s", FG_FEATURE_NAMES[bit], 1 << bit == FG_BIAS && r->wide_bias ? "32" : "");
    }
    if (r->variant) {
        uint64_t hash;
        FG_TRY(hash_variant(r->variant, &hash));
        ADD("-%016" PRIx64, hash);
    }
    if (r->force_sm80) ADD("-sm80");
    if (r->shared_limit) ADD("-shared%d", r->shared_limit);
    return FG_OK;
}

typedef struct speller {
    FILE *to;
    bool lua;
} speller;

static void put_key(speller s, const char *key) {
    fputs(s.lua ? " " : " --", s.to);
    for (; *key; key++) fputc(!s.lua && *key == '_' ? '-' : *key, s.to);
}

static void put_switch(speller s, const char *key, bool on) {
    if (!on) return;
    put_key(s, key);
    if (s.lua) fputs(" = true,", s.to);
}

static void put_number(speller s, const char *key, int64_t value) {
    if (!value) return;
    put_key(s, key);
    fprintf(s.to, s.lua ? " = %" PRId64 "," : " %" PRId64, value);
}

static void put_text(speller s, const char *key, const char *text) {
    if (!text || !*text) return;
    put_key(s, key);
    fputs(s.lua ? " = '" : " ", s.to);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        fprintf(s.to, s.lua && (*c < ' ' || *c == '\'' || *c == '\\') ? "\\%03d" : "%c", *c);
    if (s.lua) fputs("',", s.to);
}

static void put_request(speller s, const fg_request *r) {
    char features[FG_SPEC_BYTES] = "", *end = features;
    for (int bit = 0; bit < FG_FEATURES; bit++) {
        if (r->features >> bit & 1)
            end = stpcpy(stpcpy(end, *features ? "+" : ""), FG_FEATURE_NAMES[bit]);
    }
    put_text(s, "arch", r->arch);
    put_text(s, "pass", FG_PASS_NAMES[r->pass]);
    put_text(s, "dtype", dtype_name(r));
    put_number(s, "d", r->d_qk);
    put_number(s, "dv", r->d_v);
    put_switch(s, "causal", r->causal);
    put_switch(s, "packed", r->packed);
    put_switch(s, "deterministic", r->deterministic);
    put_switch(s, "kv_cache", r->cached && r->pass == FG_PASS_FORWARD);
    put_text(s, "kv_dtype", r->fp8 ? "e4m3" : NULL);
    put_switch(s, "batch_invariant", r->invariant);
    put_text(s, "features", features);
    put_text(s, "bias_dtype", r->wide_bias ? "fp32" : NULL);
    if (r->variant) put_text(s, "variant", s.lua ? r->variant : r->variant_name);
    if (r->variant && s.lua && strcmp(r->variant_name, "variant") != 0 &&
        !fg_find_unprintable(r->variant_name))
        put_text(s, "variant_name", r->variant_name);
    put_text(s, "family", r->force_sm80 ? "sm80" : NULL);
    put_number(s, "shared_limit", r->shared_limit);
    put_text(s, "tile", r->tiling);
    if (!s.lua) return;
    put_number(s, "batch", r->shape.batch);
    put_number(s, "heads", r->shape.heads);
    put_number(s, "kv_heads", r->shape.heads_kv);
    put_number(s, "n", r->shape.len_q);
    put_number(s, "nk", r->shape.len_k);
}

char *fg_request_spell(const fg_request *request, bool lua) {
    char *text = NULL;
    size_t size;
    FILE *to = open_memstream(&text, &size);
    if (!to) return NULL;
    fputs(lua ? "kernels {" : "flashgen pack -o FILE", to);
    put_request((speller){to, lua}, request);
    if (lua) fputs(" }", to);
    const bool failed = ferror(to);
    if (fclose(to) == 0 && !failed) return text;
    free(text);
    return NULL;
}
