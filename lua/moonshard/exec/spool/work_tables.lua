-- The tables that the spools of a write spill into. PREPARE refuses a transaction that has used a temporary table, so
-- these are unlogged ones. The statement creates and drops them in its transaction: no other session sees them, and a
-- failure or a crash leaves none behind.
local ask = require "moonshard.exec.ask"
local quote = require "moonshard.sql.quote"
local random = require "moonshard.ffi.random"
local spools = require "moonshard.exec.spool"
local statement_snapshot = require "moonshard.exec.statement_snapshot"

local work_tables = {}

local SCHEMA = [[
SELECT nspname FROM pg_catalog.pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
  AND pg_catalog.has_schema_privilege(oid, 'CREATE') AND pg_catalog.has_schema_privilege(oid, 'USAGE')
  AND pg_catalog.current_setting('transaction_read_only') = 'off'
ORDER BY nspname <> 'moonshard', nspname LIMIT 1]]
local READER = "CREATE FUNCTION %s() RETURNS SETOF %s LANGUAGE sql VOLATILE ROWS %d AS %s"

---@class moonshard.WorkTables: moonshard.SpillStore
---@field private call moonshard.Execution
---@field private drops moonshard.SourceSql[]
local Tables = {}
Tables.__index = Tables

---@param dispatcher moonshard.Dispatcher
---@param source string
---@return string? schema one in which the role may create tables
function work_tables.schema(dispatcher, source)
  return ask.value(dispatcher, source, SCHEMA)
end

---A session that chose another's name would wait for that one's transaction.
---@param schema string
---@return string sql
function work_tables.new_name(schema)
  return quote.qualified(schema, "moonshard_rows_" .. random.uuid(4, false))
end

---Lets the statement's spools spill, until `drop` is called.
---@param call moonshard.Execution in a transaction
---@return moonshard.WorkTables
function work_tables.open(call)
  call.state[work_tables] = setmetatable({ call = call, drops = {} }, Tables)
  return call.state[work_tables]
end

---@param call moonshard.Execution
---@return moonshard.WorkTables?
function work_tables.of(call)
  return call.state[work_tables]
end

---@param spool moonshard.Spool
---@param source string
---@param targets string a select list over the spool
---@return string? name nil if the role may create tables in no schema there
function Tables:create(spool, source, targets)
  local dispatcher = self.call.session.dispatcher
  local schema = work_tables.schema(dispatcher, source)
  if not schema then return nil end
  local name = work_tables.new_name(schema)
  local create = ("CREATE UNLOGGED TABLE %s AS SELECT %s FROM "):format(name, targets)
  dispatcher:run { spools.unit(source, spool:between(create)) }
  table.insert(self.drops, 1, { source = source, sql = "DROP TABLE " .. name })
  return name
end

---@param filled moonshard.SpillTable
---@param count integer its rows
---@return string from a FROM item that reads it
function Tables:finish(filled, count)
  local dispatcher, source, name = self.call.session.dispatcher, filled.source, filled.name
  local snapshot = statement_snapshot.of(self.call)
  if not (snapshot and snapshot.in_place) then
    dispatcher:run { { source = source, sql = "ANALYZE " .. name } }
    return name
  end
  -- The query will run under the statement's snapshot, which is older than these rows. A volatile function has its own.
  dispatcher:run { { source = source, sql = READER:format(name, name, count, quote.string("TABLE " .. name)) } }
  table.insert(self.drops, 1, { source = source, sql = ("DROP FUNCTION %s()"):format(name) })
  return name .. "()"
end

---Call once nothing reads the tables any more. After a failure, the rollback does this.
function Tables:drop()
  self.call.state[work_tables] = nil
  if self.drops[1] then self.call.session.dispatcher:run(self.drops) end
end

return work_tables
