// Calls into the embedded Lua, each in a state of its own, under limits on memory and time.
#ifndef FG_SCRIPT_H
#define FG_SCRIPT_H

#include "gen/lua/lua_api.h"

// Pushes a call's arguments, and returns how many.
typedef int fg_pusher(const fg_lua *lua, lua_State *state, const void *data);

// Calls a function of lua/boot.lua's table. It returns one or two strings, which the caller frees,
// or else a reason: after nil for FG_ERROR_INVALID, and after false for FG_ERROR_UNSUPPORTED.
fg_status fg_script_call(const char *function, fg_pusher *push, const void *data, char *results[2]);

#endif
