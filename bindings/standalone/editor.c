/* moonshard.standalone.editor: reads lines from the terminal through libedit, with history and completion. */
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wchar.h>

#include <histedit.h>
#include <lauxlib.h>

#include "modules.h"

enum { HISTORY_SIZE = 1000, COMPLETER = 2 };

/* There is one terminal, so there is one editor. */
static EditLine *editor;
static History *recalled;
static FILE *screen;
static lua_State *reader;
static const char *prompt;
static bool interrupted;
static volatile sig_atomic_t resized, resumed;

static void on_signal(int number) {
  if (number == SIGWINCH) resized = 1;
  if (number == SIGCONT) resumed = 1;
}

static void follow_signals(void) {
  if (resized || resumed) el_resize(editor);
  if (resumed) {
    el_set(editor, EL_PREP_TERM, 0);
    el_set(editor, EL_PREP_TERM, 1);
    el_set(editor, EL_REFRESH);
  }
  resized = resumed = 0;
}

/* In place of libedit's reader, which misses a Ctrl-C that comes just before its read. Drops invalid UTF-8. */
static int read_character(EditLine *unused, wchar_t *character) {
  (void)unused;
  mbstate_t state = {0};
  for (;;) {
    follow_signals();
    struct pollfd watched[] = {{ms_sigint_descriptor(), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    if (poll(watched, 2, -1) < 0) {
      if (errno == EINTR) continue;
      return -1;
    }
    interrupted = watched[0].revents != 0;
    char byte = 0;
    if (interrupted || read(STDIN_FILENO, &byte, 1) != 1) return -1;
    size_t taken = mbrtowc(character, &byte, 1, &state);
    if (taken == (size_t)-1) {
      state = (mbstate_t){0};
      taken = mbrtowc(character, &byte, 1, &state);
    }
    if (taken <= 1) return 1;
  }
}

static const char *get_prompt(EditLine *unused) {
  (void)unused;
  return prompt;
}

/* A tab with more input behind it was pasted, and is text. */
static unsigned char complete(EditLine *unused, int key) {
  (void)unused, (void)key;
  int waiting = 0;
  if (ioctl(STDIN_FILENO, FIONREAD, &waiting) == 0 && waiting > 0) {
    el_insertstr(editor, "\t");
    return CC_REFRESH;
  }
  const LineInfo *line = el_line(editor);
  lua_pushvalue(reader, COMPLETER);
  lua_pushlstring(reader, line->buffer, (size_t)(line->cursor - line->buffer));
  unsigned char outcome = CC_ERROR;
  if (lua_pcall(reader, 1, 2, 0) == 0) {
    const char *addition = lua_tostring(reader, -2), *listing = lua_tostring(reader, -1);
    if (addition && el_insertstr(editor, addition) == 0) outcome = CC_REFRESH;
    if (listing && fprintf(screen, "\n%s\n", listing) > 0) outcome = CC_REDISPLAY;
  }
  lua_settop(reader, COMPLETER);
  return outcome;
}

static History *load_history(lua_State *lua, const char *path) {
  History *list = history_init();
  if (!list) luaL_error(lua, "out of memory");
  HistEvent event;
  history(list, &event, H_SETSIZE, HISTORY_SIZE);
  history(list, &event, H_SETUNIQUE, 1);
  if (path) history(list, &event, H_LOAD, path);
  return list;
}

static void start(lua_State *lua) {
  /* The engine's text is UTF-8, whatever the user's locale. */
  setlocale(LC_CTYPE, "C.UTF-8");
  screen = isatty(STDOUT_FILENO) ? stdout : stderr;
  editor = el_init("moonshard", stdin, screen, stderr);
  if (!editor) luaL_error(lua, "cannot start the line editor");
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_PROMPT, get_prompt);
  el_wset(editor, EL_GETCFN, read_character);
  el_set(editor, EL_ADDFN, "complete", "Complete a name", complete);
  static const char *const bindings[][2] = {{"^I", "complete"},
                                            {"^R", "em-inc-search-prev"},
                                            {"^W", "ed-delete-prev-word"},
                                            {"\\e[3~", "ed-delete-next-char"},
                                            {"\\e[1~", "ed-move-to-beg"},
                                            {"\\e[4~", "ed-move-to-end"},
                                            {"\\e[1;5C", "em-next-word"},
                                            {"\\e[1;5D", "ed-prev-word"}};
  for (size_t i = 0; i < sizeof bindings / sizeof *bindings; i++) {
    el_set(editor, EL_BIND, bindings[i][0], bindings[i][1], NULL);
  }
  el_source(editor, NULL);
  struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
  sigaction(SIGWINCH, &action, NULL);
  sigaction(SIGCONT, &action, NULL);
}

/* open(history_path?) comes before the other calls, and may be repeated to change the history. */
static int open_editor(lua_State *lua) {
  if (!editor) start(lua);
  History *previous = recalled;
  recalled = load_history(lua, luaL_optstring(lua, 1, NULL));
  el_set(editor, EL_HIST, history, recalled);
  if (previous) history_end(previous);
  return 0;
}

/* read(prompt, completer) -> line with its line break, or nil and whether Ctrl-C ended it.
   completer(text before the cursor) -> text to insert?, text to show? */
static int read_line(lua_State *lua) {
  prompt = luaL_checkstring(lua, 1);
  lua_settop(lua, COMPLETER);
  reader = lua;
  interrupted = false;
  resumed = 0;
  /* libedit would do this only after the prompt, and lose a quick Ctrl-D. */
  el_set(editor, EL_PREP_TERM, 1);
  int length = 0;
  const char *line = el_gets(editor, &length);
  if (line && length > 0 && !interrupted) {
    lua_pushstring(lua, line);
    return 1;
  }
  fputs(interrupted ? "^C\n" : "\n", screen);
  lua_pushnil(lua);
  lua_pushboolean(lua, interrupted);
  return 2;
}

/* Statements can hold secrets, so only the owner may read the file. */
static bool save_privately(History *list, const char *path) {
  int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (descriptor < 0) return false;
  struct stat status;
  bool is_private =
      fstat(descriptor, &status) == 0 && (!S_ISREG(status.st_mode) || fchmod(descriptor, S_IRUSR | S_IWUSR) == 0);
  FILE *file = is_private ? fdopen(descriptor, "w") : NULL;
  if (!file) {
    close(descriptor);
    return false;
  }
  HistEvent event;
  bool written = history(list, &event, H_SAVE_FP, file) >= 0;
  return fclose(file) == 0 && written;
}

/* remember(text, history_path?) -> true, or nil and a message. Rereads the file, which other shells add to. */
static int remember(lua_State *lua) {
  const char *text = luaL_checkstring(lua, 1), *path = luaL_optstring(lua, 2, NULL);
  HistEvent event;
  history(recalled, &event, H_ENTER, text);
  History *stored = load_history(lua, path);
  history(stored, &event, H_ENTER, text);
  int results = luaL_fileresult(lua, !path || save_privately(stored, path), path);
  history_end(stored);
  return results;
}

int ms_open_editor(lua_State *lua) {
  static const luaL_Reg functions[] = {
      {"open", open_editor}, {"read", read_line}, {"remember", remember}, {NULL, NULL}};
  luaL_newlib(lua, functions);
  return 1;
}
