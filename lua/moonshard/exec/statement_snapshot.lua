-- The one snapshot that all the reads of a statement share, inside a READ COMMITTED transaction: the user's, or the one
-- around a write such as INSERT ... SELECT. It shows the transaction's own writes up to that statement.
-- A statement that reads only once needs none. One that locks rows uses it only to find them.
local directory_sql = require "moonshard.exec.directory.sql"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local read_set = require "moonshard.exec.read_set"
local result = require "moonshard.pg.result"
local snapshot_cursor = require "moonshard.txn.snapshot_cursor"
local snapshots = require "moonshard.txn.snapshot"

local statement_snapshot = {}

-- Parsing this locks the tables. It needs no privilege on them, since nothing reads the WITH query.
local LOCK = "WITH moonshard_tables AS (SELECT FROM %s) SELECT"
local CURRENT = "SELECT pg_catalog.txid_current_snapshot()"
local NOT_CURRENT = "could not serialize access: other transactions committed while the nodes of this write read their "
  .. "tables, and the rows cannot be fetched ahead; run it in a REPEATABLE READ transaction"

---@class moonshard.StatementSnapshot
---@field dispatcher moonshard.Dispatcher
---@field transaction moonshard.Transaction
---@field cursor_on table<string, moonshard.SnapshotCursor> by source
---@field in_place boolean as in the read set

