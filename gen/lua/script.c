#include "gen/lua/script.h"

#include <errno.h>
#include <limits.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "gen/lua/sources.h"
#include "runtime/os/file.h"
#include "runtime/os/text.h"

enum { MEMORY_LIMIT = 64 << 20, STEP_LIMIT = 50000000, LARGEST_SOURCE = 1 << 20 };

// A variant's own code gets less. Few steps can take long, so the processor's time counts too.
enum { CONFINED_STEPS = 5000000, STEPS_PER_HOOK = 1000 };
#define CONFINED_SECONDS 1.0
#define CALL_SECONDS 10.0

// One call. Lua's errors unwind by longjmp, so whatever must be freed is kept here.
typedef struct job {
    const fg_lua *lua;
    const char *function;
    fg_pusher *push;
    const void *data;
    const char *folder; // of templates, or NULL
    size_t memory;
    int steps;
    double deadline;
    int last_step;      // while confined; else 0
    double last_second; // likewise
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
static const char *find_source(lua_State *state, const char *name, size_t *size) {
    job *j = job_of(state);
    char path[PATH_MAX];
    if (fg_file_path(j->folder, name, "", path)) {
        free(j->override);
        j->override = fg_file_read(path, LARGEST_SOURCE, size);
        if (j->override) return j->override;
        if (errno != ENOENT && errno != ENOTDIR)
            j->lua->luaL_error(state, "cannot read %s: %s", path, strerror(errno));
    }
    const fg_source *source = fg_source_named(name);
    *size = source ? source->size : 0;
    return source ? (const char *)source->text : NULL;
}

static int read_source(lua_State *state) {
    job *j = job_of(state);
    const char *name = j->lua->luaL_checklstring(state, 1, NULL);
    size_t size;
    const char *text = find_source(state, name, &size);
    if (!text) return j->lua->luaL_error(state, "there is no template named '%s'", name);
    j->lua->lua_pushlstring(state, text, size);
    return 1;
}

// name_character(text) gives words for its first character.
static int name_character(lua_State *state) {
    const fg_lua *lua = job_of(state)->lua;
    size_t size;
    const char *text = lua->luaL_checklstring(state, 1, &size);
    lua->lua_pushstring(state, fg_name_character(text, size).text);
    return 1;
}

// escape(text) is fg_escape.
static int escape(lua_State *state) {
    const fg_lua *lua = job_of(state)->lua;
    lua->lua_pushstring(state, fg_escape(lua->luaL_checklstring(state, 1, NULL)).text);
    return 1;
}

static double thread_seconds(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// confine(on) begins or ends the tighter limits.
static int confine(lua_State *state) {
    job *j = job_of(state);
    j->last_step = j->lua->lua_toboolean(state, 1) ? j->steps + CONFINED_STEPS : 0;
    j->last_second = thread_seconds() + CONFINED_SECONDS;
    return 0;
}

// Confined code cannot catch the error, and whoever does needs time to report it.
static void count_steps(lua_State *state, lua_Debug *where) {
    (void)where;
    job *j = job_of(state);
    const double now = thread_seconds();
    if (j->steps <= STEP_LIMIT) j->steps += STEPS_PER_HOOK;
    if (j->last_step && (j->steps > j->last_step || now > j->last_second)) {
        j->last_step = 0;
        j->lua->lua_pushstring(state, "it runs for too long; look for a loop that does not end");
        j->lua->lua_error(state);
    }
    if (j->steps > STEP_LIMIT || now > j->deadline)
        j->lua->luaL_error(state, "it runs for too long");
}

// All that can raise an error runs in here, under lua_pcall.
static int run(lua_State *state) {
    job *j = job_of(state);
    const fg_lua *lua = j->lua;
    lua->luaL_requiref(state, LUA_GNAME, lua->luaopen_base, 1);
    lua->luaL_requiref(state, LUA_STRLIBNAME, lua->luaopen_string, 1);
    lua->luaL_requiref(state, LUA_TABLIBNAME, lua->luaopen_table, 1);
    lua->luaL_requiref(state, LUA_MATHLIBNAME, lua->luaopen_math, 1);
    lua->lua_pushcclosure(state, read_source, 0);
    lua->lua_setglobal(state, "read_source");
    lua->lua_pushcclosure(state, name_character, 0);
    lua->lua_setglobal(state, "name_character");
    lua->lua_pushcclosure(state, escape, 0);
    lua->lua_setglobal(state, "escape");
    lua->lua_pushcclosure(state, confine, 0);
    lua->lua_setglobal(state, "confine");

    size_t size;
    const char *boot = find_source(state, "boot.lua", &size);
    if (lua->luaL_loadbufferx(state, boot, size, "=boot.lua", "t") != LUA_OK) lua->lua_error(state);
    lua->lua_callk(state, 0, 1, 0, NULL);
    lua->lua_getfield(state, -1, j->function);
    lua->lua_callk(state, j->push(lua, state, j->data), 2, 0, NULL);
    return 2;
}

static fg_status collect(const job *j, lua_State *state, int outcome, char *results[2]) {
    if (outcome == LUA_ERRMEM) return FG_OUT_OF_MEMORY();
    const char *last = j->lua->lua_tolstring(state, -1, NULL),
               *message = last ? last : "Lua gave no message";
    if (outcome != LUA_OK) return FG_FAIL(FG_ERROR_COMPILE, "%s", message);
    const char *first = j->lua->lua_tolstring(state, -2, NULL);
    if (j->lua->lua_type(state, -2) == LUA_TBOOLEAN)
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "%s", message);
    if (!first) return FG_FAIL(FG_ERROR_INVALID, "%s", message);

    results[0] = strdup(first), results[1] = last ? strdup(last) : NULL;
    if (results[0] && (results[1] || !last)) return FG_OK;
    free(results[0]);
    free(results[1]);
    return FG_OUT_OF_MEMORY();
}

static fg_status call_in_new_state(job *j, char *results[2]) {
    lua_State *state = j->lua->lua_newstate(allocate, j);
    if (!state) return FG_OUT_OF_MEMORY();
    *(job **)lua_getextraspace(state) = j;
    j->lua->lua_sethook(state, count_steps, LUA_MASKCOUNT, STEPS_PER_HOOK);
    j->lua->lua_pushcclosure(state, run, 0);
    const fg_status status =
        collect(j, state, j->lua->lua_pcallk(state, 0, 2, 0, 0, NULL), results);
    j->lua->lua_close(state);
    free(j->override);
    return status;
}

// Lua sorts strings, classes letters and prints numbers by the thread's locale.
fg_status fg_script_call(const char *function, fg_pusher *push, const void *data,
                         char *results[2]) {
    job j = {.function = function,
             .push = push,
             .data = data,
             .folder = fg_setting("FLASHGEN_TEMPLATE_DIR")};
    struct stat folder;
    if (j.folder && (stat(j.folder, &folder) != 0 || !S_ISDIR(folder.st_mode)))
        return FG_FAIL(FG_ERROR_IO, "FLASHGEN_TEMPLATE_DIR is '%s', which is no folder", j.folder);
    FG_TRY(fg_lua_get(&j.lua));
    j.deadline = thread_seconds() + CALL_SECONDS;
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return FG_OUT_OF_MEMORY();
    const locale_t theirs = uselocale(plain);
    const fg_status status = call_in_new_state(&j, results);
    uselocale(theirs);
    freelocale(plain);
    return status;
}
