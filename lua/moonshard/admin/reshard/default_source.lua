-- What another default data source needs besides tables, shells, views and sequences: the same settings, the epochs of
-- snowflake keys, and the advisory locks.
local collections = require "moonshard.util.collections"
local common_settings = require "moonshard.exec.common_settings"
local control_connection = require "moonshard.pg.control_connection"
local default_marks = require "moonshard.exec.record.default_marks"
local errors = require "moonshard.util.errors"
local key_epochs = require "moonshard.exec.key_epochs"
local metadata = require "moonshard.pg.metadata"
local omissions = require "moonshard.admin.dump.omissions"
local reshard_connection = require "moonshard.admin.reshard.connection"

local default_source = {}

-- Transactions that end this soon are not worth a message.
local SHORT_TRANSACTION_SECONDS = 0.1

-- Those of the command itself are left out: it holds one for each data source on each of two connections.
local LOCK_HOLDERS = [[
SELECT pid FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_database d ON d.oid = l.database
WHERE datname = pg_catalog.current_database() AND locktype = 'advisory' AND granted AND pid IS NOT NULL
  AND (l.classid::pg_catalog.int8 << 32 | l.objid::pg_catalog.int8) NOT IN (
    SELECT pg_catalog.hashtextextended(pg_catalog.concat('moonshard ', step, ' ', name), 0)
    FROM pg_catalog.unnest('{reshard,switch}'::pg_catalog.text[]) step, pg_catalog.unnest($1::pg_catalog.text[]) name)]]

-- The transactions that have written to this database, or those of them that $1 lists.
local WRITERS = [[
SELECT transactionid, pid FROM pg_catalog.pg_locks JOIN pg_catalog.pg_stat_activity USING (pid)
WHERE datname = pg_catalog.current_database() AND locktype = 'transactionid' AND mode = 'ExclusiveLock'
  AND coalesce(transactionid = ANY ($1::pg_catalog.xid[]), true)]]

---@param job moonshard.ReshardJob
---@return boolean
function default_source.changes(job)
  return job.old.default_source ~= job.rules.default_source
end

local function on_default(job, rules, fn, ...)
  return control_connection.run(rules.source_named[rules.default_source], job.pools.host, fn, ...)
end

local function read_settings(control)
  local settings = common_settings.read(control)
  settings.search_path = control:read("SHOW search_path").rows[1][1]
  return settings
end

---@param job moonshard.ReshardJob
---@param refuse fun(format: string, ...: any)
function default_source.check(job, refuse)
  local from, to = job.old.default_source, job.rules.default_source
  local before, after = on_default(job, job.old, read_settings), on_default(job, job.rules, read_settings)
  if job.old.source_named[from].options.currentSchema or job.rules.source_named[to].options.currentSchema then
    before.search_path = nil
  end
  for _, name in ipairs(collections.sorted_keys(before)) do
    if before[name] ~= after[name] then
      refuse('%s is %s on "%s", but %s on "%s", so statements would change their meaning: make it the same there', name,
        before[name], from, after[name], to)
    end
  end
  for _, what in ipairs(omissions.find(function(sql) return job.readers[from]:run { sql } end)) do
    refuse('%s would stay behind on "%s": remove that there, and put it on "%s" after the switch', what, from, to)
  end
end

---Call once engines refuse DDL. A transaction from before that may have made a function or granted a view, which would
---stay behind if it committed after they were read.
---@param job moonshard.ReshardJob
function default_source.await_writers(job)
  local on, host = job.readers[job.old.default_source], job.pools.host
  local awaited = collections.map(on:run({ WRITERS }, { n = 1 }), function(row) return row[1] end)
  if not awaited[1] then return end
  host.sleep(SHORT_TRANSACTION_SECONDS)
  reshard_connection.retry_locks(host, "the tables", function()
    local writers = on:run({ WRITERS }, { awaited })
    if not writers[1] then return end
    errors.raise("lock_not_available", 'an open transaction, with pid %s, has written to data source "%s"',
      writers[1][2], on.name)
  end, job.options.say)
end

---Call shortly before the switch, when all engines know of it and so mark no source as their default.
---@param job moonshard.ReshardJob
---@return moonshard.SourceSql[] units for the switch
function default_source.prepare(job)
  local epochs = key_epochs.of(job.old)
  if epochs then on_default(job, job.rules, key_epochs.check, epochs) end
  local units = {}
  for _, mark in ipairs { default_marks.LOCKS, default_marks.SEQUENCES } do
    local found = on_default(job, job.old, metadata.find, mark)
    units[#units + 1] = found.oid and { source = job.old.default_source, sql = "DROP TABLE " .. found.table } or nil
  end
  return units
end

---Call in the switch, once no engine can take an advisory lock. One that a session still holds would not keep out those
---who ask the new default source.
---@param job moonshard.ReshardJob
function default_source.check_unlocked(job)
  local names = collections.map(job.rules.all_sources, function(source) return source.name end)
  local holder = job.readers[job.old.default_source]:value(LOCK_HOLDERS, names)
  if not holder then return end
  errors.raise("lock_not_available", 'the session with pid %s holds an advisory lock on data source "%s"', holder,
    job.old.default_source)
end

return default_source
