-- What a server needs of its process: the event loop, signals, children and memory that they share.
local cqueues = require "cqueues"
local ffi = require "ffi"
local poller = require "moonshard.standalone.poller"
local signal = require "cqueues.signal"
local system_error = require "moonshard.ffi.system_error"
local timers = require "moonshard.standalone.timers"

-- The poller declares getpid.
ffi.cdef [[
  int moonshard_fork(void) __asm__("fork");
  int moonshard_getppid(void) __asm__("getppid");
  int moonshard_kill(int, int) __asm__("kill");
  int moonshard_waitpid(int, int *, int) __asm__("waitpid");
  int moonshard_prctl(int, unsigned long, unsigned long, unsigned long, unsigned long) __asm__("prctl");
  int moonshard_sigaddset(void *, int) __asm__("sigaddset");
  int moonshard_sigtimedwait(const void *, void *, const void *) __asm__("sigtimedwait");
  int moonshard_getrlimit(int, void *) __asm__("getrlimit");
  int moonshard_setrlimit(int, const void *) __asm__("setrlimit");
  void *moonshard_mmap(void *, size_t, int, int, int, long) __asm__("mmap");
  char *moonshard_mkdtemp(char *) __asm__("mkdtemp");
]]
local C = ffi.C

local process = {}

local NAMES = { [signal.SIGHUP] = "HUP", [signal.SIGINT] = "INT", [signal.SIGTERM] = "TERM" }
local WNOHANG, PR_SET_PDEATHSIG, RLIMIT_NOFILE, READ_WRITE, SHARED_ANONYMOUS = 1, 1, 7, 3, 0x21

---From now on SIGHUP, SIGINT and SIGTERM wait to be taken, also in children.
function process.hold_signals()
  signal.block(signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
  -- `nohup` and a shell's `&` start a program with some of them ignored.
  signal.default(signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
  signal.ignore(signal.SIGPIPE)
end

---Blocks the process. It is for the supervisor, which has no event loop for its children to inherit.
---@param seconds number under 1
---@return string? name "HUP", "INT" or "TERM"
function process.take_signal(seconds)
  local set = ffi.new("uint64_t[16]")
  for number in pairs(NAMES) do C.moonshard_sigaddset(set, number) end
  return NAMES[C.moonshard_sigtimedwait(set, nil, ffi.new("long[2]", 0, seconds * 1e9))]
end

---Runs the event loop until `main` returns.
---@param main fun()
---@param on_signal fun(name: string) gets "HUP", "INT" or "TERM"
---@param on_error fun(failure: any) for an error that ended a coroutine other than `main`'s
function process.run(main, on_signal, on_error)
  local controller, outcome = cqueues.new(), nil
  poller.start(controller)
  controller:wrap(function() outcome = { pcall(main) } end)
  controller:wrap(timers.run)
  controller:wrap(function()
    local signals = signal.listen(signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    while true do controller:wrap(on_signal, NAMES[signals:wait()]) end
  end)
  while not outcome do
    local ok, failure = controller:step()
    if not ok then on_error(failure) end
  end
  if not outcome[1] then error(outcome[2], 0) end
end

---Starts a coroutine that nobody waits for.
---@param fn function
---@param ... any
function process.detach(fn, ...)
  cqueues.running():wrap(fn, ...)
end

---Starts a child that is killed if this process ends.
---@param fn fun(): integer gives the child's exit status, and must not raise
---@return integer? pid
---@return string? failure
function process.fork(fn)
  io.stdout:flush()
  local parent, pid = C.moonshard_getpid(), C.moonshard_fork()
  if pid < 0 then return nil, system_error() end
  if pid > 0 then return pid end
  C.moonshard_prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
  timers.forget()
  os.exit(C.moonshard_getppid() == parent and fn() or 1)
end

---@param pid integer a child's
---@return boolean
function process.has_ended(pid)
  return C.moonshard_waitpid(pid, nil, WNOHANG) ~= 0
end

---@param pid integer
---@param name string such as "TERM"
function process.signal(pid, name)
  C.moonshard_kill(pid, signal["SIG" .. name])
end

---Raises the limit on open files as far as is allowed.
---@return number limit
function process.allow_many_files()
  local limit = ffi.new("unsigned long[2]") --[[@as any]]
  C.moonshard_getrlimit(RLIMIT_NOFILE, limit)
  limit[0] = limit[1]
  C.moonshard_setrlimit(RLIMIT_NOFILE, limit)
  return assert(tonumber(limit[0]))
end

---@param count integer
---@return integer[] counters from 1 to `count`, all 0, which children see and change too
function process.shared_counters(count)
  local memory = C.moonshard_mmap(nil, 4 * (count + 1), READ_WRITE, SHARED_ANONYMOUS, -1, 0)
  if ffi.cast("intptr_t", memory) == -1 then error("cannot map memory: " .. system_error(), 0) end
  return ffi.cast("volatile int32_t *", memory) --[[@as any]]
end

---@return string? path of a new directory that only this user can enter
---@return string? failure
function process.private_directory()
  local pattern = (os.getenv "TMPDIR" or "/tmp") .. "/moonshard-serve-XXXXXX"
  local path = ffi.new("char[?]", #pattern + 1, pattern)
  if C.moonshard_mkdtemp(path) == nil then return nil, ("cannot make %s: %s"):format(pattern, system_error()) end
  return ffi.string(path)
end

return process
