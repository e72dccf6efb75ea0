-- Connects to a data source and takes the session as far as its first ReadyForQuery.
local auth = require "moonshard.pg.auth"
local channels = require "moonshard.pg.channel"
local errors = require "moonshard.util.errors"
local failover = require "moonshard.pg.failover"
local health = require "moonshard.pg.health"
local tls = require "moonshard.pg.tls"

local startup = {}

local PROTOCOL_3_0 = "\0\3\0\0"
local CANCEL_REQUEST, CANCEL_SECONDS = "\4\210\22\46", 1
-- What pg_hba.conf answers when it has no line for a connection with, or without, TLS.
local NOT_AUTHORISED = "28000"
-- A shorter wait, which a statement's own limit cut off, says little about the server.
local TELLING_SILENCE = 1
-- When a user that could ask another source looks whether this one has become suspect.
local CHOICE_SECONDS = 0.9
local UNFIT_SETTINGS = [[
SELECT WHERE pg_catalog.current_setting('extra_float_digits')::pg_catalog.int4 < 1
  OR pg_catalog.current_setting('array_nulls') = 'off' OR pg_catalog.current_setting('transform_null_equals') = 'on']]

local function cannot_connect(source, why)
  local failure = errors.new(errors.sqlstate.cannot_connect,
    ('data source "%s": cannot connect to %s:%d: %s'):format(source.name, source.host, source.port, why))
  failure.source = source.name
  return failure
end

