-- Tells a server's coroutines when their sockets are ready, through one edge-triggered epoll.
-- cqueues adds and removes a descriptor for each wait, which is two system calls. Here a socket is added once, and
-- is watched for a hang-up even while nobody reads from it.
local condition = require "cqueues.condition"
local cqueues = require "cqueues"
local ffi = require "ffi"
local system_error = require "moonshard.ffi.system_error"

ffi.cdef [[
  int moonshard_epoll_create(int) __asm__("epoll_create1");
  int moonshard_epoll_ctl(int, int, int, void *) __asm__("epoll_ctl");
  int moonshard_epoll_wait(int, void *, int, int) __asm__("epoll_wait");
]]
local C = ffi.C

local poller = {}

local IN, OUT, ERR, HUP, RDHUP, EDGE, ADD, CLOEXEC = 1, 4, 8, 16, 0x2000, 0x80000000, 1, 0x80000
local BATCH = 256

-- The kernel packs this structure on x86-64 only.
local events = ffi.new(ffi.arch == "x64" and "struct { uint32_t mask; int32_t fd, unused; }[?]"
  or "struct { uint32_t mask, padding; int32_t fd, unused; }[?]", BATCH) --[[@as any]]

---@class moonshard.standalone.Watch
---@field readable boolean bytes may have come; the reader clears it when it has taken them all
---@field hung_up boolean
---@field changed any a condition, signalled when the socket can be read or written
---@field on_hang_up? fun() must not wait

---Weak, since a socket may be dropped without being closed.
---@type table<integer, moonshard.standalone.Watch>
local watches = setmetatable({}, { __mode = "v" })
local epoll

local function dispatch()
  for i = 0, C.moonshard_epoll_wait(epoll.pollfd, events, BATCH, 0) - 1 do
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

---Starts it in a controller, which from then on is never empty.
---@param controller any
function poller.start(controller)
  epoll = { pollfd = C.moonshard_epoll_create(CLOEXEC), events = "r" }
  if epoll.pollfd < 0 then error("cannot make an epoll: " .. system_error(), 0) end
  controller:wrap(function()
    while true do
      cqueues.poll(epoll)
      dispatch()
    end
  end)
end

---Watches a descriptor until it is closed.
---@param fd integer
---@return moonshard.standalone.Watch? watch nil if the poller has not been started, or the kernel has no room
function poller.watch(fd)
  if not epoll then return nil end
  local event = ffi.new(ffi.typeof(events), 1) --[[@as any]]
  event[0].mask, event[0].fd = IN + OUT + RDHUP + EDGE, fd
  if C.moonshard_epoll_ctl(epoll.pollfd, ADD, fd, event) ~= 0 then return nil end
  local watch = { readable = true, hung_up = false, changed = condition.new() }
  watches[fd] = watch
  return watch
end

return poller
