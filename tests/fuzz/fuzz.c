#include "tests/fuzz/fuzz.h"

#include <dlfcn.h>
#include <ftw.h>
#include <xxhash.h>

#include "gen/lua/lua_api.h"

enum { HASTE = 8 }; // Lua's steps count this many times

const char *fuzz_text(const uint8_t *data, size_t size) {
    static char *text;
    free(text);
    text = strndup((const char *)data, size);
    return text;
}

static char folder[] = "/tmp/flashgen-fuzz-XXXXXX";

static int remove_file(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    return remove(path);
}

static void remove_folder(void) { nftw(folder, remove_file, 8, FTW_DEPTH | FTW_PHYS); }

const char *fuzz_folder(void) {
    static bool made;
    if (!made) REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    made = true;
    return folder;
}

fg_engine *fuzz_engine(void) {
    static fg_engine *engine;
    const fg_engine_options options = {.size = sizeof options, .cache_dir = fuzz_folder()};
    if (!engine) REQUIRE(fg_engine_create(&options, &engine) == FG_OK);
    return engine;
}

fg_problem fuzz_problem(int32_t pass) {
    return (fg_problem){.size = sizeof(fg_problem),
                        .pass = pass,
                        .dtype = FG_DTYPE_F16,
                        .head_dim = 64,
                        .arch = "sm_90a"};
}

__attribute__((section("__libfuzzer_extra_counters"))) static volatile uint8_t lines[1 << 14];

static __typeof__(lua_sethook) *set_hook;
static __typeof__(lua_getinfo) *get_info;
static lua_Hook count_steps;

__attribute__((no_sanitize("coverage"))) static void note_line(lua_State *state, lua_Debug *where) {
    if (where->event != LUA_HOOKLINE) {
        count_steps(state, where);
    } else if (get_info(state, "S", where) && where->srclen > 4 &&
               memcmp(where->source + where->srclen - 4, ".lua", 4) == 0) {
        const uint64_t line =
            XXH3_64bits(where->source, where->srclen) + (unsigned)where->currentline;
        lines[line % sizeof lines] = 1;
    }
}

static void set_both_hooks(lua_State *state, lua_Hook hook, int mask, int count) {
    count_steps = hook;
    set_hook(state, note_line, mask | LUA_MASKLINE, count / HASTE);
}

void fuzz_watch_lua(void) {
    if (set_hook) return;
    const fg_lua *lua;
    REQUIRE(fg_lua_get(&lua) == FG_OK);
    void *library = dlopen(fg_file_of((void (*)(void))lua->lua_close), RTLD_NOW | RTLD_NOLOAD);
    REQUIRE(library && !fg_bind(library, &get_info, &(fg_symbol){"lua_getinfo", 0}, 1));
    set_hook = lua->lua_sethook;
    ((fg_lua *)lua)->lua_sethook = set_both_hooks;
}