-- TRUNCATE and ALTER TABLE can make a table look empty to an older snapshot. So, as in PostgreSQL, locks come first.
local function lock_sql(plan, nodes)
  local tables = {}
  for node in pairs(nodes) do
    for _, use in ipairs(plan.uses) do
      if use.table.nodes[node.index] == node then
        tables[#tables + 1] = quote.name(use.relation.schema) .. "." .. quote.name(node.table)
        break
      end
    end
  end
  table.sort(tables)
  for i, name in ipairs(tables) do tables[i] = ("%s t%d"):format(name, i) end
  return tables[1] and LOCK:format(table.concat(tables, ", "))
end

local function take(dispatcher, plan, reads)
  local cursor_on, units = {}, {}
  local function add(source, sql) units[#units + 1] = sql and { source = source, sql = sql } end
  for _, entry in ipairs(reads.sources) do
    local cursor = snapshot_cursor.new(dispatcher.pools:of(entry.source))
    cursor_on[entry.source] = cursor
    -- A key that a later step routes by is confirmed as of then, so no tenant may move after this snapshot.
    add(entry.source, dispatcher.options.lookups and directory_sql.SHARE_ALL_KEYS)
    add(entry.source, lock_sql(plan, entry.nodes))
    for _, command in ipairs(cursor:declaration()) do add(entry.source, command) end
    -- One server shows each transaction whole, so it needs no gate.
    if not reads.sources[2] then add(entry.source, cursor:move()) end
  end
  local ok, failure = pcall(dispatcher.run, dispatcher, units)
  if not ok then
    for _, cursor in pairs(cursor_on) do cursor:distrust() end
    error(failure, 0)
  end
  if not reads.sources[2] then return cursor_on end
  local branches, command_of = {}, {}
  for source, cursor in pairs(cursor_on) do
    local branch = dispatcher.transaction.branch_on[source]
    branches[#branches + 1], command_of[branch] = branch, cursor:move()
  end
  snapshots.at_one_moment(dispatcher.pools, branches, command_of)
  return cursor_on
end

local function snapshot_for(call)
  local dispatcher = call.session.dispatcher
  local transaction, plan = dispatcher.transaction, dispatcher.options.plan
  if not (transaction and plan) or transaction:keeps_snapshot() then return false end
  if not dispatcher.pools.consistent_reads then return false end
  local reads = read_set.of(call, call.distributed, plan)
  if reads.count < 2 or reads.only_skips then return false end
  return { dispatcher = dispatcher, transaction = transaction, in_place = reads.in_place,
    cursor_on = take(dispatcher, plan, reads) }
end

---The statement's snapshot, which the first call takes.
---@param call moonshard.Execution
---@return moonshard.StatementSnapshot|false snapshot false if it needs none
function statement_snapshot.of(call)
  if call.state[statement_snapshot] == nil then call.state[statement_snapshot] = snapshot_for(call) end
  return call.state[statement_snapshot]
end

---Has queries run under a snapshot, if there is one.
---@param snapshot moonshard.StatementSnapshot|false
---@param units moonshard.SourceSql[] changed in place
---@return moonshard.SourceSql[] units
function statement_snapshot.apply(snapshot, units)
  if not snapshot then return units end
  local with_params = {}
  for _, unit in ipairs(units) do
    if snapshot_cursor.can_open(unit.sql) then
      unit.snapshot = snapshot.cursor_on[unit.source]
        or errors.refuse('this statement also reads data source "%s", where it has no snapshot: use REPEATABLE READ',
          unit.source)
      if unit.params and (unit.params.n or #unit.params) > 0 then with_params[#with_params + 1] = unit end
    end
  end
  for i, description in ipairs(with_params[1] and snapshot.dispatcher:describe_all(with_params) or {}) do
    with_params[i].types = description.param_types
  end
  return units
end

---Like `apply`, for SQL over spooled rows, which needs the snapshot only if it reads tables too.
---@param snapshot moonshard.StatementSnapshot|false
---@param unit moonshard.SourceSql
---@return moonshard.SourceSql unit
function statement_snapshot.apply_in_place(snapshot, unit)
  return statement_snapshot.apply(snapshot and snapshot.in_place and snapshot, { unit })[1]
end

---@param snapshot moonshard.StatementSnapshot
---@return boolean is_current nothing has committed on its servers since it was taken
function statement_snapshot.is_current(snapshot)
  local units = {}
  for source, cursor in pairs(snapshot.cursor_on) do
    table.insert(units, { source = source, sql = CURRENT, snapshot = cursor })
    table.insert(units, { source = source, sql = CURRENT })
  end
  local answers = snapshot.dispatcher:run(units)
  for i = 1, #units, 2 do
    if result.first_column(answers[i])[1] ~= result.first_column(answers[i + 1])[1] then return false end
  end
  return true
end

---A write cannot run under the snapshot, so in `UPDATE a SET ... FROM b` each node reads b as it is by then. That is
---the same only if nothing has committed since. Otherwise this raises, and exec/retries.lua has b fetched ahead.
---@param snapshot moonshard.StatementSnapshot
function statement_snapshot.check_current(snapshot)
  if statement_snapshot.is_current(snapshot) then return end
  local failure = errors.new(errors.sqlstate.serialization_failure, NOT_CURRENT)
  failure.may_be_torn = true
  error(failure, 0)
end

local function close(snapshot)
  for source, cursor in pairs(snapshot.cursor_on) do
    local branch = snapshot.transaction.branch_on[source]
    if branch then cursor:close(branch.connection) end
  end
end

---Runs queries under a new snapshot, which shows what the statement has written so far.
---@param call moonshard.Execution in a transaction that has locked the queries' tables
---@param units moonshard.SourceSql[]
---@return moonshard.Cursor[] answers
function statement_snapshot.read_afresh(call, units)
  local dispatcher, sources, is_listed = call.session.dispatcher, {}, {}
  for _, unit in ipairs(units) do
    sources[#sources + 1] = not is_listed[unit.source] and { source = unit.source, nodes = {} } or nil
    is_listed[unit.source] = true
  end
  local snapshot = { dispatcher = dispatcher, transaction = assert(dispatcher.transaction), in_place = false,
    cursor_on = take(dispatcher, dispatcher.options.plan, { sources = sources }) }
  local answers = dispatcher:run(statement_snapshot.apply(snapshot, units))
  close(snapshot)
  return answers
end

---Call once the statement has opened all its reads. After a failure, the rollback does this.
---@param call moonshard.Execution
function statement_snapshot.release(call)
  if call.state[statement_snapshot] then close(call.state[statement_snapshot]) end
end

return statement_snapshot