local function startup_message(source, settings)
  local parts, options = { PROTOCOL_3_0 }, source.options
  local function add(name, setting)
    if not setting then return end
    if setting:find("%z") then error(cannot_connect(source, name .. " holds a NUL byte"), 0) end
    parts[#parts + 1] = name .. "\0" .. setting .. "\0"
  end
  add("user", source.user)
  add("database", source.database)
  add("application_name", options.application_name or options.ApplicationName or "moonshard")
  add("options", options.options)
  add("search_path", options.currentSchema)
  for name, setting in pairs(settings or {}) do add(name, setting) end
  -- Whatever the server, the database, the role or `options` say, floats must print exactly, and NULL must read as it
  -- does to the router and in gathered rows.
  if not source.pgbouncer then
    add("extra_float_digits", "1")
    add("array_nulls", "on")
    add("transform_null_equals", "off")
  end
  add("client_encoding", channels.REQUIRED_SETTINGS.client_encoding)
  add("standard_conforming_strings", channels.REQUIRED_SETTINGS.standard_conforming_strings)
  return table.concat(parts) .. "\0"
end

-- PgBouncer rejects these settings at start-up, so the server's own must do.
local function check_own_settings(channel)
  channel:send("Q", UNFIT_SETTINGS .. "\0")
  repeat
    local type, body = channel:receive(0)
    if type == "E" then error(channel:server_error(body), 0) end
    if type == "D" then
      channel:fail("refused",
        "behind PgBouncer, extra_float_digits must be 1 or more, array_nulls on and transform_null_equals off")
    end
  until type == "Z"
end

local function handshake(channel, source, message)
  channel:send("", message)
  auth.authenticate(channel, source.user, source.password)
  local cancel_key
  while true do
    local type, body = channel:receive(-1)
    if type == "Z" and body == "I" then break end
    if type == "E" then error(channel:server_error(body), 0) end
    if type ~= "K" then channel:unexpected(type) end
    cancel_key = body
  end
  if not (channel.settings.client_encoding and channel.settings.standard_conforming_strings) then
    channel:fail("refused", "the server does not report client_encoding and standard_conforming_strings")
  end
  if source.pgbouncer then check_own_settings(channel) end
  return cancel_key
end

---@return moonshard.Channel? channel
---@return string? why
---@return boolean? in_handshake
local function open_channel(source, host, transport, deadline, lease)
  local socket, why = host.connect(source.host, source.port, deadline, lease)
  if not socket then return nil, why end
  local channel = channels.new(socket, source.name)
  channel.deadline, channel.max_received = deadline, source.max_result_bytes
  if transport == "plain" then return channel end
  local in_handshake
  channel.secured, why, in_handshake = tls.negotiate(socket, source, transport, deadline)
  if channel.secured ~= nil then return channel end
  channel:close()
  return nil, why, in_handshake
end

---@return moonshard.Channel? channel
---@return any cancel_key or the failure
---@return boolean? try_other the other transport may fare better
local function attempt(source, host, transport, deadline, lease, message)
  local channel, why, in_handshake = open_channel(source, host, transport, deadline, lease)
  if not channel then return nil, cannot_connect(source, why), in_handshake end
  local ok, outcome = pcall(handshake, channel, source, message)
  if ok then
    channel.deadline = nil
    return channel, outcome
  end
  channel:close()
  if not errors.is(outcome) then error(outcome, 0) end
  if outcome.sqlstate == errors.sqlstate.connection_lost then outcome.sqlstate = errors.sqlstate.cannot_connect end
  return nil, outcome, outcome.sqlstate == NOT_AUTHORISED and (transport == "plain" or channel.secured)
end

---@return moonshard.Channel? channel
---@return any cancel_key or the failure
local function try_transports(source, host, deadline, lease, message)
  local failure
  for _, transport in ipairs(tls.attempts(source)) do
    local channel, outcome, try_other = attempt(source, host, transport, deadline, lease, message)
    if channel then return channel, outcome end
    -- The server's own reason says more than its lack of TLS.
    if not (failure and outcome.sqlstate == errors.sqlstate.cannot_connect) then failure = outcome end
    if not try_other or host.now() >= deadline then break end
  end
  return nil, failure
end

---@return moonshard.Channel? channel
---@return any cancel_key or the failure
---@return moonshard.Error? own_failure as for `failover.connect`
local function try_hosts(source, host, deadline, lease, message)
  if not source.addresses then return try_transports(source, host, deadline, lease, message) end
  local channel, outcome, own_failure = failover.connect(source, host, deadline, function(at, turn_ends)
    return try_transports(at, host, turn_ends, lease, message)
  end)
  -- The lease has the socket of the last host that was tried, and a closed one would count as abandoned.
  if channel and lease then lease.socket = channel.socket end
  return channel, outcome, own_failure
end

---Logs in to see whether the server answers, whatever `health` says of it.
---@param source moonshard.Source
---@param host moonshard.Host
---@param deadline number
---@return boolean answered if only with a refusal
---@return moonshard.Channel? channel
---@return string? cancel_key
function startup.ping(source, host, deadline)
  -- No query goes to PgBouncer, where it would queue behind the slow ones.
  local login_only = setmetatable({ pgbouncer = false }, { __index = source })
  local message, current = startup_message(source), failover.current(source)
  if source.pgbouncer and current then
    local halfway = (host.now() + deadline) / 2
    local channel, cancel_key = try_transports(failover.at(login_only, current), host, halfway, nil, message)
    if channel then return true, channel, cancel_key end
  end
  local channel, outcome, own_failure = try_hosts(login_only, host, deadline, nil, message)
  if channel then return true, channel, outcome end
  local why = (own_failure or outcome).message:lower()
  -- Another host's silence may have used up the time.
  if own_failure then deadline = math.huge end
  return host.now() < deadline and not (why:find "no route to host$" or why:find "unreachable$" or why:find "timeout$")
end

---@param source moonshard.Source
---@param host moonshard.Host
---@param lease? moonshard.Lease
---@param settings? table<string, string> more for the session to start with
---@return moonshard.Channel channel
---@return string? cancel_key the server's BackendKeyData
function startup.connect(source, host, lease, settings)
  local message, started, user_deadline = startup_message(source, settings), host.now(), lease and lease.deadline
  local limit = source.pool.connect_timeout
  local deadline = math.min(started + limit, user_deadline and user_deadline.deadline or math.huge)
  local refusal = health.refusal(source, started, deadline)
  local before = failover.current(source)
  if refusal then error(cannot_connect(failover.at(source, before), refusal), 0) end
  local first_deadline = math.min(deadline, started + (user_deadline and user_deadline.has_choice and CHOICE_SECONDS
    or math.huge))
  local channel, outcome = try_hosts(source, host, first_deadline, lease, message)
  local was_cut_short = not channel and first_deadline < deadline and host.now() >= first_deadline
  if was_cut_short and not health.is_suspect(source, host.now()) then
    channel, outcome = try_hosts(source, host, deadline, lease, message)
  end
  if channel then
    health.note_answer(source)
    -- The old server had the session's writes, and the new one may not. The read goes to another member of the group.
    if source.is_replica and before and channel.server ~= before then
      channel:fail("cannot_connect", "the replica has moved to another server")
    end
    return channel, outcome
  end
  local failure, now = outcome, host.now()
  local is_silent = now >= deadline and now - started >= math.min(limit, TELLING_SILENCE)
    or (now >= deadline or was_cut_short) and health.is_silent(source)
  health.note_failure(source, now, is_silent, deadline)
  local stopped = user_deadline and user_deadline:failure()
  if stopped then
    failure.sqlstate, failure.message = stopped.sqlstate, ("%s (%s)"):format(stopped.message, failure.message)
  end
  error(failure, 0)
end

---Asks a server to cancel a session's statement. A failure is not raised.
---@param source moonshard.Source
---@param host moonshard.Host
---@param cancel_key string
---@param own moonshard.Channel the session's. The key goes only to its server, and with TLS if it has that.
---@param confirm_by? number waits until then for the server to hang up, which it does once it has told the session
---@return boolean confirmed
function startup.cancel(source, host, cancel_key, own, confirm_by)
  local deadline = confirm_by or host.now() + CANCEL_SECONDS
  local channel = open_channel(failover.at(source, own.server), host, own.secured and "demand" or "plain", deadline)
  if not channel then return false end
  local sent = pcall(channel.send, channel, "", CANCEL_REQUEST .. cancel_key)
  local confirmed = sent and confirm_by ~= nil and select(2, channel.socket:receive(deadline)) ~= "timeout"
  channel:close()
  return confirmed
end

return startup
