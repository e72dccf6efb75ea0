-- Listening sockets, and the streams that they accept. A request and its answer cost one recv and one send.
local cqueues = require "cqueues"
local cqueues_socket = require "cqueues.socket"
local errno = require "cqueues.errno"
local ffi = require "ffi"
local lfs = require "lfs"
local poller = require "moonshard.standalone.poller"
local tls = require "moonshard.standalone.tls"

-- It declares the system calls.
require "moonshard.standalone.socket"
local C = ffi.C

local MSG_NOSIGNAL, SOL_SOCKET, SO_KEEPALIVE, SHUT_RDWR, CHUNK_SIZE = 0x4000, 1, 9, 2, 65536
local MAX_PATH = 107
-- No more is written at once, since cqueues keeps a buffer of that size for as long as the client stays.
local TLS_RECORD_SIZE = 16384
-- So that a client whose machine has vanished is noticed in two minutes: TCP_KEEPIDLE, TCP_KEEPINTVL and TCP_KEEPCNT.
local IPPROTO_TCP, KEEPALIVE = 6, { [4] = 60, [5] = 10, [6] = 6 }
-- A client that never makes us wait gives way to the others after this many reads and writes.
local TURN = 16

local chunk = ffi.new("char[?]", CHUNK_SIZE)

---@class moonshard.standalone.Stream
---@field owner any the cqueues socket, which owns the descriptor
---@field fd integer
---@field watch moonshard.standalone.Watch
---@field address? string the peer's; nil on a Unix socket
---@field is_secure boolean
---@field streak integer reads and writes since it last waited
local Stream = {}
Stream.__index = Stream

local function wait(self, deadline)
  self.streak = 0
  if not deadline then
    cqueues.poll(self.watch.changed)
    return true
  end
  local left = deadline - cqueues.monotime()
  if left > 0 then cqueues.poll(self.watch.changed, left) end
  return left > 0
end

local function take_turns(self)
  self.streak = self.streak + 1
  if self.streak < TURN then return end
  self.streak = 0
  cqueues.sleep(0)
end

---@return boolean? arrived nil at the end of the stream
local function read(self, into)
  local watch = self.watch
  if self.is_secure then
    local bytes, failure = tls.read(self.owner)
    if failure then return nil end
    watch.readable = bytes ~= nil
    into:put(bytes or "")
    return watch.readable
  end
  local size = C.moonshard_recv(self.fd, chunk, CHUNK_SIZE, 0)
  if size == 0 or size < 0 and ffi.errno() ~= errno.EAGAIN then return nil end
  watch.readable = size == CHUNK_SIZE or watch.hung_up
  if size > 0 then into:putcdata(chunk, size) end
  return size > 0
end

---Adds what has arrived to a buffer, after one wait if nothing has. It may add nothing.
---@param into string.buffer
---@param deadline? number
---@return boolean is_open false at the end of the stream, and at the deadline
function Stream:receive(into, deadline)
  if not self.watch.readable and not wait(self, deadline) then return false end
  if not self.watch.readable then return true end
  take_turns(self)
  return read(self, into) ~= nil
end

---Makes a waiting `receive` return.
function Stream:wake()
  self.watch.changed:signal()
end

