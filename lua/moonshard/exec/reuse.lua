-- Decides which units may run as prepared statements, and what must be equal for two to share one.
-- One that has gone stale must be run again unseen. That is possible outside a transaction, in a read's own, and where
-- session/prepared_in_block.lua says so.
local isolation = require "moonshard.txn.isolation"
local key_types = require "moonshard.exec.catalog.key_types"
local own_statements = require "moonshard.txn.own_statements"
local quote = require "moonshard.sql.quote"

local reuse = {}

---@class moonshard.OwnSql: moonshard.SourceSql
---@field is_own? boolean it stays prepared when the schema cache is forgotten: see txn/own_statements.lua

-- Settings such as search_path and DateStyle change how a statement is parsed, so they are part of its cache key.
-- These are known not to.
local PARSE_ALIKE = { application_name = true, lock_timeout = true, statement_timeout = true }

local UNREAD = "WITH moonshard_key_types AS (%s) "

local prefix_for = setmetatable({}, { __mode = "k" })

local function is_final(dispatcher, connection)
  if not dispatcher.transaction or dispatcher.transaction.is_read then return false end
  -- Code that ran earlier in the transaction may have deallocated the statement.
  return not dispatcher.options.block_run or connection.needs_reset
end

-- For the engine's checks. `admit` rejects SQL with literals such as 'now', which parsing would freeze. Theirs are
-- plain text, so it gets "".
---@return moonshard.Prepared? entry nil if the check is to be sent unprepared
local function check_entry(dispatcher, connection, sql)
  local cache, epoch = connection.prepared, dispatcher.options.epoch
  -- Code that ran on the connection may have deallocated it.
  if not (cache and epoch) or connection.needs_reset then return nil end
  return cache:find(sql, epoch) or cache:admit(sql, epoch, "")
end

