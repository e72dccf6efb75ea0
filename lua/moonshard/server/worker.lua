-- One serving process: accepts clients, logs them in, and hands each to a conversation in a coroutine of its own.
local clients = require "moonshard.server.client"
local conversation = require "moonshard.server.conversation"
local errors = require "moonshard.util.errors"
local host = require "moonshard.standalone.host"
local int32 = require "moonshard.server.int32"
local login = require "moonshard.server.login"
local metrics = require "moonshard.server.metrics"
local peers = require "moonshard.server.peers"
local process = require "moonshard.standalone.process"
local rand = require "openssl.rand"
local startup = require "moonshard.server.startup"
local tls = require "moonshard.standalone.tls"
local users = require "moonshard.server.users"
local wire = require "moonshard.ffi.wire"

local worker = {}

-- A client may send its last statements and close at once, and PostgreSQL runs them. So they get this long.
local HANG_UP_GRACE = 1
local POLL_SECONDS = 0.02
-- How long the cancelled statements of a shutdown have to end.
local LAST_WAIT = 5
-- A client's process id is its serial number times this, plus its worker's number. It fits in 31 bits.
local ID_STEP, MAX_SERIAL = 1000, 2000000

---@class moonshard.Worker
---@field service moonshard.Service
---@field number integer from 1
---@field engine moonshard.Engine
---@field users moonshard.Users
---@field tls_context? any
---@field connected table<moonshard.Client, true>
---@field logged_in table<integer, moonshard.Client> by process id
---@field logging_in table<moonshard.Client, true>
---@field logging_in_count integer
---@field serial integer
---@field stops_at? number when a shutdown ends the transactions that are still open
local Worker = {}
Worker.__index = Worker

local function log(format, ...)
  host.warn("moonshard: " .. format:format(...))
end

local function traced(caught)
  return errors.is(caught) and caught or debug.traceback(tostring(caught), 2)
end

---Cancels the statement of the client that a key names, in whichever worker it is.
---@param key string its process id and its secret
function Worker:cancel(key)
  if #key ~= 8 then return end
  local id = int32.decode(key)
  local client = self.logged_in[id]
  if id % ID_STEP ~= self.number then
    peers.cancel(self.service, id % ID_STEP, key)
  elseif client and client.secret == key:sub(5) then
    -- It begins before this connection closes, so it cannot hit a statement that the client sends after that.
    client.is_cancelled = true
    process.detach(client.session.cancel, client.session)
    host.sleep(0)
  end
end

-- Ends a client from outside its coroutine, which then rolls back.
local function evict(self, client)
  client.is_gone = true
  client.stream:shut_down()
  while self.connected[client] do
    if client.session then client.session:cancel() end
    host.sleep(POLL_SECONDS)
  end
end

local function after_hang_up(self, client)
  host.sleep(HANG_UP_GRACE)
  if self.connected[client] then evict(self, client) end
end

local function client_count(service)
  local total = 0
  for number = 1, service.options.workers do total = total + service.client_counts[number] end
  return total
end

local function end_login(self, client)
  if self.logging_in[client] then self.logging_in[client], self.logging_in_count = nil, self.logging_in_count - 1 end
end

local function admit(self, client)
  local service = self.service
  if self.stops_at then error(errors.new("57P03", "the database system is shutting down"), 0) end
  if client_count(service) >= service.options.max_clients then
    errors.raise("pool_exhausted", "sorry, too many clients already: --max-clients is %d", service.options.max_clients)
  end
  repeat
    self.serial = self.serial % MAX_SERIAL + 1
    client.process_id = self.serial * ID_STEP + self.number
  until not self.logged_in[client.process_id]
  self.logged_in[client.process_id] = client
  service.client_counts[self.number] = service.client_counts[self.number] + 1
  end_login(self, client)
end

local function converse(self, client)
  local options = self.service.options
  local purpose, key = login.open(client, self.tls_context)
  if purpose == "cancel" then self:cancel(assert(key)) end
  if purpose ~= "login" then return end
  if self.tls_context and client.stream.address and not client.stream.is_secure then
    error(errors.new("28000", "this server takes only encrypted connections: use sslmode=require"), 0)
  end
  local user = login.authenticate(client, self.users)
  if not user then return end
  admit(self, client)
  startup.open_session(client, self.engine, user)
  client.deadline, client.max_message, client.secret = nil, options.max_message_size * 2 ^ 20, rand.bytes(4)
  wire.frame(client.output, "K", int32.encode(assert(client.process_id)) .. client.secret)
  conversation.run(client)
end

local function report(client, failure)
  if not errors.is(failure) then
    log("a client's connection ended with an internal error: %s", failure)
    client.output:reset()
    return client:fatal("XX000", "internal error: see the log of moonshard serve")
  end
  if failure.sqlstate == errors.sqlstate.bad_password then
    log("%s, from %s", failure.message:gsub("%c", "?"), client.stream.address or "a Unix socket")
  end
  client:fatal(failure.sqlstate, failure.message)
