-- A stream socket for the nginx host: a cosocket while a request uses it, and a keepalive pool of one in between.
local clock = require "moonshard.nginx.clock"
local context = require "moonshard.nginx.context"
local cosockets = require "moonshard.nginx.cosockets"
local duplex = require "moonshard.nginx.duplex"
local thread_cache = require "moonshard.nginx.thread_cache"

local CHUNK_SIZE = 65536
-- OpenResty's LuaJIT hashes only samples of a string of 128 bytes or more. Short replies that differ in a few bytes
-- then collide, and making each string costs tens of microseconds. So a reply's first bytes are taken in small pieces.
local FULLY_HASHED_SIZE, SHORT_REPLY_SIZE = 127, 1024
-- The kernel's buffers take this much even if the server reads nothing.
local UNBLOCKED_SIZE = 16 * 1024
-- A server that is never behind would otherwise keep the worker from its other requests.
local BYTES_PER_TURN, TURN_PAUSE = 1024 * 1024, 0.001
-- A pool's name overrides the address. This one cannot be parsed, so a pool that has lost its connection opens none.
local NO_ADDRESS = "unix:"
local LONGEST_KEEPALIVE = 2 ^ 21
local ONE_WAY_READ_MS = 20

---@class moonshard.nginx.Socket: moonshard.Socket
---@field raw? any the cosocket; nil while parked and once closed
---@field request? number the address of the request that has it
---@field keepalive { pool: string }
---@field parked boolean
---@field resolving_until? number a cosocket looks closed while nginx looks up its address
---@field resolving_for? table the identity of the request that waits for that
---@field early? string[] what arrived while `send` was blocked
---@field turn_bytes integer received since the last pause
local Socket = {}
Socket.__index = Socket

local name_prefix, named = ("moonshard:%p:"):format(Socket), 0

local function set_deadline(self, deadline)
  local timeout = clock.milliseconds_until(deadline)
  cosockets.set_timeouts(self.raw, timeout, timeout)
end

---@return string? why the caller cannot use the socket
local function obstacle(self)
  if not self.raw then return "closed" end
  if self.request ~= context.address() then return "it belongs to another request" end
  return context.obstacle()
end

function Socket:send(bytes, deadline, gives_up, one_way)
  local why = obstacle(self)
  if why then return nil, why end
  local raw, timeout = self.raw, clock.milliseconds_until(deadline)
  self.turn_bytes = 0
  local sent
  if one_way or #bytes > UNBLOCKED_SIZE then
    cosockets.set_timeouts(raw, timeout, one_way and ONE_WAY_READ_MS or timeout)
    sent, why, self.early = duplex.send(raw, bytes, self.early, gives_up, one_way)
  else
    cosockets.set_timeouts(raw, timeout, raw.read_ms or timeout)
    sent, why = raw:send(bytes)
  end
  if sent then return true end
  return nil, why
end

function Socket:receive(deadline, seconds)
  local early, why = self.early, obstacle(self)
  if why then return nil, why end
  if early then
    self.early = nil
    return table.concat(early)
  end
  if self.turn_bytes >= BYTES_PER_TURN then
    self.turn_bytes = 0
    ngx.sleep(TURN_PAUSE)
    return self:receive(deadline, seconds)
  end
  if deadline and clock.now() >= deadline then return nil, "timeout" end
  local timeout = clock.milliseconds_until(deadline)
  local is_sooner = seconds and seconds * 1000 < timeout
  cosockets.set_timeouts(self.raw, timeout, is_sooner and seconds * 1000 or timeout)
  local bytes
  bytes, why = self.raw:receiveany(self.turn_bytes < SHORT_REPLY_SIZE and FULLY_HASHED_SIZE or CHUNK_SIZE)
  if not bytes then return nil, is_sooner and why == "timeout" and "quiet" or why end
  self.turn_bytes = self.turn_bytes + #bytes
  return bytes
end

local function set_certificate(raw, pem)
  if not raw.setclientcert then
    return nil, "this nginx cannot send a client certificate: that needs a lua-nginx-module with setclientcert"
  end
  -- Loaded late, since an nginx that is built without TLS lacks its functions.
  local ssl = require "ngx.ssl"
  local chain, no_chain = ssl.parse_pem_cert(pem.chain)
  local key, no_key = ssl.parse_pem_priv_key(pem.key)
  if not (chain and key) then return nil, "cannot use the client certificate: " .. (no_chain or no_key) end
  return raw:setclientcert(chain, key)
