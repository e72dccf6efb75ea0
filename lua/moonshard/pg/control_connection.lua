-- A short-lived connection for the engine's own work, such as the commit protocol. It is outside the pool, so it never
-- waits for a slot that its caller holds, and it has none of a user's settings.
local connections = require "moonshard.pg.connection"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local result = require "moonshard.pg.result"

local control_connection = {}

local CONNECT_SECONDS, REPLY_SECONDS, LOCK_SECONDS = 3, 5, 2
local NO_SUCH_GID, GID_IS_BUSY = "42704", "55000"
local BUSY_ATTEMPTS, BUSY_PAUSE = 20, 0.01

---@class moonshard.ControlConnection
---@field source moonshard.Source
---@field host moonshard.Host
---@field connection moonshard.Connection
---@field lock_seconds number how long a statement waits for a lock
---@field deadline? number for all its work
local ControlConnection = {}
ControlConnection.__index = ControlConnection

---@param source moonshard.Source
---@param host moonshard.Host
---@param seconds? number the most to wait for the connection
---@return moonshard.ControlConnection
function control_connection.open(source, host, seconds)
  local limits = setmetatable(
    { connect_timeout = math.min(source.pool.connect_timeout, seconds or CONNECT_SECONDS) }, { __index = source.pool })
  local connection = connections.open(setmetatable({ pool = limits }, { __index = source }), host)
  return setmetatable({ source = source, host = host, connection = connection, lock_seconds = LOCK_SECONDS },
    ControlConnection)
end

---Calls a function with a new control connection, and closes that afterwards.
---@param source moonshard.Source
---@param host moonshard.Host
---@param fn fun(control: moonshard.ControlConnection, ...: any): any
---@param ... any
---@return any
function control_connection.run(source, host, fn, ...)
  local self = control_connection.open(source, host)
  local ok, outcome = pcall(fn, self, ...)
  self:close()
  if not ok then error(outcome, 0) end
  return outcome
end

---Like `run`, on a pool's connection, which stays open.
---@param connection moonshard.Connection
---@param deadline? moonshard.Deadline that of the statement which waits for the connection
---@param fn fun(control: moonshard.ControlConnection, ...: any): any
---@param ... any
---@return any
function control_connection.borrow(connection, deadline, fn, ...)
  local self = setmetatable({
    source = connection.source, host = connection.host, connection = connection, lock_seconds = LOCK_SECONDS,
    deadline = deadline and deadline.deadline,
  }, ControlConnection)
  local completed = connection.completed
  local ok, outcome = pcall(fn, self, ...)
  connection.channel.deadline, connection.completed = nil, completed
  if not ok then error(deadline and deadline:failure() or outcome, 0) end
  return outcome
end

local function check_open(self)
  if not self.connection:is_closed() then return end
  errors.raise("connection_lost", 'data source "%s": the connection was lost', self.source.name)
end

local function exchange(self, places)
  local connection, replies = self.connection, {}
  connection.channel.deadline = math.min(self.host.now() + REPLY_SECONDS, self.deadline or math.huge)
  local leg = { source = self.source.name, connection = connection, places = places }
  return fanout.exchange(self.host, { leg }, replies), replies[1]
end

---@alias moonshard.ControlResult { rows: any[][], count: integer? }

local function transact(self, mode, statements, ending)
  check_open(self)
  local connection, places = self.connection, { 0, 0, 0 }
  connection:queue("BEGIN ISOLATION LEVEL READ COMMITTED " .. mode)
  connection:queue("SET LOCAL search_path = pg_catalog, pg_temp")
  connection:queue(("SET LOCAL lock_timeout = %d"):format(self.lock_seconds * 1000))
  for i, statement in ipairs(statements) do
    connection:queue(statement[1], statement[2])
    places[#places + 1] = i == #statements and 1 or 0
  end
  connection:queue(ending or "COMMIT")
  places[#places + 1] = 0
  local failure, reply = exchange(self, places)
  if not failure then return result.raw(cursor.buffered(reply)) end
  if not connection:is_closed() then
    connection:queue("ROLLBACK")
    exchange(self, { 0 })
  end
  error(failure, 0)
end

---Runs a statement in a transaction of its own. All of it is sent at once, so a stalled caller holds no lock.
---@param sql string
---@param params? table
---@param ending? "ROLLBACK"
---@return moonshard.ControlResult
function ControlConnection:query(sql, params, ending)
  return transact(self, "READ WRITE", { { sql, params } }, ending)
end

---Like `query` in a read-only transaction, which a standby accepts too.
---@param sql string
---@param params? table
---@return moonshard.ControlResult
function ControlConnection:read(sql, params)
  return transact(self, "READ ONLY", { { sql, params } })
end

---Like `query`, for several statements in one transaction.
---@param statements { [1]: string, [2]: table? }[] each one's SQL and parameters
---@param mode? "READ ONLY"
---@return moonshard.ControlResult result the last one's
function ControlConnection:batch(statements, mode)
  return transact(self, mode or "READ WRITE", statements)
end

---@param gid string as `decisions.gid` makes it
---@param commits boolean
---@return string
function control_connection.ending(gid, commits)
  return ("%s PREPARED '%s'"):format(commits and "COMMIT" or "ROLLBACK", gid)
end

---Ends a prepared transaction.
---@param gid string
---@param commits boolean
---@return boolean ended false if it was not there: whoever ended it had the same decision
function ControlConnection:finish(gid, commits)
  local failure
  for _ = 1, BUSY_ATTEMPTS do
    check_open(self)
    self.connection:queue(control_connection.ending(gid, commits))
    failure = exchange(self, { 0 })
    if not failure or failure.sqlstate == NO_SUCH_GID then return not failure end
    if failure.sqlstate ~= GID_IS_BUSY then break end
    self.host.sleep(BUSY_PAUSE)
  end
  error(failure, 0)
end

function ControlConnection:close()
  self.connection:close()
end

return control_connection