end

-- Connections that never log in must not use up the descriptors, nor keep real clients out. The oldest gives way.
local function make_room(self)
  if self.logging_in_count < self.service.max_logging_in then return end
  local oldest
  for client in pairs(self.logging_in) do
    if not oldest or client.deadline < oldest.deadline then oldest = client end
  end
  end_login(self, oldest)
  oldest.stream:shut_down()
end

local function serve_client(self, stream)
  local client = clients.new(stream, host.now() + self.service.options.login_timeout)
  make_room(self)
  self.connected[client], self.logging_in[client], self.logging_in_count = true, true, self.logging_in_count + 1
  function stream.watch.on_hang_up()
    process.detach(after_hang_up, self, client)
  end
  if stream.watch.hung_up then stream.watch.on_hang_up() end
  local ok, failure = xpcall(converse, traced, self, client)
  if not ok then pcall(report, client, failure) end
  end_login(self, client)
  if client.process_id then
    self.logged_in[client.process_id] = nil
    self.service.client_counts[self.number] = self.service.client_counts[self.number] - 1
  end
  stream:close()
  if client.session then
    ok, failure = xpcall(client.session.close, traced, client.session)
    if not ok then log("cannot close a client's session: %s", tostring(failure)) end
  end
  self.connected[client] = nil
end

local function is_busier_than_others(self)
  local counts = self.service.client_counts
  return counts[self.number] * self.service.options.workers > client_count(self.service)
end

local function accept_from(self, listener, serve)
  while listener.pollfd >= 0 do
    -- All the workers wake for each client. One that has more than its share lets the others go first.
    if is_busier_than_others(self) then host.sleep(0.002) end
    if listener.pollfd < 0 then return end
    local stream, failure = listener:accept()
    if stream then
      process.detach(serve, self, stream)
      host.sleep(0)
    elseif failure then
      log("cannot accept a client: %s", failure)
      host.sleep(1)
    else
      listener:wait()
    end
  end
end

local function load_credentials(self)
  local options = self.service.options
  self.users = users.new(self.service.sandbox_users or self.engine.rules.users or {})
  if not options.tls_cert then return end
  local context, failure = tls.server_context(options.tls_cert, assert(options.tls_key))
  if context then self.tls_context = context else log("%s", failure) end
end

local function reload(self)
  local ok, message = self.engine:reload()
  if ok then log "the rules are reloaded" else log("the old rules stay in force: %s", message) end
  load_credentials(self)
end

-- SIGTERM lets transactions finish. SIGINT does not.
local function stop(self, seconds)
  self.stops_at = math.min(self.stops_at or math.huge, host.now() + seconds)
  for _, listener in ipairs(self.service.listeners) do listener:close() end
  for client in pairs(self.connected) do
    client.must_leave = true
    if self.logging_in[client] then client.stream:shut_down() else client.stream:wake() end
  end
end

local function wait_for_clients(self, is_over)
  while next(self.connected) and not is_over() do host.sleep(POLL_SECONDS) end
end

local function serve_until_stopped(self)
  local service = self.service
  for _, listener in ipairs(service.listeners) do process.detach(accept_from, self, listener, serve_client) end
  if service.metrics then process.detach(accept_from, self, service.metrics, metrics.serve) end
  if service.inboxes then process.detach(accept_from, self, service.inboxes[self.number], peers.serve) end
  while not self.stops_at do host.sleep(0.1) end
  wait_for_clients(self, function() return host.now() >= self.stops_at end)
  for client in pairs(self.connected) do process.detach(evict, self, client) end
  local gives_up_at = host.now() + LAST_WAIT
  wait_for_clients(self, function() return host.now() >= gives_up_at end)
  self.engine:close()
end

---Serves until a signal stops it.
---@param service moonshard.Service
---@param number integer
---@param engine moonshard.Engine
function worker.run(service, number, engine)
  -- A server soon nears LuaJIT's default of 1,000 traces, at which all compiled code is thrown away.
  jit.opt.start("maxtrace=8000", "maxmcode=16384")
  local self = setmetatable({ service = service, number = number, engine = engine, connected = {}, logged_in = {},
    logging_in = {}, logging_in_count = 0, serial = 0, tls_context = service.tls_context }, Worker)
  load_credentials(self)
  local function on_signal(name)
    if name == "HUP" then return reload(self) end
    stop(self, name == "TERM" and service.options.shutdown_timeout or 0)
  end
  process.run(function() serve_until_stopped(self) end, on_signal, function(failure)
    log("internal error: %s", tostring(failure))
  end)
end

return worker
