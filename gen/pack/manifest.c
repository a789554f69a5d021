#include "gen/pack/manifest.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gen/lua/generate.h"
#include "gen/lua/script.h"
#include "gen/pack/manifest_text.h"

fg_status fg_manifest_create(fg_manifest **manifest) {
    FG_REQUIRE(manifest);
    *manifest = calloc(1, sizeof **manifest);
    return *manifest ? FG_OK : FG_OUT_OF_MEMORY();
}

static void shorten(fg_manifest *manifest, size_t count) {
    while (manifest->count > count) free(manifest->items[--manifest->count].problem);
}

void fg_manifest_destroy(fg_manifest *manifest) {
    if (!manifest) return;
    shorten(manifest, 0);
    free(manifest->items);
    free(manifest);
}

// A problem without an architecture may yet be tuned or packed for either family of kernels.
static fg_status check_texts(fg_request request) {
    char tiling[FG_TILING_BYTES], on_hopper[1024];
    if (!*request.tiling && !request.variant) return FG_OK;
    const fg_status status = fg_complete_tiling(&request, tiling);
    if (status != FG_ERROR_INVALID || !*request.tiling || *request.arch || request.needs_sm90 ||
        request.force_sm80) {
        return status;
    }
    snprintf(on_hopper, sizeof on_hopper, "%s", fg_last_error());
    snprintf(request.arch, sizeof request.arch, "sm_80");
    const fg_status elsewhere = fg_complete_tiling(&request, tiling);
    if (elsewhere != FG_ERROR_INVALID || strcmp(on_hopper, fg_last_error()) == 0) return elsewhere;
    return FG_FAIL(elsewhere, "%s. On GPUs other than Hopper, %s", on_hopper, fg_last_error());
}

fg_status fg_manifest_add(fg_manifest *manifest, const fg_problem *problem) {
    FG_REQUIRE(manifest);
    if (manifest->count == manifest->room) {
        fg_manifest_item *items =
            reallocarray(manifest->items, 2 * manifest->room + 16, sizeof *items);
        if (!items) return FG_OUT_OF_MEMORY();
        manifest->items = items;
        manifest->room = 2 * manifest->room + 16;
    }
    fg_manifest_item *item = &manifest->items[manifest->count];
    FG_TRY(fg_problem_copy(problem, &item->problem));
    fg_status status = fg_request_from(item->problem, &item->request);
    if (status == FG_OK) status = check_texts(item->request);
    if (status == FG_OK) manifest->count++;
    if (status != FG_OK) free(item->problem);
    return status;
}

const fg_problem *fg_manifest_problem(const fg_manifest *manifest, uint64_t index) {
    return manifest && index < manifest->count ? manifest->items[index].problem : NULL;
}

typedef struct named_text {
    char *text;
    const char *name;
} named_text;

static int push_text(const fg_lua *lua, lua_State *state, const void *data) {
    const named_text *t = data;
    lua->lua_pushstring(state, t->text);
    lua->lua_pushstring(state, t->name);
    return 2;
}

static int32_t number(json_t *entry, const char *key, int32_t otherwise) {
    json_t *value = json_object_get(entry, key);
    return value ? (int32_t)json_integer_value(value) : otherwise;
}

static fg_problem problem_of(json_t *entry) {
    return (fg_problem){.size = sizeof(fg_problem),
                        .pass = number(entry, "pass", FG_PASS_FORWARD),
                        .dtype = number(entry, "dtype", FG_DTYPE_BF16),
                        .layout = number(entry, "packed", 0) ? FG_LAYOUT_PACKED : FG_LAYOUT_DENSE,
                        .causal = number(entry, "top_left", 0) ? FG_CAUSAL_TOP_LEFT
                                                               : number(entry, "causal", 0),
                        .deterministic = number(entry, "deterministic", 0),
                        .head_dim = number(entry, "d", 128),
                        .head_dim_v = number(entry, "dv", 0),
                        .batch = number(entry, "batch", 0),
                        .heads = number(entry, "heads", 0),
                        .heads_kv = number(entry, "kv_heads", 0),
                        .len_q = number(entry, "n", 0),
                        .len_k = number(entry, "nk", 0),
                        .tiling = json_string_value(json_object_get(entry, "tile")),
                        .arch = json_string_value(json_object_get(entry, "arch")),
                        .kv_cache = number(entry, "kv_cache", 0),
                        .kv_dtype = number(entry, "kv_dtype", 0),
                        .batch_invariant = number(entry, "batch_invariant", 0),
                        .features = (uint32_t)number(entry, "features", 0),
                        .bias_dtype = number(entry, "bias_dtype", 0),
                        .shared_limit = number(entry, "shared_limit", 0),
                        .family = json_string_value(json_object_get(entry, "family")),
                        .variant = json_string_value(json_object_get(entry, "variant")),
                        .variant_name = json_string_value(json_object_get(entry, "variant_name"))};
}

fg_status fg_manifest_read(fg_manifest *manifest, const char *text, uint64_t size,
                           const char *name) {
    FG_REQUIRE(manifest);
    FG_REQUIRE(text);
    named_text input = {.name = name ? name : "manifest"};
    char *results[2];
    FG_TRY(fg_manifest_clean(text, size, input.name, &input.text));
    const fg_status called = fg_script_call("manifest", push_text, &input, results);
    free(input.text);
    FG_TRY(called);
    json_error_t error;
    json_t *entries = json_loads(results[0], 0, &error);
    free(results[0]);
    if (!entries && json_error_code(&error) == json_error_invalid_utf8)
        return FG_FAIL(FG_ERROR_INVALID, "%s: one of its strings is not UTF-8", input.name);

    const size_t before = manifest->count;
    fg_status status = entries ? FG_OK : FG_OUT_OF_MEMORY();
    for (size_t i = 0; status == FG_OK && i < json_array_size(entries); i++) {
        const fg_problem problem = problem_of(json_array_get(entries, i));
        status = fg_manifest_add(manifest, &problem);
        if (status == FG_OK) continue;
        fg_set_error("%s:%d: %s", input.name, number(json_array_get(entries, i), "line", 1),
                     fg_last_error());
        shorten(manifest, before);
    }
    json_decref(entries);
    return status;
}
