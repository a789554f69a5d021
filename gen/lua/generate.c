#include "gen/lua/generate.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define SET(kind, name, value)                                                                     \
    (lua->lua_push##kind(state, value), lua->lua_setfield(state, -2, name))

int fg_push_request(const fg_lua *lua, lua_State *state, const void *data) {
    const fg_request *request = data;
    lua->lua_createtable(state, 0, 0);
    SET(string, "name", request->spec);
    SET(string, "arch", fg_request_arch(request));
    SET(integer, "capability", fg_request_capability(request));
    SET(string, "pass", FG_PASS_NAMES[request->pass]);
    SET(string, "dtype", request->dtype == FG_DTYPE_F16 ? "f16" : "bf16");
    SET(string, "cache_dtype",
        request->fp8                     ? "e4m3"
        : request->dtype == FG_DTYPE_F16 ? "f16"
                                         : "bf16");
    SET(integer, "d_qk", request->d_qk);
    SET(integer, "d_v", request->d_v);
    SET(boolean, "causal", request->causal);
    SET(boolean, "packed", request->packed);
    SET(boolean, "deterministic", request->deterministic);
    SET(boolean, "cached", request->cached);
    SET(boolean, "fp8", request->fp8);
    SET(boolean, "invariant", request->invariant);
    SET(boolean, "wide_bias", request->wide_bias);
    SET(boolean, "force_sm80", request->force_sm80);
    SET(integer, "shared_limit", request->shared_limit);
    SET(string, "variant_text", request->variant);
    SET(string, "variant_name", request->variant_name);
    lua->lua_createtable(state, 0, 0);
    for (int bit = 0; bit < FG_FEATURES; bit++)
        SET(boolean, FG_FEATURE_NAMES[bit], (int)(request->features >> bit & 1));
    lua->lua_setfield(state, -2, "features");

    // A batch-invariant kernel is the same for every shape.
    const fg_bucket bucket =
        request->invariant ? (fg_bucket){8192, 8192, 1048576, 8} : request->bucket;
    lua->lua_createtable(state, 0, 0);
    SET(integer, "len_q", bucket.len_q);
    SET(integer, "len_k", bucket.len_k);
    SET(integer, "rows", bucket.rows);
    SET(integer, "group", bucket.group);

    lua->lua_pushstring(state, request->tiling);
    return 3;
}

static fg_status call(const char *function, const fg_request *request, char *results[2]) {
    const fg_status status = fg_script_call(function, fg_push_request, request, results);
    if (status == FG_ERROR_COMPILE)
        fg_set_error("generating %s failed: %s", request->spec, fg_last_error());
    return status;
}

fg_status fg_generate(const fg_request *request, fg_generated *generated) {
    char *results[2];
    FG_TRY(call("kernel", request, results));
    *generated = (fg_generated){results[0], results[1]};
    return FG_OK;
}

void fg_generated_release(fg_generated *generated) {
    free(generated->source);
    free(generated->descriptor);
    *generated = (fg_generated){0};
}

fg_status fg_complete_tiling(const fg_request *request, char tiling[FG_TILING_BYTES]) {
    char *results[2];
    FG_TRY(call("tiling", request, results));
    snprintf(tiling, FG_TILING_BYTES, "%s", results[0]);
    free(results[0]);
    return FG_OK;
}

fg_status fg_tiling_space(const fg_request *request, char **lines) {
    char *results[2];
    FG_TRY(call("space", request, results));
    *lines = results[0];
    return FG_OK;
}

fg_status fg_tiling_digest(const fg_request *request, const char *tiling,
                           char digest[FG_DIGEST_BYTES]) {
    fg_request tiled = *request;
    fg_generated generated;
    snprintf(tiled.tiling, sizeof tiled.tiling, "%s", tiling);
    FG_TRY(fg_generate(&tiled, &generated));
    size_t kept = 0;
    for (const char *at = generated.source; *at; at++) {
        if (strncmp(at, "//", 2) == 0 || strncmp(at, "#line ", 6) == 0)
            at += strcspn(at, "\n") - 1;
        else if (*at != ' ' && *at != '\n')
            generated.source[kept++] = *at;
    }
    snprintf(digest, FG_DIGEST_BYTES, "%016" PRIx64, (uint64_t)XXH3_64bits(generated.source, kept));
    fg_generated_release(&generated);
    return FG_OK;
}
