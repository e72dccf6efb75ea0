-- The fallback for a READ COMMITTED statement whose steps cannot share a snapshot, such as
--
--   WITH gone AS (DELETE FROM sale RETURNING id) SELECT count(*), (SELECT count(*) FROM line) FROM gone
--
-- If no other transaction has committed while it ran, all its steps saw the same. Otherwise exec/retries.lua undoes it
-- and runs it again: at REPEATABLE READ, unless it is part of the user's transaction.
local errors = require "moonshard.util.errors"
local result = require "moonshard.pg.result"

local overlap = {}

local NOW = "SELECT pg_catalog.txid_current_snapshot()"
-- A transaction that has committed on only some of its sources still holds the commit gate on the others.
local IS_COMMITTING = [[
SELECT EXISTS (SELECT FROM pg_catalog.pg_locks l, pg_catalog.pg_class c
  WHERE c.relname = 'gate_v1' AND l.relation = c.oid AND l.mode = 'RowExclusiveLock')]]
-- Comparing two snapshots would also count rollbacks, such as those of the statement's own savepoints.
local HAS_COMMITTED = [[
SELECT EXISTS (SELECT FROM (SELECT pg_catalog.txid_snapshot_xip($1) UNION ALL SELECT pg_catalog.generate_series(
    pg_catalog.txid_snapshot_xmax($1), pg_catalog.txid_snapshot_xmax(pg_catalog.txid_current_snapshot()) - 1)) ids (id)
  WHERE pg_catalog.txid_status(id) = 'committed')]]
local OVERLAPPED = "could not serialize access: this statement cannot read all its nodes at one moment, and other "
  .. "transactions keep committing; run it in a REPEATABLE READ transaction"

---One round trip.
---@param dispatcher moonshard.Dispatcher
---@param before table<string, string> by source, its snapshot before the statement ran there
---@return boolean is_quiet nothing has committed on those servers since then, and nothing is committing
function overlap.is_quiet(dispatcher, before)
  local units, has_several = {}, next(before, (next(before))) ~= nil
  for source, snapshot in pairs(before) do
    units[#units + 1] = has_several and { source = source, sql = IS_COMMITTING, is_stable = true } or nil
    units[#units + 1] = { source = source, sql = HAS_COMMITTED, params = { snapshot }, is_stable = true }
  end
  for _, answer in ipairs(dispatcher:run(units)) do
    if result.first_column(answer)[1] == "t" then return false end
  end
  return true
end

---Raises the 40001 that has the statement run again.
function overlap.raise()
  local failure = errors.new(errors.sqlstate.serialization_failure, OVERLAPPED)
  failure.overlapped = true
  error(failure, 0)
end

---Calls `fn`, and raises if a commit overlapped it.
---@param dispatcher moonshard.Dispatcher with an open transaction
---@param sources string[] where `fn` may read
---@param fn function
---@param ... any
---@return any answer the first value that `fn` returns
function overlap.guard(dispatcher, sources, fn, ...)
  if not dispatcher.pools.consistent_reads or assert(dispatcher.transaction):keeps_snapshot() then return (fn(...)) end
  local units, before = {}, {}
  for i, source in ipairs(sources) do units[i] = { source = source, sql = NOW, is_stable = true } end
  for i, answer in ipairs(dispatcher:run(units)) do before[sources[i]] = result.first_column(answer)[1] end
  local answer = fn(...)
  if not overlap.is_quiet(dispatcher, before) then overlap.raise() end
  return answer
end

return overlap
