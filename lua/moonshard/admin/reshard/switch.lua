-- The switch: one transaction over all data sources, in which the staged tables take the old nodes' places.
local changes = require "moonshard.admin.reshard.changes"
local collections = require "moonshard.util.collections"
local ddl = require "moonshard.admin.reshard.ddl"
local default_source = require "moonshard.admin.reshard.default_source"
local definition = require "moonshard.admin.reshard.definition"
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local foreign_keys = require "moonshard.admin.reshard.foreign_keys"
local inventory = require "moonshard.admin.reshard.inventory"
local later_tables = require "moonshard.admin.reshard.later_tables"
local metadata = require "moonshard.pg.metadata"
local control_connection = require "moonshard.pg.control_connection"
local objects = require "moonshard.admin.reshard.objects"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local reshard_connection = require "moonshard.admin.reshard.connection"
local resharding = require "moonshard.exec.record.resharding"
local rotation = require "moonshard.admin.rotation"
local sequences = require "moonshard.admin.reshard.sequences"
local shared_objects = require "moonshard.admin.reshard.shared_objects"
local shell_sql = require "moonshard.exec.catalog.shell_sql"
local stage = require "moonshard.admin.reshard.stage"
local switch_records = require "moonshard.exec.record.switch"

local switch = {}

-- The log is replayed beside the writers until a round takes less than this, or is no quicker than the last one.
local QUICK_ROUND_SECONDS = 0.1

-- The key or its table has been dropped since the switch, or an earlier run has added the key.
local IS_MOOT = { ["42704"] = true, ["42P01"] = true, ["42710"] = true }

local VIEWS = [[
SELECT format('CREATE OR REPLACE VIEW %s %s AS %s', v.oid::regclass,
  'WITH (' || array_to_string(v.reloptions, ', ') || ')', pg_get_viewdef(v.oid)) AS sql, nspname, relname
FROM pg_class v JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'v' AND v.oid IN (SELECT ev_class FROM pg_rewrite r JOIN pg_depend
  ON classid = r.tableoid AND objid = r.oid AND refclassid = v.tableoid AND refobjid = to_regclass($1))]]
local LOOKUP_TRIGGERS = "SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) AS sql FROM pg_trigger "
  .. "WHERE tgrelid = to_regclass($1) AND tgname ~ '^moonshard_lookup_'"

-- The switch holds this lock on each data source until its transaction has ended there, also while that is prepared.
local SWITCH_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('moonshard switch ' || $1, 0))"

local function retired_schema(id, source, schema)
  return ("%s_%s"):format(plan.prefix("old", source), plan.digest(id, schema))
end

local function pending_table(source)
  return plan.prefix("old", source) .. ".pending_v1"
end

