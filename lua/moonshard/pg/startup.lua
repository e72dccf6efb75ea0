-- Connects to a data source and takes the session as far as its first ReadyForQuery.
local auth = require "moonshard.pg.auth"
local channels = require "moonshard.pg.channel"
local errors = require "moonshard.errors"

local startup = {}

local PROTOCOL_3_0 = "\0\3\0\0"
local CANCEL_REQUEST, CANCEL_SECONDS = "\4\210\22\46", 1
local PLAIN_TEXT_MODES = { disable = true, allow = true, prefer = true }

local function cannot_connect(source, why)
  local failure = errors.new(errors.sqlstate.cannot_connect,
    ('data source "%s": cannot connect to %s:%d: %s'):format(source.name, source.host, source.port, why))
  failure.source = source.name
  error(failure, 0)
end

local function demands_tls(options)
  if options.sslmode then return not PLAIN_TEXT_MODES[options.sslmode] end
  return options.ssl ~= nil and options.ssl ~= "false"
end

local function startup_message(source, options)
  local parts = { PROTOCOL_3_0 }
  local function add(name, setting)
    if not setting then return end
    if setting:find("%z") then cannot_connect(source, name .. " holds a NUL byte") end
    parts[#parts + 1] = name .. "\0" .. setting .. "\0"
  end
  add("user", source.user)
  add("database", source.database)
  add("application_name", options.application_name or options.ApplicationName or "moonshard")
  add("options", options.options)
  add("search_path", options.currentSchema)
  -- Floats are then printed exactly, whatever the server, the database, the role or `options` say.
  add("extra_float_digits", "1")
  add("client_encoding", channels.REQUIRED_SETTINGS.client_encoding)
  add("standard_conforming_strings", channels.REQUIRED_SETTINGS.standard_conforming_strings)
  return table.concat(parts) .. "\0"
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
  return cancel_key
end

---@param source moonshard.Source
---@param host moonshard.Host
---@param lease? moonshard.Lease
---@return moonshard.Channel channel
---@return string? cancel_key the server's BackendKeyData
function startup.connect(source, host, lease)
  local options = source.options or {}
  if demands_tls(options) then cannot_connect(source, "its URL demands TLS, which is not supported") end
  local message = startup_message(source, options)
  local deadline = host.now() + source.pool.connect_timeout
  local socket, why = host.connect(source.host, source.port, deadline, lease)
  if not socket then cannot_connect(source, why) end
  local channel = channels.new(socket --[[@as moonshard.Socket]], source.name)
  channel.deadline = deadline
  local ok, outcome = pcall(handshake, channel, source, message)
  if not ok then
    channel:close()
    if errors.is(outcome) and outcome.sqlstate == errors.sqlstate.connection_lost then
      outcome.sqlstate = errors.sqlstate.cannot_connect
    end
    error(outcome, 0)
  end
  channel.deadline = nil
  return channel, outcome
end

---Asks a server to cancel a session's statement. It gives no answer, and a failure is ignored.
---@param source moonshard.Source
---@param host moonshard.Host
---@param cancel_key string
function startup.cancel(source, host, cancel_key)
  local deadline = host.now() + CANCEL_SECONDS
  local socket = host.connect(source.host, source.port, deadline)
  if not socket then return end
  local channel = channels.new(socket, source.name)
  channel.deadline = deadline
  pcall(channel.send, channel, "", CANCEL_REQUEST .. cancel_key)
  channel:close()
end

return startup
