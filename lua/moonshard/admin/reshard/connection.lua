-- A resharding's own connection to one data source: outside the pools, with no time limits.
local common_sql = require "moonshard.admin.common_sql"
local connections = require "moonshard.pg.connection"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local json = require "cjson"
local result = require "moonshard.pg.result"

local reshard_connection = {}

local SETTINGS = {
  statement_timeout = "0", lock_timeout = "0", idle_in_transaction_session_timeout = "0", idle_session_timeout = "0",
  default_transaction_isolation = "read committed", synchronous_commit = "on", check_function_bodies = "off",
  xmloption = "content", array_nulls = "on", jit = "off",
  row_security = "off", -- a policy must not hide rows silently
}
for name, value in pairs(common_sql.FORMATS) do SETTINGS[name] = value end

-- Writers queue behind a request for a table lock, so it is given up soon, and made again after a pause.
reshard_connection.SHORT_WAIT = "SET LOCAL lock_timeout = 250"
local LOCK_TRIES, PAUSE_SECONDS = 300, 0.5
local IS_CONTENTION = { ["55P03"] = true, ["40P01"] = true }

---@class moonshard.ReshardConnection
---@field name string of the data source
---@field connection moonshard.Connection
---@field current_schema? string
local Connection = {}
Connection.__index = Connection

---@param source moonshard.Source
---@param host moonshard.Host
---@return moonshard.ReshardConnection
function reshard_connection.open(source, host)
  local self = setmetatable({ name = source.name, connection = connections.open(source, host, nil, SETTINGS) },
    Connection)
  self.current_schema = self:value "SELECT pg_catalog.current_schema()"
  return self
end

---Runs statements in one round trip. Unless they begin a transaction, or one is open, they commit together.
---@param statements string[]
---@param params? table for the last one
---@return any[][] rows of the last one
function Connection:run(statements, params)
  local connection, places, replies = self.connection, {}, {}
  if not statements[1] then return {} end
  for i, sql in ipairs(statements) do
    connection:queue(sql, i == #statements and params or nil)
    places[i] = i == #statements and 1 or 0
  end
  local leg = { source = self.name, connection = connection, places = places }
  local failure = fanout.exchange(connection.host, { leg }, replies)
  if not failure then return result.raw(cursor.buffered(replies[1])).rows end
  self:rollback()
  error(failure, 0)
end

---@param sql string
---@param ... any parameters
---@return string? text of the first row's first column; nil for NULL
function Connection:value(sql, ...)
  local row = self:run({ sql }, { ... })[1]
  return row and type(row[1]) == "string" and row[1] or nil
end

---Asks the catalog, with a search path under which PostgreSQL writes every name with its schema.
---@param sql string a query
---@param ... any parameters
---@return table[] rows by column name, without their NULLs
function Connection:catalog(sql, ...)
  local rows = self:run({ "SELECT pg_catalog.set_config('search_path', 'pg_catalog', true)",
    ("SELECT json_strip_nulls(coalesce(json_agg(found), '[]')) FROM (%s) found"):format(sql) }, { ... })
  return json.decode(rows[1][1])
end

---Ends the transaction, if one is open.
function Connection:rollback()
  local status = self.connection.status
  if (status == "open" or status == "failed") and not self.connection:is_closed() then self:run { "ROLLBACK" } end
end

---Runs `fn` for each data source at once, and raises the first failure when all have ended.
---@param by_source table<string, moonshard.ReshardConnection>
---@param fn fun(on: moonshard.ReshardConnection)
function reshard_connection.on_each(by_source, fn)
  local host, tasks, failure = select(2, next(by_source)).connection.host, {}, nil
  for _, on in pairs(by_source) do tasks[#tasks + 1] = host.spawn(fn, on) end
  for _, task in ipairs(tasks) do
    local ok, answer = host.wait(task)
    failure = failure or not ok and answer
  end
  if failure then error(failure, 0) end
end

---Calls `fn` until it gets its locks.
---@param host moonshard.Host
---@param what string that which is locked, for the message
---@param fn function
---@param say? fun(line: string) is told of each new cause of delay, other than a table's lock
function reshard_connection.retry_locks(host, what, fn, say)
  local cause
  for try = 1, LOCK_TRIES do
    local ok, failure = errors.try(fn)
    if ok then return end
    if not IS_CONTENTION[failure.sqlstate] then error(failure, 0) end
    if say and not failure.source and failure.message ~= cause then say("waiting, since " .. failure.message) end
    cause = not failure.source and failure.message or nil
    host.sleep(PAUSE_SECONDS * math.min(try, 4))
  end
  errors.raise("wrong_state", "%s: run this again when it has ended",
    cause or ("a long transaction keeps %s locked"):format(what))
end

---Runs DDL on a table that is in use, and never holds up its writers for long.
---@param table_sql string
---@param statements string[]
function Connection:alter(table_sql, statements)
  -- The first lock stops no writer, and waiting for it makes autovacuum give way.
  local all = { "BEGIN", ("LOCK %s IN SHARE UPDATE EXCLUSIVE MODE"):format(table_sql), reshard_connection.SHORT_WAIT }
  table.move(statements, 1, #statements, #all + 1, all)
  all[#all + 1] = "COMMIT"
  reshard_connection.retry_locks(self.connection.host, self.name .. "." .. table_sql, function() self:run(all) end)
end

return reshard_connection