local function append(units, source, statements)
  for _, sql in ipairs(statements) do
    units[#units + 1] = { source = source, sql = type(sql) == "table" and sql.sql or sql }
  end
end

local function each_place(job, fn)
  for _, move in ipairs(job.moves) do
    for _, place in ipairs(move.places) do fn(move, place) end
  end
end

local function install(move, place, guards_schema)
  local list = {
    ("COMMENT ON TABLE %s IS NULL"):format(place.staged_sql),
    ("ALTER TABLE %s SET SCHEMA %s"):format(place.staged_sql, quote.name(place.schema)),
    ("ALTER TABLE %s OWNER TO %s"):format(place.sql, move.definition.owner),
    unpack(ddl.finishing(move, place, place.sql)),
  }
  if place.node then return list end
  list[#list + 1] = "DO " .. quote.string(shell_sql.guard(place.sql, guards_schema))
  return list
end

---@return moonshard.SourceSql[]
local function exchange_units(job, id)
  local keys, views, guards = foreign_keys.plan(job), {}, nil
  local units = objects.removal(job, function(...) return retired_schema(id, ...) end)
  collections.add_all(units, keys.drop)
  for _, source in ipairs(job.rules.all_sources) do
    append(units, source.name, {
      changes.removal(source.name), "CREATE SCHEMA IF NOT EXISTS " .. plan.prefix("old", source.name),
      ("CREATE TABLE IF NOT EXISTS %s (sql text)"):format(pending_table(source.name)),
    })
  end
  for _, move in ipairs(job.moves) do append(units, move.old_holder.source, sequences.release(move)) end
  each_place(job, function(move, place)
    local on, schema = job.readers[place.source], retired_schema(id, place.source, place.schema)
    -- A lookup index belongs to one list of nodes. It is built again after the switch.
    if move.is_read then append(units, place.source, on:catalog(LOOKUP_TRIGGERS, place.sql)) end
    if not plan.is_retired(place) then return end
    append(views, place.source, collections.filter(on:catalog(VIEWS, place.sql), function(view)
      return not objects.at(job, place.source, view.nspname, view.relname)
    end))
    append(units, place.source,
      { "CREATE SCHEMA IF NOT EXISTS " .. schema, ("ALTER TABLE %s SET SCHEMA %s"):format(place.sql, schema) })
  end)
  each_place(job, function(move, place)
    if not place.is_staged then return end
    guards = guards or not place.node and control_connection.run(job.rules.source_named[place.source], job.pools.host,
      metadata.create, shell_sql.GUARDS).schema
    append(units, place.source, install(move, place, guards))
  end)
  table.move(views, 1, #views, #units + 1, units)
  table.move(keys.add, 1, #keys.add, #units + 1, units)
  for _, sql in ipairs(keys.on_shells) do
    append(units, job.rules.default_source, { shell_sql.repair { shell_sql.execute(sql) } })
  end
  for _, unit in ipairs(keys.validate) do
    append(units, unit.source,
      { ("INSERT INTO %s VALUES (%s)"):format(pending_table(unit.source), quote.string(unit.sql)) })
  end
  for source, on in pairs(job.readers) do append(units, source, stage.removal(on)) end
  return units
end

local function lock_units(job, mode, with_staged)
  local units = {}
  each_place(job, function(_, place)
    if place.is_old then append(units, place.source, { ("LOCK %s IN %s MODE"):format(place.sql, mode) }) end
    if place.is_staged and with_staged then
      append(units, place.source, { ("LOCK %s IN %s MODE"):format(place.staged_sql, mode) })
    end
  end)
  return units
end

-- Engines refuse DDL meanwhile, but someone may have gone straight to a database.
local function check_unaltered(job, move)
  for place, planned in pairs { [move.old_holder] = move.holder_definition, [move.model] = move.definition } do
    local now = definition.read(job.readers[place.source], place.sql)
    if not now or definition.text(now) ~= definition.text(planned) then
      errors.raise("wrong_state", 'table "%s" has been altered meanwhile: run this again', move.name)
    end
  end
  for _, origin in ipairs(move.origins) do
    if not changes.is_captured(job, origin) then
      errors.raise("wrong_state", "the triggers that log the changes of %s were disabled: use --abandon, and start "
        .. "again", plan.title(origin))
    end
  end
end

local function catch_up(job)
  local is_changed = changes.with_entries(job)
  for _, move in ipairs(job.moves) do
    -- Replaying a parent's log adds to its children's.
    if is_changed[move] or move.parent then changes.catch_up(job, move) end
  end
end

local function limit_waits(job, milliseconds)
  for _, by_source in ipairs { job.readers, job.writers } do
    for _, on in pairs(by_source) do on:run { "SET lock_timeout = " .. milliseconds } end
  end
end

-- What no lock on a table keeps out. Engines are held by now.
local function check_still_planned(job)
  if default_source.changes(job) then default_source.check_unlocked(job) end
  local is_later = not job.moves_unlisted and later_tables.recogniser(job) or nil
  if job.moves_unlisted or is_later then inventory.check_unchanged(job, is_later) end
end

---@return number since when writers have been held
local function attempt(job, dispatcher, id, records, creation)
  local host, limits = job.pools.host, {}
  dispatcher:run(collections.map(job.rules.all_sources, function(source)
    return { source = source.name, sql = SWITCH_LOCK, params = { source.name } }
  end), true)
  -- These locks stop no writer. They keep out DDL, and make autovacuum give way.
  dispatcher:run(lock_units(job, "SHARE UPDATE EXCLUSIVE", true), true)
  for _, move in ipairs(job.moves) do check_unaltered(job, move) end
  local units, defaults = exchange_units(job, id), sequences.plan(job).defaults
  for _, source in ipairs(job.rules.all_sources) do append(limits, source.name, { reshard_connection.SHORT_WAIT }) end
  dispatcher:run(limits, true)
  local seconds = math.huge
  repeat
    local started, before = host.now(), seconds
    catch_up(job)
    seconds = host.now() - started
  until seconds < QUICK_ROUND_SECONDS or seconds >= before
  local held_since = host.now()
  dispatcher:run(records.lock, true)
  -- This stops writers that go around the engines, and still lets our other connections read.
  dispatcher:run(lock_units(job, "EXCLUSIVE"), true)
  check_still_planned(job)
  catch_up(job)
  dispatcher:run(units, true)
  sequences.carry(job, dispatcher, function(...) return retired_schema(id, ...) end, creation)
  dispatcher:run(collections.add_all(defaults, records.record), true)
  return held_since
end

---@param job moonshard.ReshardJob
---@param id string the resharding's
---@return number seconds for which statements were held
function switch.run(job, id)
  resharding.await_engines(job.pools, job.rules)
  if default_source.changes(job) then default_source.await_writers(job) end
  -- DDL may have got through after the first copy, before the engines noticed the resharding.
  shared_objects.create_everywhere(job)
  local records, held_since = switch_records.units(job.pools, job.rules, job.moves), 0
  local dispatcher = dispatchers.new(job.pools)
  collections.add_all(records.record, rotation.key_units(job.pools, job.rules, job.moves))
  if default_source.changes(job) then collections.add_all(records.record, default_source.prepare(job)) end
  -- Someone's DDL may queue for a table that we have locked, and our other connections would wait behind it for ever.
  limit_waits(job, 250)
  local ok, failure = pcall(reshard_connection.retry_locks, job.pools.host, "the tables", function()
    -- Views are read for each try, since someone may go straight to a database during a long wait.
    held_since = dispatcher:in_transaction(nil, attempt, job, dispatcher, id, records, objects.creation(job))
  end, job.options.say)
  local seconds = job.pools.host.now() - held_since
  pcall(limit_waits, job, 0)
  if not ok then error(failure, 0) end
  return seconds
end

---A run that was killed in its switch may have left that transaction prepared, or its COMMIT may still be under way.
---Until it has ended everywhere, the databases do not show whether the switch has happened.
---@param job moonshard.ReshardJob
function switch.await_earlier(job)
  reshard_connection.retry_locks(job.pools.host, "the tables", function()
    job.pools.recovery:run()
    for name, on in pairs(job.writers) do
      on:run({ "BEGIN", reshard_connection.SHORT_WAIT, SWITCH_LOCK }, { name })
      on:rollback()
    end
  end)
end

---Checks the existing rows against the foreign keys that the switch has added. That stops no writer.
---@param on moonshard.ReshardConnection
function switch.validate(on)
  local pending = pending_table(on.name)
  if not on:value("SELECT pg_catalog.to_regclass($1)", pending) then return end
  for _, row in ipairs(on:run { "SELECT sql FROM " .. pending }) do
    local partitioned = row[1]:match "^ALTER TABLE (.-) ADD CONSTRAINT "
    local ok, failure = errors.try(function()
      if partitioned then on:alter(partitioned, { row[1] }) else on:run { row[1] } end
    end)
    if not (ok or IS_MOOT[failure.sqlstate]) then error(failure, 0) end
  end
  on:run { "DROP TABLE " .. pending, "DROP SCHEMA " .. plan.prefix("old", on.name) }
end

return switch
