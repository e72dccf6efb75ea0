-- What the C library knows about terminals: whether a stream is one, and how wide a character is.
local ffi = require "ffi"

-- Under names of their own, so that they cannot clash with another library's declarations.
ffi.cdef [[
int ms_tty_fileno(void *file) __asm__("fileno");
int ms_tty_isatty(int descriptor) __asm__("isatty");
void *ms_tty_newlocale(int mask, const char *name, void *base) __asm__("newlocale");
void *ms_tty_uselocale(void *locale) __asm__("uselocale");
int ms_tty_wcwidth(int code) __asm__("wcwidth");
]]

local tty = {}

local LC_CTYPE_MASK = 1

-- The engine's text is UTF-8, whatever the user's locale.
local utf8_locale = ffi.C.ms_tty_newlocale(LC_CTYPE_MASK, "C.UTF-8", nil)

---@param file file*
---@return boolean
function tty.is_terminal(file)
  return ffi.C.ms_tty_isatty(ffi.C.ms_tty_fileno(file)) == 1
end

---@param code integer a code point
---@return integer columns
function tty.width(code)
  local previous = ffi.C.ms_tty_uselocale(utf8_locale)
  local width = ffi.C.ms_tty_wcwidth(code)
  ffi.C.ms_tty_uselocale(previous)
  return width < 0 and 1 or width
end

return tty