---@return boolean? done nil if the peer is gone
local function write(self, from)
  if self.is_secure then
    local bytes = ffi.string(from:ref(), math.min(#from, TLS_RECORD_SIZE))
    local sent, done, failure = tls.write(self.owner, bytes, 0)
    if failure then return nil end
    from:skip(sent)
    return done
  end
  local size = C.moonshard_send(self.fd, from, #from, MSG_NOSIGNAL)
  if size < 0 and ffi.errno() ~= errno.EAGAIN then return nil end
  if size > 0 then from:skip(size) end
  return #from == 0
end

---Empties a buffer into the socket, and waits while the peer takes no more.
---@param from string.buffer
---@param deadline? number
---@return boolean sent
function Stream:send(from, deadline)
  take_turns(self)
  local done = write(self, from)
  while not done or #from > 0 do
    if done == nil or not done and not wait(self, deadline) then return false end
    done = write(self, from)
  end
  return true
end

---@param context any from `tls.server_context`
---@param deadline number
---@return boolean secured
function Stream:start_tls(context, deadline)
  self.is_secure = self.owner:starttls(context, math.max(0, deadline - cqueues.monotime())) and true or false
  self.watch.readable = true
  return self.is_secure
end

---From another coroutine: makes every read and write fail.
function Stream:shut_down()
  C.moonshard_shutdown(self.fd, SHUT_RDWR)
end

function Stream:close()
  self.fd, self.watch.on_hang_up = -1, nil
  self.owner:close()
end

local function return_error(_, _, code)
  return code
end

local function set_option(fd, level, name, value)
  C.moonshard_setsockopt(fd, level, name, ffi.new("int[1]", value), ffi.sizeof("int"))
end

---@return moonshard.standalone.Stream?
local function stream_of(owner)
  owner:onerror(return_error)
  local fd, family, address = owner:pollfd(), owner:peername()
  local watch = family and poller.watch(fd)
  if not watch then
    owner:close()
    return nil
  end
  local stream = setmetatable({ owner = owner, fd = fd, watch = watch, is_secure = false, streak = 0 }, Stream)
  if family ~= cqueues_socket.AF_UNIX then
    stream.address = tostring(address):gsub("^::ffff:(%d+%.)", "%1")
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1)
    for name, value in pairs(KEEPALIVE) do set_option(fd, IPPROTO_TCP, name, value) end
  end
  return stream
end

---@class moonshard.standalone.Listener
---@field owner any
---@field pollfd integer read by cqueues.poll, like `events`
---@field events string
---@field port? integer
---@field path? string
local Listener = {}
Listener.__index = Listener

---Waits until a client is there, or the listener is closed.
function Listener:wait()
  cqueues.poll(self)
end

---Never waits.
---@return moonshard.standalone.Stream? stream
---@return string? failure nil too if another process was quicker
function Listener:accept()
  local owner, code = self.owner:accept({ nodelay = not self.path }, 0)
  if owner then return stream_of(owner) end
  local is_nobody_there = code == errno.ETIMEDOUT or code == errno.EAGAIN or code == errno.ECONNABORTED
  return nil, not is_nobody_there and errno.strerror(code) or nil
end

function Listener:close()
  if self.pollfd < 0 then return end
  cqueues.cancel(self.pollfd)
  self.pollfd = -1
  self.owner:close()
end

local listener = {}

---Connects to a Unix socket.
---@param path string
---@return moonshard.standalone.Stream?
function listener.connect(path)
  local owner = cqueues_socket.connect { path = path }
  owner:onerror(return_error)
  if owner:connect(1) then return stream_of(owner) end
  owner:close()
end

-- A server that was killed leaves its socket's file behind. Nothing else is ever removed.
local function remove_if_stale(path)
  if lfs.symlinkattributes(path, "mode") ~= "socket" then return end
  local probe = cqueues_socket.connect { path = path }
  probe:onerror(return_error)
  local _, code = probe:connect(1)
  probe:close()
  if code == errno.ECONNREFUSED then os.remove(path) end
end

---@param address { host?: string, port?: integer, path?: string } port 0 takes any that is free
---@return moonshard.standalone.Listener? listener
---@return string? failure
function listener.open(address)
  local path = address.path
  if path and #path > MAX_PATH then return nil, ("the path is longer than %d bytes"):format(MAX_PATH) end
  if path then remove_if_stale(path) end
  -- As with PostgreSQL, any local user may connect, and the password decides.
  local owner, code = cqueues_socket.listen(path and { path = path, mask = "0" }
    or { host = address.host, port = address.port, reuseaddr = true, reuseport = false })
  if not owner then return nil, errno.strerror(code) end
  owner:onerror(return_error)
  local ok
  ok, code = owner:listen()
  if not ok then
    owner:close()
    return nil, errno.strerror(code)
  end
  local port = not path and select(3, owner:localname()) or nil
  local self = { owner = owner, pollfd = owner:pollfd(), events = "r", port = port, path = path }
  return (setmetatable(self, Listener))
end

return listener
