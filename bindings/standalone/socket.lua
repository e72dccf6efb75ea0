-- A stream socket for the standalone host.
-- cqueues resolves, connects and schedules. Bytes move by plain system calls, because its buffered reads
-- cost three calls each and its polling outside a controller costs a coroutine.
local buffer = require "string.buffer"
local cqueues = require "cqueues"
local cqueues_socket = require "cqueues.socket"
local errno = require "cqueues.errno"
local ffi = require "ffi"
local now = require "moonshard.ffi.now"
local poller = require "moonshard.standalone.poller"
local tasks = require "moonshard.standalone.tasks"
local timers = require "moonshard.standalone.timers"

-- Private names cannot clash with an application's own declarations. Linux moves less than 2^31 bytes in one call, and
-- an ssize_t would be allocated wherever the call is interpreted.
ffi.cdef [[
  int moonshard_poll(void *, unsigned long, int) __asm__("poll");
  int moonshard_recv(int, void *, size_t, int) __asm__("recv");
  int moonshard_send(int, const void *, size_t, int) __asm__("send");
  int moonshard_shutdown(int, int) __asm__("shutdown");
  int moonshard_setsockopt(int, int, int, const void *, unsigned) __asm__("setsockopt");
]]
local C = ffi.C

local POLLIN, POLLOUT, MSG_NOSIGNAL, SOL_SOCKET, SO_KEEPALIVE = 1, 4, 0x4000, 1, 9
local CHUNK_SIZE, SHUT_RDWR = 65536, 2
local LONGEST_POLL_MS = 2 ^ 31 - 1

local chunk, view = ffi.new("char[?]", CHUNK_SIZE), buffer.new()
local watched = ffi.new("struct { int fd; short events, revents; }") --[[@as any]]
local bytes_type = ffi.typeof("const char *")
-- How often any socket has been waited for.
local waits = 0

---@class moonshard.standalone.Socket: moonshard.Socket
---@field owner any the cqueues socket, which owns the descriptor
---@field pollfd integer read by cqueues.poll; -1 once closed
---@field events string read by cqueues.poll
---@field tls? table moves the bytes, once the socket is secured
---@field watch? moonshard.standalone.Watch once it has waited beside others
---@field sent_at? integer the count of waits at its last send, until it next receives
---@field early string[] what arrived while `send` was blocked
local Socket = {}
Socket.__index = Socket

local function poll(fd, events, milliseconds)
  watched.fd, watched.events = fd, events
  return C.moonshard_poll(watched, 1, milliseconds)
end

local function is_transient(code)
  return code == errno.EAGAIN or code == errno.EINTR
end

---May return early; false once the deadline has passed.
local function wait(self, events, deadline)
  local timeout = deadline and deadline - now()
  if timeout and timeout <= 0 then return false end
  waits = waits + 1
  local limit, timers_have_work = timers.limit(timeout)
  self.events = events == POLLIN and "r" or "rw"
  local controller = not timers_have_work and tasks.event_loop()
  if controller then
    poller.wait(controller, self, limit)
  elseif not timers_have_work and tasks.alone() then
    poll(self.pollfd, events, limit and math.min(math.ceil(limit * 1000), LONGEST_POLL_MS) or -1)
  else
    tasks.await(timers_have_work and timers.poll or cqueues.poll, self, limit)
  end
  return true
end

---@return any bytes a string, or with `may_lend` a shared buffer
---@return string? failure nil too when nothing has arrived
local function read(self, may_lend)
  local watch = self.watch
  if self.tls then
    local bytes, failure = self.tls.read(self.owner)
    if watch then watch.readable = bytes ~= nil or watch.hung_up end
    return bytes, failure
  end
  local size = C.moonshard_recv(self.pollfd, chunk, CHUNK_SIZE, 0)
  if watch then watch.readable = size == CHUNK_SIZE or watch.hung_up end
  if size > 0 then return may_lend and view:set(chunk, size) or ffi.string(chunk, size) end
  if size == 0 then return nil, "closed" end
  local code = ffi.errno()
  return nil, not is_transient(code) and errno.strerror(code) or nil
end

