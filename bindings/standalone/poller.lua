-- Tells many coroutines when their sockets are ready, through one edge-triggered epoll.
-- cqueues adds and removes a descriptor for each wait, which is two system calls. Here a socket is added once, and
-- is watched for a hang-up even while nobody reads from it.
local condition = require "cqueues.condition"
local cqueues = require "cqueues"
local ffi = require "ffi"
local now = require "moonshard.ffi.now"
local system_error = require "moonshard.ffi.system_error"

ffi.cdef [[
  int moonshard_epoll_create(int) __asm__("epoll_create1");
  int moonshard_epoll_ctl(int, int, int, void *) __asm__("epoll_ctl");
  int moonshard_epoll_wait(int, void *, int, int) __asm__("epoll_wait");
  int moonshard_getpid(void) __asm__("getpid");
]]
local C = ffi.C

local poller = {}

local IN, OUT, ERR, HUP, RDHUP, EDGE, ADD, CLOEXEC = 1, 4, 8, 16, 0x2000, 0x80000000, 1, 0x80000
local BATCH = 256
-- What the watches say is trusted for this long after a dispatch. The program may then have been busy elsewhere.
local FRESH_SECONDS = 0.001

-- The kernel packs this structure on x86-64 only.
local events = ffi.new(ffi.arch == "x64" and "struct { uint32_t mask; int32_t fd, unused; }[?]"
  or "struct { uint32_t mask, padding; int32_t fd, unused; }[?]", BATCH) --[[@as any]]

---@class moonshard.standalone.Watch
---@field readable boolean bytes may have come; the reader clears it when it has taken them all
---@field hung_up boolean
---@field epoll table the one that reports on it
---@field changed any a condition, signalled when the socket can be read or written
---@field on_hang_up? fun() must not wait

---Weak, since a socket may be dropped without being closed.
---@type table<integer, moonshard.standalone.Watch>
local watches = setmetatable({}, { __mode = "v" })
local epoll
local fresh_until = 0

local function dispatch()
  local count = C.moonshard_epoll_wait(epoll.pollfd, events, BATCH, 0)
  fresh_until = count < BATCH and now() + FRESH_SECONDS or 0
  for i = 0, count - 1 do
    local mask, watch = events[i].mask, watches[events[i].fd]
    if watch then
      if bit.band(mask, IN + ERR + HUP + RDHUP) ~= 0 then watch.readable = true end
      if bit.band(mask, ERR + HUP + RDHUP) ~= 0 and not watch.hung_up then
        watch.hung_up = true
        if watch.on_hang_up then watch.on_hang_up() end
      end
      watch.changed:signal()
    end
  end
end

local function has_epoll()
  if epoll then return true end
  local fd = C.moonshard_epoll_create(CLOEXEC)
  epoll = fd >= 0 and { pollfd = fd, events = "r", pid = C.moonshard_getpid() } or nil
  return epoll ~= nil
end

---The coroutines of one controller that wait for sockets.
---@class moonshard.standalone.Waiters
---@field count integer
---@field is_served boolean a coroutine there dispatches the events
---@field none_left any a condition

---@type table<any, moonshard.standalone.Waiters>
local waiters_in = setmetatable({}, { __mode = "k" })

local function new_waiters(controller)
  -- After a fork the epoll is shared, and parent and child would take each other's events.
  if epoll and epoll.pid ~= C.moonshard_getpid() then epoll = nil end
  waiters_in[controller] = { count = 0, is_served = false, none_left = condition.new() }
  return waiters_in[controller]
end

-- It ends with the last wait, so that the program's `loop` can return.
local function dispatch_while_needed(waiters)
  while waiters.count > 0 do
    cqueues.poll(epoll, waiters.none_left)
    dispatch()
  end
  waiters.is_served = false
end

local function serve(controller, waiters)
  waiters.is_served = true
  controller:wrap(dispatch_while_needed, waiters)
end

---For a server: dispatches events in its controller for good, so that anyone can wait on a watch's condition.
---@param controller any
function poller.start(controller)
  local waiters = new_waiters(controller)
  if not has_epoll() then error("cannot make an epoll: " .. system_error(), 0) end
  waiters.count = waiters.count + 1
  serve(controller, waiters)
end

---Watches a descriptor until it is closed.
---@param fd integer
---@return moonshard.standalone.Watch? watch nil if the kernel has no room
function poller.watch(fd)
  if not has_epoll() then return nil end
  local event = ffi.new(ffi.typeof(events), 1) --[[@as any]]
  event[0].mask, event[0].fd = IN + OUT + RDHUP + EDGE, fd
  if C.moonshard_epoll_ctl(epoll.pollfd, ADD, fd, event) ~= 0 then return nil end
  local watch = { readable = true, hung_up = false, epoll = epoll, changed = condition.new() }
  watches[fd] = watch
  return watch
end

---Waits as `cqueues.poll(socket, timeout)` does, but may return early. A lone waiter is left to cqueues, since
---dispatching for it would cost more than it saves.
---@param controller any the caller's
---@param socket { pollfd: integer, watch: moonshard.standalone.Watch? }
---@param timeout? number
function poller.wait(controller, socket, timeout)
  local waiters = waiters_in[controller] or new_waiters(controller)
  -- A child process may have sockets that only its parent's epoll reports on.
  if socket.watch and socket.watch.epoll ~= epoll then socket.watch = nil end
  if waiters.count > 0 and not socket.watch then socket.watch = poller.watch(socket.pollfd) end
  local watch = waiters.count > 0 and socket.watch
  waiters.count = waiters.count + 1
  if watch and not waiters.is_served then serve(controller, waiters) end
  -- No event will come for bytes that are already there. A timeout of 0 still lets the others have their turn.
  -- The wait raises where the caller cannot yield, as under `require`, and must not be counted for ever.
  local ok, failure = pcall(cqueues.poll, watch and watch.changed or socket, watch and watch.readable and 0 or timeout)
  waiters.count = waiters.count - 1
  if waiters.count == 0 and waiters.is_served then waiters.none_left:signal() end
  if not ok then error(failure, 0) end
end

---@param watch? moonshard.standalone.Watch
---@return boolean is_silent the socket had nothing to read a moment ago
function poller.is_silent(watch)
  return watch ~= nil and watch.epoll == epoll and not watch.readable and now() < fresh_until
end

return poller
