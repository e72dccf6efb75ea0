-- An object with the methods of pgmoon's `Postgres`. Its "connection" is a session of the engine.
local NULL = require "moonshard.pgmoon.null"
local bytea = require "moonshard.values.bytea"
local engines = require "moonshard.pgmoon.engines"
local errors = require "moonshard.util.errors"
local escape = require "moonshard.pgmoon.escape"
local parameters = require "moonshard.pgmoon.parameters"
local query = require "moonshard.pgmoon.query"
local results = require "moonshard.pgmoon.results"

---@class moonshard.pgmoon.Config
---@field rules? string the path of a rules file
---@field engine? moonshard.Engine in place of `rules`
---@field convert_null? boolean
---@field on_connect? fun(session: moonshard.Session)

---@class moonshard.pgmoon.Connection
---@field session moonshard.Session
---@field notices? string[] of the running query
---@field thread? thread the one that is in a query

---@class moonshard.pgmoon.Client
---@field config moonshard.pgmoon.Config
---@field convert_null? boolean
---@field NULL any
---@field PG_TYPES table<integer, string>
---@field type_deserializers table<string, moonshard.pgmoon.Deserializer>
---@field type_serializers table<string, function>
---@field sock_type string
---@field busy boolean `pgmoon.pool` reads it
---@field sqlstate? string of the latest query's failure
---@field engine? moonshard.Engine from the first `connect` on
---@field time_limit? number seconds
---@field moonshard_connections? table<moonshard.pgmoon.Client, moonshard.pgmoon.Connection> outside nginx
local Client = {
  NULL = NULL, PG_TYPES = results.TYPES, type_deserializers = results.DESERIALIZERS,
  type_serializers = parameters.SERIALIZERS, sock_type = "moonshard", busy = false,
}
Client.__index = Client

local NO_RULES = 'the configuration names no rules file: give it `rules = "rules.yaml"`, or an `engine`'
local NOT_CONNECTED = "not connected"

---@param config? moonshard.pgmoon.Config
---@return moonshard.pgmoon.Client
function Client.new(config)
  config = config or {}
  return setmetatable({ config = config, convert_null = config.convert_null }, Client)
end

-- In nginx they are kept with the request. So even a client that outlives its request, such as one in a module's
-- variable, cannot take a transaction or a setting to the next.
---@return table<moonshard.pgmoon.Client, moonshard.pgmoon.Connection>
local function connections(self)
  local identify = self.engine and self.engine.pools.host.request
  local holder = identify and identify() or self
  holder.moonshard_connections = holder.moonshard_connections or {}
  return holder.moonshard_connections
end

local function check_free(connection)
  if connection.thread and coroutine.status(connection.thread) ~= "dead" then error("pgmoon: connection is busy", 3) end
end

---Starts a session. The engine connects to a data source when a statement needs it.
---@return true? connected
---@return string? message
function Client:connect()
  local config = self.config
  local message = NO_RULES ---@type string?
  self.engine = config.engine
  if config.rules and not self.engine then self.engine, message = engines.of(config.rules) end
  if not self.engine then return nil, message end
  self:disconnect()
  local connection = { session = self.engine:session() } ---@type moonshard.pgmoon.Connection
  connection.session:on_notice(function(notice)
    connection.notices = connection.notices or {}
    table.insert(connection.notices, query.describe(notice.severity, notice))
  end)
  if config.on_connect then config.on_connect(connection.session) end
  connections(self)[self] = connection
  return true
end

---Ends the session, and rolls back a transaction that is still open.
---@return integer? one
---@return string? message
function Client:disconnect()
  local open = connections(self)
  local connection = open[self]
  if not connection then return nil, NOT_CONNECTED end
  check_free(connection)
  open[self] = nil
  connection.session:close()
  return 1
end

---The same as `disconnect`, since the engine pools its own connections.
---@return integer? one
---@return string? message
function Client:keepalive()
  return self:disconnect()
end

---@param milliseconds? number how long a statement may take; nil or 0 for no limit but the rules'
function Client:settimeout(milliseconds)
  if milliseconds ~= nil and type(milliseconds) ~= "number" then error("the timeout must be in milliseconds", 2) end
  self.time_limit = milliseconds and milliseconds > 0 and milliseconds / 1000 or nil
end

local function run(self, sql, params, types)
  local connection = connections(self)[self]
  if not connection then return nil, NOT_CONNECTED end
  if sql:find("\0", 1, true) then return nil, "invalid null byte in query" end
  check_free(connection)
  connection.thread, connection.notices, connection.session.time_limit = coroutine.running(), nil, self.time_limit
  self.busy = true
  local answer, count, failure, position = query.run(self, connection.session, sql, params, types)
  self.busy, self.sqlstate, connection.thread = false, nil, nil
  if not failure then return answer, count, nil, connection.notices end
  local _, message, sqlstate = errors.report(failure)
  self.sqlstate = sqlstate
  message = query.describe("ERROR", { message = message, detail = failure.detail }, position)
  return nil, message, answer, count, nil, connection.notices
end

---@param sql string any number of statements
---@return any ... result, count, nil, notices; or nil, message, partial result, count, nil, notices
function Client:simple_query(sql)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  return run(self, sql)
end

---@param sql string one statement
---@param ... any the values of `$1`, `$2`, ...
---@return any ... as for `simple_query`
function Client:extended_query(sql, ...)
  if type(sql) ~= "string" then error("the statement must be a string", 2) end
  local params, types = parameters.serialize(self, sql, ...)
  if not params then return nil, types end
  return run(self, sql, params, types)
end

---@param sql string
---@param ... any
---@return any ... as for `simple_query`
function Client:query(sql, ...)
  if select("#", ...) == 0 then return self:simple_query(sql) end
  return self:extended_query(sql, ...)
end

---@return nil
---@return string message
function Client.wait_for_notification()
  return nil, "LISTEN is not supported: listen with pgmoon itself, connected to one data source"
end

local function with(shared, key, item)
  local own = {}
  for name, each in pairs(shared) do own[name] = each end
  own[key] = item
  return own
end

---Sets how this client reads a type.
---@param oid integer|string as the default data source's pg_type has it
---@param name string of a deserializer; "string" leaves the text as it is
---@param deserializer? moonshard.pgmoon.Deserializer defines that name
function Client:set_type_deserializer(oid, name, deserializer)
  self.PG_TYPES = with(self.PG_TYPES, tonumber(oid) or error("the type must be given by its OID", 2), name)
  if deserializer then self.type_deserializers = with(self.type_deserializers, name, deserializer) end
end

Client.set_type_oid = Client.set_type_deserializer

---Has hstore values read as tables. It raises if the extension is not installed.
function Client:setup_hstore()
  local found = assert(self:query "SELECT oid FROM pg_catalog.pg_type WHERE typname = 'hstore'")[1]
  if not found then error("there is no type hstore: run CREATE EXTENSION hstore", 2) end
  self:set_type_deserializer(found.oid, "hstore")
end

---@param self? moonshard.pgmoon.Client
---@param item any
---@return string sql
function Client.escape_literal(self, item)
  return self and rawequal(item, self.NULL) and "NULL" or escape.literal(item)
end

function Client.escape_identifier(_, name)
  return escape.identifier(name)
end

function Client.encode_bytea(_, bytes)
  return escape.bytea(bytes)
end

function Client.decode_bytea(_, text)
  return bytea.decode(text)
end

return Client
