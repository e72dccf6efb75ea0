/* The interpreter: starts LuaJIT, points it at the modules that came with this executable and runs moonshard.cli. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>

#include "modules.h"

typedef struct {
  int argc;
  char **argv;
  int status;
} invocation;

/* Puts the string on top of the stack in front of package[field], and pops it. */
static void prepend_search_path(lua_State *lua, const char *field) {
  lua_getglobal(lua, "package");
  lua_insert(lua, -2);
  lua_getfield(lua, -2, field);
  lua_concat(lua, 2);
  lua_setfield(lua, -2, field);
  lua_pop(lua, 1);
}

/* Cuts the last name off an absolute path; the root becomes the empty string. */
static void go_up(char *path) {
  char *slash = strrchr(path, '/');
  if (slash) *slash = '\0';
}

/* The executable is either CHECKOUT/build/moonshard or PREFIX/bin/moonshard. */
static void find_modules(lua_State *lua) {
  char folder[PATH_MAX] = "", parent[PATH_MAX];
  if (!realpath("/proc/self/exe", folder)) luaL_error(lua, "cannot locate the executable through /proc/self/exe");
  go_up(folder);
  memcpy(parent, folder, sizeof parent);
  go_up(parent);

  if (access(lua_pushfstring(lua, "%s/lua/moonshard/cdef.lua", folder), F_OK) == 0) {
    lua_pushfstring(lua, "%s/lua/?.lua;%s/lua/?.lua;", parent, folder);
    lua_pushfstring(lua, "%s/lib/?.so;", folder);
  } else {
    lua_pushfstring(lua, "%s/share/lua/5.1/?.lua;", parent);
    lua_pushfstring(lua, "%s/lib/lua/5.1/?.so;", parent);
  }
  prepend_search_path(lua, "cpath");
  prepend_search_path(lua, "path");
  lua_pop(lua, 1);
}

static void preload(lua_State *lua, const char *name, lua_CFunction open) {
  lua_getglobal(lua, "package");
  lua_getfield(lua, -1, "preload");
  lua_pushcfunction(lua, open);
  lua_setfield(lua, -2, name);
  lua_pop(lua, 2);
}

static int run(lua_State *lua) {
  invocation *call = lua_touserdata(lua, 1);
  luaL_openlibs(lua);
  find_modules(lua);
  preload(lua, "moonshard.standalone.editor", ms_open_editor);
  preload(lua, "moonshard.standalone.sigint", ms_open_sigint);

  lua_getglobal(lua, "require");
  lua_pushliteral(lua, "moonshard.cli");
  lua_call(lua, 1, 1);
  lua_getfield(lua, -1, "main");
  lua_createtable(lua, call->argc, 0);
  for (int i = 0; i < call->argc; i++) {
    lua_pushstring(lua, call->argv[i]);
    lua_rawseti(lua, -2, i);
  }
  lua_call(lua, 1, 1);
  call->status = (int)lua_tointeger(lua, -1);
  return 0;
}

int main(int argc, char **argv) {
  invocation call = {argc, argv, EXIT_FAILURE};
  lua_State *lua = luaL_newstate();
  if (!lua) {
    fputs("moonshard: out of memory\n", stderr);
    return EXIT_FAILURE;
  }
  if (lua_cpcall(lua, run, &call) != 0) {
    const char *message = lua_tostring(lua, -1);
    fprintf(stderr, "moonshard: %s\n", message ? message : "failed without a message");
  }
  lua_close(lua);
  if (fflush(stdout) != 0) {
    perror("moonshard: standard output");
    return EXIT_FAILURE;
  }
  return call.status;
}
