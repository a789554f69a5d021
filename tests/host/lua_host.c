// A host with a Lua of its own, whose symbols are global. Both Luas must work, in turn and nested.
#include <flashgen/tools.h>
#include <lauxlib.h>
#include <lualib.h>
#include <stdio.h>

static int emit(lua_State *state) {
    const fg_problem problem = {.size = sizeof problem,
                                .dtype = FG_DTYPE_BF16,
                                .head_dim = 64,
                                .arch = "sm_90a",
                                .variant = lua_tostring(state, 1)};
    char *source;
    if (fg_emit(NULL, &problem, FG_EMIT_CUDA, &source) != FG_OK)
        return luaL_error(state, "%s", fg_last_error());
    lua_pushstring(state, source);
    fg_free(source);
    return 1;
}

int main(void) {
    lua_State *state = luaL_newstate();
    luaL_openlibs(state);
    lua_register(state, "emit", emit);
    const int failed = luaL_dostring(
        state, "local plain = emit()\n"
               "assert(plain:find('__global__'))\n"
               "assert(emit('function mask(b, h, q, k) return q // 2 >= k end') ~= plain)\n"
               "local ok, why = pcall(emit, 'function mask(')\n"
               "assert(not ok and why:find('variant:1:'), why)\n"
               "assert(coroutine.wrap(emit)() == plain)\n"
               "print(jit and jit.version or _VERSION)");
    if (failed) fprintf(stderr, "%s\n", lua_tostring(state, -1));
    lua_close(state);
    return failed;
}
