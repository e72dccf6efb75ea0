-- Makes writers of one unique value take turns, with advisory locks that last as long as their transactions.
--
-- A value is locked on every data source of its table. One of those holds the new row, so that lock ends exactly when
-- the row becomes visible: also if the branch is prepared and its client has crashed. one_row.lua keeps only that one.
--
-- A server's lock table is small. So past a budget, a transaction locks the whole table's values with one lock, and
-- waits for those who hold any of its own. Others do not keep that lock: they only see that it is free.
local batches = require "moonshard.exec.unique.batch"
local quote = require "moonshard.sql.quote"

local value_locks = {}

-- The first key of a table's lock.
local TABLE_LOCK = 1836281973
local MOST_PER_TRANSACTION = 128

local IS_FREE = "CASE WHEN pg_catalog.pg_try_advisory_lock_shared(%s) THEN pg_catalog.pg_advisory_unlock_shared(%s) "
  .. "ELSE false END"
local EACH = "SELECT CASE WHEN NOT %s THEN false WHEN (SELECT pg_catalog.count(pg_catalog.pg_advisory_xact_lock(hash)) "
  .. "FROM (SELECT %s AS hash FROM %s ORDER BY 1) AS hashes) >= 0 THEN %s END"
local TRY = "SELECT CASE WHEN pg_catalog.pg_try_advisory_xact_lock(%s) THEN %s ELSE false END FROM %s"
local HELD = "FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ExclusiveLock' "
  .. "AND granted"
local NO_HOLDERS = ("SELECT NOT EXISTS (SELECT %s AND pid IS DISTINCT FROM pg_catalog.pg_backend_pid())"):format(HELD)
local AWAIT_HOLDERS = "SELECT pg_catalog.count(pg_catalog.pg_advisory_xact_lock_shared(held)) >= 0 FROM (SELECT held "
  .. "FROM (SELECT classid::pg_catalog.int8 << 32 | objid::pg_catalog.int8 AS held " .. HELD .. ") AS locks "
  .. "WHERE (held IN (SELECT %s FROM %s)) IS TRUE OFFSET 0) AS wanted"

---How a batch is locked: "each" value by itself, or the whole table. "table" gives up if anyone holds any value, which
---spares sending the batch. "table and holders" waits for those who hold one of the batch.
---@alias moonshard.ValueLocking "each"|"table"|"table and holders"

---@param key moonshard.UniqueKey
local function table_lock(key)
  local name = quote.string(key.relation.schema .. "." .. key.relation.name)
  return ("%d, pg_catalog.hashtext(%s)"):format(TABLE_LOCK, name)
end

local function is_table_free(key)
  return IS_FREE:format(table_lock(key), table_lock(key))
end

-- By key and form of batch, since a cached plan is never written to.
local each_sql = setmetatable({}, { __mode = "k" })

local function lock_each(key, values)
  local made = each_sql[key] or {}
  if not made[values] then
    each_sql[key], made[values] = made, EACH:format(is_table_free(key), key.hash, values, is_table_free(key))
  end
  return made[values]
end

local try_sql = setmetatable({}, { __mode = "k" })

---@param source string
---@param key moonshard.UniqueKey
---@param params table of one value
---@return moonshard.SourceSql unit locks the value, or gives false if it would have to wait. It gives no row for
---a value that the index leaves out.
function value_locks.try(source, key, params)
  try_sql[key] = try_sql[key] or TRY:format(key.hash, is_table_free(key), key.value)
  return { source = source, sql = try_sql[key], params = params, is_stable = true }
end

---Counts values against a transaction's budget.
---@param transaction moonshard.Transaction
---@param count integer
---@return boolean fits each can have a lock of its own
function value_locks.spend(transaction, count)
  transaction.value_locks = (transaction.value_locks or 0) + count
  return transaction.value_locks <= MOST_PER_TRANSACTION
end

---Adds the units that lock a batch of values on one source. The last gives false if they are not locked: under "each",
---someone has the table's lock.
---@param units moonshard.SourceSql[]
---@param source string
---@param batch moonshard.KeyBatch
---@param locking moonshard.ValueLocking
function value_locks.append(units, source, batch, locking)
  local key = batch.key
  if locking ~= "each" then
    local sql = ("SELECT pg_catalog.pg_advisory_xact_lock(%s)"):format(table_lock(key))
    units[#units + 1] = { source = source, sql = sql, is_stable = true }
  end
  if locking == "table" then
    units[#units + 1] = { source = source, sql = NO_HOLDERS, is_stable = true }
    return
  end
  local params, values = batches.params(key, batch.rows)
  local sql = locking == "each" and lock_each(key, values) or AWAIT_HOLDERS:format(key.hash, values)
  units[#units + 1] = { source = source, sql = sql, params = params, is_stable = locking == "each" }
end

---Waits until the table's lock is free on a source, and does not keep it.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@param key moonshard.UniqueKey
function value_locks.await_table(dispatcher, source, key)
  local transaction = assert(dispatcher.transaction)
  local savepoint, sql = transaction:savepoint(), "SELECT pg_catalog.pg_advisory_xact_lock_shared(%s)"
  dispatcher:run { { source = source, sql = sql:format(table_lock(key)) } }
  transaction:rollback_to(savepoint)
  transaction:release(savepoint)
end

return value_locks
