/* The Lua modules that are linked into the interpreter, and so are never loaded by nginx. */
#ifndef MS_MODULES_H
#define MS_MODULES_H

#include <lua.h>

int ms_open_editor(lua_State *lua);
int ms_open_sigint(lua_State *lua);

/* Readable once Ctrl-C has been caught, until it is cleared; -1 while it is not being caught. */
int ms_sigint_descriptor(void);

#endif