local function prefix_of(settings)
  if not prefix_for[settings] then
    local parts = {}
    for _, entry in ipairs(settings) do
      local name = entry.name
      if not (name:find "%." or PARSE_ALIKE[name]) then parts[#parts + 1] = name .. "=" .. entry.value .. "\0" end
    end
    prefix_for[settings] = table.concat(parts)
  end
  return prefix_for[settings]
end

local function key_of(unit, settings)
  local key, types = unit.sql, unit.types
  if settings[1] then key = prefix_of(settings) .. key end
  for i = 1, types and table.maxn(types) or 0 do key = key .. "\0" .. (types[i] or 0) end
  return key
end

-- After ALTER COLUMN ... TYPE text, a prepared `WHERE c = $1` would go on reading '007' as an integer. So we also
-- prepare `SELECT * FROM t`, whose result type then changes, which the server refuses. It is described, never run.
local function guard_sql(unit, uses)
  local tables, seen = {}, {}
  for i = 1, table.maxn(unit.nodes) do
    local node = unit.nodes[i]
    for _, use in ipairs(node and uses or {}) do
      local name = quote.name(use.relation.schema) .. "." .. quote.name(node.table)
      if use.table.nodes[node.index] == node and not seen[name] then
        tables[#tables + 1], seen[name] = ("%s t%d"):format(name, #tables), true
      end
    end
  end
  return tables[1] and "SELECT * FROM " .. table.concat(tables, ", ")
end

---Queues one of the engine's own statements, whose parameter types depend on no table.
---@param dispatcher moonshard.Dispatcher
---@param connection moonshard.Connection
---@param sql string
---@param params? table
function reuse.queue_own(dispatcher, connection, sql, params)
  local cache, epoch = connection.prepared, dispatcher.options.epoch
  if not (cache and epoch) or is_final(dispatcher, connection) then return connection:queue(sql, params) end
  local entry = cache:find(sql, epoch) or cache:admit(sql, epoch, sql)
  if entry then return connection:queue_prepared(entry, sql, params) end
  connection:queue(sql, params)
end

---Queues a check of definitions or of keys. No table decides the types of its parameters and columns, so it cannot go
---stale, and is prepared even in a transaction.
---@param dispatcher moonshard.Dispatcher
---@param connection moonshard.Connection
---@param sql string
---@param params? table
function reuse.queue_check(dispatcher, connection, sql, params)
  local entry = check_entry(dispatcher, connection, sql)
  if entry then return connection:queue_prepared(entry, sql, params) end
  connection:queue(sql, params)
end

---Like `queue_check`, but uses the check's `on_change` where it can.
---@param dispatcher moonshard.Dispatcher
---@param connection moonshard.Connection
---@param check { sql: string, on_change: string?, reads_catalog: boolean?, params: table? }
---@return moonshard.Prepared? entry that of `on_change`, if it was used
function reuse.queue_table_check(dispatcher, connection, check)
  local sql = check.on_change
  local entry = sql
    and (not check.reads_catalog
      or isolation.level(dispatcher.pools, (dispatcher.transaction or dispatcher.settings).modes) == "read committed")
    and check_entry(dispatcher, connection, sql)
  if not (sql and entry) then
    reuse.queue_check(dispatcher, connection, check.sql, check.params)
    return nil
  end
  entry.must_succeed = true
  connection:queue_prepared(entry, sql, check.params)
  return entry
end

-- SQL that fails to parse once a sharding column has another type. A write needs none: its schema check covers that.
local function assertion_for(plan, unit)
  return plan and plan.kind == "read" and unit.nodes and key_types.assertion(unit.nodes, plan.uses) or nil
end

-- The assertion goes in a WITH query that nothing reads. It costs nothing to run, yet the server parses it again
-- whenever the statement's tables change.
local function queue_new(connection, entry, unit, plan)
  local sql, params, assertion = unit.sql, unit.params, assertion_for(plan, unit)
  local has_params = params and (params.n or #params) > 0
  local guard = has_params and plan and not plan.types_hold and guard_sql(unit, plan.uses) or nil
  if assertion then
    local with = UNREAD:format(assertion)
    if guard or not sql:lower():find "^%s*select" then
      guard = with .. (guard or "SELECT 1")
    else
      sql = with .. sql
    end
  end
  connection:queue_prepared(entry, sql, params, unit.types, guard)
end

---Queues the lock that must precede a check, if it needs one. Binding a prepared statement takes its locks.
---@param dispatcher moonshard.Dispatcher
---@param connection moonshard.Connection
---@param check moonshard.Check
function reuse.queue_lock(dispatcher, connection, check)
  local sql = check.lock
  if not sql then return end
  local entry = check_entry(dispatcher, connection, sql)
  if entry then return connection:queue_validation(entry, sql) end
  connection:queue_analysis(sql)
end

-- A text that is not prepared, such as one with a literal key, shares a prepared assertion with the others on its node.
local function queue_assertion(dispatcher, connection, assertion)
  local cache, epoch = connection.prepared, dispatcher.options.epoch
  local entry = cache and epoch and not is_final(dispatcher, connection)
    and (cache:find(assertion, epoch) or cache:admit(assertion, epoch, ""))
  if not entry then return connection:queue_analysis(assertion) end
  -- Binding checks the privileges on whatever a statement reads, but not on a WITH query that it leaves unread.
  connection:queue_validation(entry, entry.columns and "" or UNREAD:format(assertion) .. "SELECT")
end

---@param dispatcher moonshard.Dispatcher
---@param connection moonshard.Connection
---@param unit moonshard.SourceSql|moonshard.OwnSql
function reuse.queue_unit(dispatcher, connection, unit)
  if unit.is_own then return own_statements.queue(connection, unit.sql, unit.params) end
  if unit.is_stable then return reuse.queue_check(dispatcher, connection, unit.sql, unit.params) end
  local cache, epoch, sql, params = connection.prepared, dispatcher.options.epoch, unit.sql, unit.params
  if cache and epoch and unit.nodes and not unit.has_rows and not is_final(dispatcher, connection) then
    local key = key_of(unit, dispatcher.settings)
    local entry = cache:find(key, epoch)
    if entry then return connection:queue_prepared(entry, sql, params) end
    entry = table.maxn(unit.nodes) > 0 and cache:admit(key, epoch, sql) or nil
    if entry then return queue_new(connection, entry, unit, dispatcher.options.plan) end
  end
  local assertion = assertion_for(dispatcher.options.plan, unit)
  if assertion then queue_assertion(dispatcher, connection, assertion) end
  if unit.snapshot then return unit.snapshot:queue(connection, unit) end
  connection:queue(sql, params, unit.types)
end

return reuse