---@return integer sent
---@return boolean done
---@return string? failure
local function write(self, bytes, sent)
  if self.tls then return self.tls.write(self.owner, bytes, sent) end
  local size = C.moonshard_send(self.pollfd, ffi.cast(bytes_type, bytes) + sent, #bytes - sent, MSG_NOSIGNAL)
  if size >= 0 then return sent + size, sent + size == #bytes end
  local code = ffi.errno()
  return sent, false, not is_transient(code) and errno.strerror(code) or nil
end

function Socket:send(bytes, deadline, gives_up)
  local sent, ask_at = 0, nil
  while true do
    local done, why
    sent, done, why = write(self, bytes, sent)
    if why then return nil, why end
    if done then
      self.sent_at = waits
      return true
    end
    ask_at = ask_at or gives_up and now() + 1
    local limit = ask_at and math.min(ask_at, deadline or math.huge) or deadline
    if not wait(self, POLLIN + POLLOUT, limit) then
      why, ask_at = limit == deadline and "timeout" or gives_up and gives_up(), nil
      if why then return nil, why end
    end
    local arrived, failure = read(self)
    if failure then return nil, failure end
    self.early[#self.early + 1] = arrived
  end
end

function Socket:send_at_once(output)
  if self.tls then return false end
  local bytes, size = output:ref()
  local sent = C.moonshard_send(self.pollfd, bytes, size, MSG_NOSIGNAL)
  if sent > 0 then output:skip(sent) end
  self.sent_at = waits
  return sent == size
end

function Socket:receive(deadline, seconds, may_lend)
  if self.early[1] then
    local bytes = table.concat(self.early)
    self.early = {}
    return bytes
  end
  if self.pollfd < 0 then return nil, "closed" end
  -- An answer has probably come if another was waited for meanwhile, and a read costs less than a wait.
  -- What is already decrypted no longer shows on the descriptor.
  local has_had_time = self.sent_at and self.sent_at ~= waits
  self.sent_at = nil
  if (has_had_time or self.tls) and not (deadline and deadline <= now()) then
    local bytes, failure = read(self, may_lend)
    if bytes or failure then return bytes, failure end
  end
  local limit = seconds and math.min(now() + seconds, deadline or math.huge) or deadline
  while wait(self, POLLIN, limit) do
    local bytes, failure = read(self, may_lend)
    if bytes or failure then return bytes, failure end
  end
  return nil, limit == deadline and "timeout" or "quiet"
end

function Socket:start_tls(options, deadline)
  -- Loaded late, since OpenSSL's start-up would slow every run of the command line.
  local tls = require "moonshard.standalone.tls"
  local secured, why = tls.start(self.owner, options, deadline)
  if secured then self.tls = tls end
  return secured, why
end

function Socket:wake()
  C.moonshard_shutdown(self.pollfd, SHUT_RDWR)
end

function Socket:park()
  return not self.early[1]
end

-- A server says nothing to an idle client but goodbye.
function Socket:resume()
  return poller.is_silent(self.watch) or poll(self.pollfd, POLLIN, 0) == 0
end

function Socket:close()
  if self.pollfd < 0 then return end
  self.pollfd, self.tls = -1, nil
  self.owner:close()
  if self.watch then self.watch.changed:signal() end
end

local function return_error(_, _, code)
  return code
end

local socket = {}

---@param host string a name, an address, or the folder of a Unix socket
---@param port integer
---@param deadline number
---@return moonshard.Socket? socket
---@return string? failure
function socket.connect(host, port, deadline)
  local owner, code = cqueues_socket.connect(host:sub(1, 1) == "/"
    and { path = ("%s/.s.PGSQL.%d"):format(host, port) } or { host = host, port = port, nodelay = true })
  if not owner then return nil, errno.strerror(code) end
  owner:onerror(return_error)
  local connected
  connected, code = tasks.await(owner.connect, owner, math.max(0, deadline - now()))
  if not connected then
    owner:close()
    return nil, code == errno.ETIMEDOUT and "timeout" or errno.strerror(code)
  end
  local fd = owner:pollfd()
  C.moonshard_setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, ffi.new("int[1]", 1), ffi.sizeof("int"))
  return setmetatable({ owner = owner, pollfd = fd, events = "r", early = {} }, Socket), nil
end

return socket
