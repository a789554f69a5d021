#include "gen/generate.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gen/file.h"
#include "gen/lua_api.h"
#include "gen/sources.h"

enum { MEMORY_LIMIT = 64 << 20, LARGEST_SOURCE = 1 << 20 };

// One generation. Lua's errors unwind by longjmp, so whatever must be freed is kept here.
typedef struct job {
    const fg_lua *lua;
    const fg_request *request;
    size_t memory;
    char *override;
} job;

static job *job_of(lua_State *state) { return *(job **)lua_getextraspace(state); }

static void *allocate(void *user, void *block, size_t old_size, size_t size) {
    job *j = user;
    const size_t after = j->memory - (block ? old_size : 0) + size;
    void *moved = NULL;
    if (size == 0) {
        free(block);
    } else if (after > MEMORY_LIMIT || !(moved = realloc(block, size))) {
        return NULL;
    }
    j->memory = after;
    return moved;
}

// A file of the same name under $FLASHGEN_TEMPLATE_DIR takes the place of the embedded one.
static const char *find_source(job *j, const char *name, size_t *size) {
    const char *folder = fg_setting("FLASHGEN_TEMPLATE_DIR");
    char path[PATH_MAX];
    if (folder && snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX) {
        free(j->override);
        j->override = fg_file_read(path, LARGEST_SOURCE, size);
        if (j->override) return j->override;
    }
    for (const fg_source *source = FG_SOURCES; source->name; source++) {
        *size = source->size;
        if (strcmp(source->name, name) == 0) return (const char *)source->text;
    }
    return NULL;
}

static int read_source(lua_State *state) {
    job *j = job_of(state);
    const char *name = j->lua->luaL_checklstring(state, 1, NULL);
    size_t size;
    const char *text = find_source(j, name, &size);
    if (!text) return j->lua->luaL_error(state, "there is no template named '%s'", name);
    j->lua->lua_pushlstring(state, text, size);
    return 1;
}

#define SET(kind, name, value)                                                                     \
    (lua->lua_push##kind(state, value), lua->lua_setfield(state, -2, name))

// The Spec and Shape of lua/generate.lua, and the tiling.
static int push_request(const fg_lua *lua, lua_State *state, const fg_request *request) {
    lua->lua_createtable(state, 0, 0);
    SET(string, "name", request->spec);
    SET(string, "arch", request->arch);
    SET(string, "pass", request->backward ? "backward" : "forward");
    SET(string, "dtype", strcmp(request->dtype, "fp16") == 0 ? "f16" : request->dtype);
    SET(integer, "d_qk", request->d_qk);
    SET(integer, "d_v", request->d_v);
    SET(boolean, "causal", request->causal);
    SET(boolean, "packed", request->packed);
    SET(boolean, "deterministic", request->deterministic);

    lua->lua_createtable(state, 0, 0);
    SET(integer, "len_q", request->bucket.len_q);
    SET(integer, "len_k", request->bucket.len_k);
    SET(integer, "heads", request->bucket.heads);
    SET(integer, "group", request->bucket.group);

    lua->lua_pushstring(state, request->tiling);
    return 3;
}

// All that can raise an error runs in here, under lua_pcall.
static int run_generator(lua_State *state) {
    job *j = job_of(state);
    const fg_lua *lua = j->lua;
    lua->luaL_requiref(state, LUA_GNAME, lua->luaopen_base, 1);
    lua->luaL_requiref(state, LUA_STRLIBNAME, lua->luaopen_string, 1);
    lua->luaL_requiref(state, LUA_TABLIBNAME, lua->luaopen_table, 1);
    lua->luaL_requiref(state, LUA_MATHLIBNAME, lua->luaopen_math, 1);
    lua->lua_pushcclosure(state, read_source, 0);
    lua->lua_setglobal(state, "read_source");

    size_t size;
    const char *boot = find_source(j, "boot.lua", &size);
    if (lua->luaL_loadbufferx(state, boot, size, "=boot.lua", "t") != LUA_OK) lua->lua_error(state);
    lua->lua_callk(state, 0, 1, 0, NULL);
    lua->lua_getfield(state, -1, "kernel");
    lua->lua_callk(state, push_request(lua, state, j->request), 2, 0, NULL);
    return 2;
}

static fg_status collect(const job *j, lua_State *state, int outcome, fg_generated *generated) {
    if (outcome == LUA_ERRMEM) return FG_OUT_OF_MEMORY();
    const char *last = j->lua->lua_tolstring(state, -1, NULL);
    if (outcome != LUA_OK || !last) {
        return FG_FAIL(FG_ERROR_COMPILE, "generating %s failed: %s", j->request->spec,
                       last ? last : "Lua gave no message");
    }
    const char *source = j->lua->lua_tolstring(state, -2, NULL);
    if (!source) return FG_FAIL(FG_ERROR_INVALID, "tiling is '%s': %s", j->request->tiling, last);

    *generated = (fg_generated){strdup(source), strdup(last)};
    if (generated->source && generated->descriptor) return FG_OK;
    fg_generated_release(generated);
    return FG_OUT_OF_MEMORY();
}

fg_status fg_generate(const fg_request *request, fg_generated *generated) {
    job j = {.request = request};
    FG_TRY(fg_lua_get(&j.lua));
    lua_State *state = j.lua->lua_newstate(allocate, &j);
    if (!state) return FG_OUT_OF_MEMORY();
    *(job **)lua_getextraspace(state) = &j;
    j.lua->lua_pushcclosure(state, run_generator, 0);
    const fg_status status =
        collect(&j, state, j.lua->lua_pcallk(state, 0, 2, 0, 0, NULL), generated);
    j.lua->lua_close(state);
    free(j.override);
    return status;
}

void fg_generated_release(fg_generated *generated) {
    free(generated->source);
    free(generated->descriptor);
    *generated = (fg_generated){0};
}
