/* moonshard.standalone.sigint: catches Ctrl-C, as a descriptor to poll and as an error in running Lua code. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>

#include <lauxlib.h>

#include "modules.h"

static int descriptor = -1;
static volatile sig_atomic_t presses;
/* The thread whose code Ctrl-C stops, if any. */
static lua_State *volatile armed;

int ms_sigint_descriptor(void) {
  return descriptor;
}

/* The first press stops only typed code, since the engine is not written to be stopped between any two instructions. */
static void stop_code(lua_State *lua, lua_Debug *frame) {
  lua_getinfo(lua, "S", frame);
  if (strcmp(frame->source, "=stdin") != 0 && (presses < 2 || lua != armed)) return;
  lua_sethook(lua, NULL, 0, 0);
  lua_pushliteral(lua, "interrupted");
  lua_error(lua);
}

static void on_press(int number) {
  (void)number;
  int saved = errno;
  presses++;
  eventfd_write(descriptor, 1);
  if (armed) lua_sethook(armed, stop_code, LUA_MASKCOUNT, 1);
  errno = saved;
}

/* catch() -> descriptor */
static int start_catching(lua_State *lua) {
  if (descriptor < 0) descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  struct sigaction action = {.sa_handler = on_press, .sa_flags = SA_RESTART};
  if (descriptor < 0 || sigaction(SIGINT, &action, NULL) != 0) {
    return luaL_error(lua, "cannot catch Ctrl-C: %s", strerror(errno));
  }
  lua_pushinteger(lua, descriptor);
  return 1;
}

/* release() lets Ctrl-C end the process again. */
static int release(lua_State *lua) {
  (void)lua;
  signal(SIGINT, SIG_DFL);
  return 0;
}

/* drain() makes the descriptor wait for the next press. */
static int drain(lua_State *lua) {
  (void)lua;
  eventfd_t ignored = 0;
  eventfd_read(descriptor, &ignored);
  return 0;
}

/* clear() forgets the presses so far. */
static int clear(lua_State *lua) {
  presses = 0;
  return drain(lua);
}

/* pressed() -> boolean */
static int pressed(lua_State *lua) {
  lua_pushboolean(lua, presses > 0);
  return 1;
}

/* pcall(fn) is Lua's, except that Ctrl-C raises in code whose chunk is named "=stdin". */
static int stoppable_call(lua_State *lua) {
  lua_settop(lua, 1);
  armed = lua;
  int status = lua_pcall(lua, 0, LUA_MULTRET, 0);
  armed = NULL;
  if (lua_gethook(lua) == stop_code) lua_sethook(lua, NULL, 0, 0);
  luaL_checkstack(lua, 1, "too many results");
  lua_pushboolean(lua, status == 0);
  lua_insert(lua, 1);
  return lua_gettop(lua);
}

int ms_open_sigint(lua_State *lua) {
  static const luaL_Reg functions[] = {
      {"catch", start_catching}, {"release", release},      {"drain", drain}, {"clear", clear},
      {"pressed", pressed},      {"pcall", stoppable_call}, {NULL, NULL}};
  luaL_newlib(lua, functions);
  return 1;
}
