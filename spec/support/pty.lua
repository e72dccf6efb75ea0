-- Runs a program on a pseudo-terminal, as a user at a keyboard would.
local cqueues = require "cqueues"
local ffi = require "ffi"
local process = require "spec.support.process"

ffi.cdef [[
int pty_open(int flags) __asm__("posix_openpt");
int pty_unlock(int descriptor) __asm__("unlockpt");
const char *pty_name(int descriptor) __asm__("ptsname");
int pty_poll(void *watched, unsigned long count, int milliseconds) __asm__("poll");
ssize_t pty_read(int descriptor, void *bytes, size_t size) __asm__("read");
ssize_t pty_write(int descriptor, const void *bytes, size_t size) __asm__("write");
int pty_close(int descriptor) __asm__("close");
]]
local C = ffi.C

local O_RDWR, O_NOCTTY, O_CLOEXEC, POLLIN = 2, 0x100, 0x80000, 1
local PATIENCE_SECONDS = 60

local pty = {}

local Terminal = {}
Terminal.__index = Terminal

-- `words` may start with NAME=value settings.
function pty.start(words)
  local master = C.pty_open(O_RDWR + O_NOCTTY + O_CLOEXEC)
  assert(master >= 0 and C.pty_unlock(master) == 0, "cannot open a pseudo-terminal")
  local on_terminal = [[exec <"$0" >"$0" 2>&1; stty cols 200 rows 50
    exec setsid -w -c env TERM=xterm NO_COLOR=1 EDITRC=/dev/null "$@"]]
  local wait = process.start { "sh", "-c", on_terminal, ffi.string(C.pty_name(master)), unpack(words) }
  return setmetatable({ master = master, wait = wait, unread = "" }, Terminal)
end

function Terminal:type(keys)
  assert(C.pty_write(self.master, keys, #keys) == #keys)
  return self
end

-- Waits for the text, and returns all that was shown up to its end, without carriage returns.
function Terminal:expect(text)
  local deadline, bytes = cqueues.monotime() + PATIENCE_SECONDS, ffi.new "char[4096]"
  while not self.unread:find(text, 1, true) do
    local watched = ffi.new("struct { int fd; short events, revents; }", self.master, POLLIN)
    local size = C.pty_poll(watched, 1, 100) > 0 and C.pty_read(self.master, bytes, 4096) or 0
    if size < 0 or cqueues.monotime() > deadline then
      error(("expected %q, but saw:\n%s"):format(text, self.unread), 2)
    end
    self.unread = self.unread .. ffi.string(bytes, size):gsub("\r", "")
  end
  local _, stop = self.unread:find(text, 1, true)
  local shown = self.unread:sub(1, stop)
  self.unread = self.unread:sub(stop + 1)
  return shown
end

-- Waits for the program to end by itself, and gives its exit status.
function Terminal:status()
  self.outcome = self.outcome or self.wait()
  return self.outcome.status
end

-- Hangs up, which ends a program that is still running.
function Terminal:close()
  C.pty_close(self.master)
  self:status()
end

return pty
