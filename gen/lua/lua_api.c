#include "gen/lua/lua_api.h"

#include <dlfcn.h>

#include "runtime/os/process.h"

static bool open_lua(const char *name, fg_lua *lua) {
#define SYMBOL(function) {FG_SPELL(function), offsetof(fg_lua, function)},
    static const fg_symbol symbols[] = {FG_LUA_FUNCTIONS(SYMBOL)};
#undef SYMBOL
    // Lua calls its own functions through the symbol table, so where the host exports another Lua,
    // ours must look at itself first. Only then: sanitizers refuse that flag.
    const int deep = dlsym(RTLD_DEFAULT, "lua_gettop") ? RTLD_DEEPBIND : 0;
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL | deep);
    if (!library) return false;
    if (dlsym(library, "lua_newuserdatauv") && !fg_bind(library, lua, symbols, FG_COUNT(symbols)) &&
        lua->lua_version(NULL) == LUA_VERSION_NUM) {
        return true;
    }
    dlclose(library);
    return false;
}

fg_status fg_lua_get(const fg_lua **lua) {
    static const char *const names[] = {"liblua5.4.so.0", "liblua-5.4.so", "liblua.so.5.4",
                                        "liblua5.4.so"};
    static fg_lua table;
    static atomic_bool opened;
    *lua = &table;
    char beside[PATH_MAX];
    fg_lua found;
    // The wheel's copy, which is named so that nothing else in the process finds it.
    if (!opened && fg_path_beside_us("libflashgen-lua5.4.so.0", beside) && open_lua(beside, &found))
        fg_publish(&opened, &table, &found, sizeof table);
    for (size_t i = 0; !opened && i < FG_COUNT(names); i++) {
        if ((fg_path_beside_us(names[i], beside) && open_lua(beside, &found)) ||
            open_lua(names[i], &found)) {
            fg_publish(&opened, &table, &found, sizeof table);
        }
    }
    if (opened) return FG_OK;
    return FG_FAIL(FG_ERROR_NO_KERNEL,
                   "Lua 5.4 (%s) was not found; on Debian and Ubuntu, install "
                   "the package liblua5.4-0",
                   names[0]);
}