end

-- A cosocket trusts what lua_ssl_trusted_certificate names, and checks the name that it sends for SNI.
function Socket:start_tls(options, deadline)
  if options.root_file then
    return nil, "nginx cannot read sslrootcert: name the file in lua_ssl_trusted_certificate, and say "
      .. "sslrootcert=system"
  end
  if options.certificate then
    local is_set, why = set_certificate(self.raw, options.certificate)
    if not is_set then return nil, why end
  end
  local is_address = options.host:find("^[%d.]+$") or options.host:find(":", 1, true)
  local names_host = options.verifies_name or not (options.verifies_chain or is_address)
  set_deadline(self, deadline)
  local secured, why = self.raw:sslhandshake(false, names_host and options.host or nil, options.verifies_chain)
  if not secured then return nil, why end
  -- A handshake that never had to wait reports success even when the check has failed and closed the socket.
  if not self.raw:getreusedtimes() then return nil, "an untrusted certificate, or a host name mismatch" end
  return true
end

function Socket:park(seconds)
  local raw = self.raw
  if not raw or self.early or self.request ~= context.address() then return false end
  if not raw:setkeepalive(seconds < LONGEST_KEEPALIVE and math.ceil(seconds * 1000) or 0, 1) then return false end
  self.raw, self.parked = nil, true
  cosockets.give_back(self.request, raw)
  return true
end

function Socket:resume()
  if not self.parked or context.obstacle() then return false end
  self.parked = false
  local address = context.address()
  local raw = cosockets.take(address)
  if not raw:connect(NO_ADDRESS, self.keepalive) then return false end
  self.raw, self.request = raw, address
  return true
end

local function close_parked(_, self)
  if self:resume() then self:close() end
end

-- Only its own request may close a cosocket. nginx closes the others when their requests end.
function Socket:close()
  local raw = self.raw
  self.raw = nil
  if raw and self.request == context.address() then raw:close() end
  if self.parked and context.address() then ngx.timer.at(0, close_parked, self) end
end

---Any request may ask: `getreusedtimes` is the one method of a cosocket that does not check its caller.
---@param thread? thread its user, if only that one can give it back
---@return boolean
function Socket:is_abandoned(thread)
  if not self.raw then return true end
  if not self.raw:getreusedtimes() then
    if clock.now() >= (self.resolving_until or 0) then return true end
    if self.resolving_for ~= context.request() then return false end
  end
  -- Its request is alive, so here that address names no other.
  return thread ~= nil and self.request == context.address() and context.has_ended(thread)
end

---A quicker `is_abandoned`, which looks only at a socket that may be the running request's.
---@param thread? thread
---@return boolean
function Socket:was_killed(thread)
  return thread ~= nil and self.request == context.address() and self:is_abandoned(thread)
end

local function address_of(host, port)
  if host:sub(1, 1) == "/" then return ("unix:%s/.s.PGSQL.%d"):format(host, port) end
  if host:find(":", 1, true) then return "[" .. host .. "]", port end
  -- nginx reads no /etc/hosts.
  if host == "localhost" then return "127.0.0.1", port end
  return host, port, not host:find("^[%d.]+$")
end

local socket = {}

---@param host string a name, an address, or the folder of a Unix socket
---@param port integer
---@param deadline number
---@param lease? moonshard.Lease
---@return moonshard.Socket? socket
---@return string? failure
function socket.connect(host, port, deadline, lease)
  local why = context.obstacle()
  if why then return nil, why end
  thread_cache.disable()
  local address, number, is_name = address_of(host, port)
  local raw = ngx.socket.tcp()
  named = named + 1
  local self = setmetatable({
    raw = raw, request = context.address(), keepalive = { pool = name_prefix .. named }, parked = false,
    resolving_until = is_name and deadline + 1 or nil, resolving_for = is_name and context.request() or nil,
    turn_bytes = 0,
  }, Socket)
  if lease then lease.socket = self end
  set_deadline(self, deadline)
  local connected
  if number then
    connected, why = raw:connect(address, number, self.keepalive)
  else
    connected, why = raw:connect(address, self.keepalive)
  end
  self.resolving_until, self.resolving_for = nil, nil
  if connected then return self end
  return nil, why
end

return socket
