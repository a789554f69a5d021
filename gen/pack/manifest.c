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
    if (status != FG_ERROR_INVALID || !*request.tiling || *request.arch || request.family) {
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

// read_word(key, word) gives the number that the word means for that key, or nil.
static int read_word(lua_State *state) {
    const fg_lua *lua;
    if (fg_lua_get(&lua) != FG_OK) return 0;
    size_t size;
    const fg_field *field = fg_field_named(lua->luaL_checklstring(state, 1, NULL));
    const char *word = lua->luaL_checklstring(state, 2, &size);
    const int64_t value = field && strlen(word) == size ? fg_field_parse(field, word) : -1;
    lua->lua_pushinteger(state, value);
    return value >= 0;
}

// The arguments of manifest.lua's read.
static int push_text(const fg_lua *lua, lua_State *state, const void *data) {
    static const char *const KINDS[] = {
        [FG_FIELD_SWITCH] = "switch", [FG_FIELD_SIZE] = "size",       [FG_FIELD_PASS] = "word",
        [FG_FIELD_DTYPE] = "word",    [FG_FIELD_FEATURES] = "words",  [FG_FIELD_TEXT] = "text",
        [FG_FIELD_FAMILY] = "text",   [FG_FIELD_VARIANT] = "variant", [FG_FIELD_LABEL] = "label"};
    const named_text *t = data;
    lua->lua_pushstring(state, t->text);
    lua->lua_pushstring(state, t->name);
    lua->lua_createtable(state, 0, 0);
    for (const fg_field *f = FG_FIELDS; f->key; f++) {
        lua->lua_createtable(state, 0, 0);
        FG_LUA_SET(string, "name", f->key);
        FG_LUA_SET(string, "kind", KINDS[f->kind]);
        FG_LUA_SET(string, "allowed", fg_field_allowed(f).text);
        lua->lua_rawseti(state, -2, f - FG_FIELDS + 1);
    }
    lua->lua_pushcclosure(state, read_word, 0);
    return 4;
}

static fg_problem problem_of(json_t *entry) {
    fg_problem problem = fg_problem_initial();
    for (const fg_field *f = FG_FIELDS; f->key; f++) {
        const json_t *value = json_object_get(entry, f->key);
        if (value && fg_field_is_text(f)) *fg_field_text(f, &problem) = json_string_value(value);
        if (value && !fg_field_is_text(f)) fg_field_put(f, &problem, json_integer_value(value));
    }
    return problem;
}

// A planned kernel is taken back if one of the problems from `first` on has it too.
static fg_status add_entry(fg_manifest *manifest, json_t *entry, size_t first) {
    const fg_problem problem = problem_of(entry);
    FG_TRY(fg_manifest_add(manifest, &problem));
    const fg_request *added = &manifest->items[manifest->count - 1].request;
    for (size_t i = first; json_object_get(entry, "planned") && i + 1 < manifest->count; i++) {
        const fg_request *r = &manifest->items[i].request;
        if (strcmp(r->spec, added->spec) != 0 || strcmp(r->arch, added->arch) != 0 ||
            strcmp(r->tiling, added->tiling) != 0)
            continue;
        shorten(manifest, manifest->count - 1);
        break;
    }
    return FG_OK;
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
    const size_t count = json_array_size(entries);
    // The planned ones go in a second round.
    for (size_t i = 0; status == FG_OK && i < 2 * count; i++) {
        json_t *entry = json_array_get(entries, i < count ? i : i - count);
        if (json_is_true(json_object_get(entry, "planned")) != (i >= count)) continue;
        status = add_entry(manifest, entry, before);
        if (status == FG_OK) continue;
        const json_t *line = json_object_get(entry, "line");
        fg_set_error("%s:%d: %s", input.name, (int)json_integer_value(line), fg_last_error());
        shorten(manifest, before);
    }
    json_decref(entries);
    return status;
}
