// Lua 5.4, opened at run time and kept out of the process's symbols, so that a host can embed
// another Lua. Lua's macros call its functions by name, so call only what is in this table.
#ifndef FG_LUA_API_H
#define FG_LUA_API_H

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>

#include "runtime/os/library.h"
#include "runtime/os/status.h"

// clang-format off
#define FG_LUA_FUNCTIONS(X)                                                                        \
    X(lua_newstate) X(lua_close) X(lua_version) X(lua_pcallk) X(lua_callk) X(lua_error)            \
    X(lua_settop) X(lua_createtable) X(lua_getfield) X(lua_setfield) X(lua_setglobal)              \
    X(lua_pushboolean) X(lua_pushinteger) X(lua_pushstring) X(lua_pushlstring)                     \
    X(lua_pushcclosure) X(lua_tolstring) X(lua_toboolean) X(lua_type) X(lua_sethook)               \
    X(luaL_loadbufferx) X(luaL_requiref) X(luaL_checklstring) X(luaL_error)                        \
    X(luaopen_base) X(luaopen_string) X(luaopen_table) X(luaopen_math) X(lua_rawseti)
// clang-format on

typedef struct fg_lua {
    FG_LUA_FUNCTIONS(FG_POINTER_TO)
} fg_lua;

fg_status fg_lua_get(const fg_lua **lua);

// Sets a field of the table on top of the stack, where `lua` and `state` are in scope.
#define FG_LUA_SET(kind, name, value)                                                              \
    (lua->lua_push##kind(state, value), lua->lua_setfield(state, -2, name))

#endif
