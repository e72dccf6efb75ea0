-- The staged tables: new nodes under their final names, in a schema of their own until the switch.
local collections = require "moonshard.util.collections"
local ddl = require "moonshard.admin.reshard.ddl"
local definition = require "moonshard.admin.reshard.definition"
local errors = require "moonshard.util.errors"
local partitions = require "moonshard.admin.reshard.partitions"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local reshard_connection = require "moonshard.admin.reshard.connection"

local stage = {}

local SCHEMAS = "SELECT nspname FROM pg_catalog.pg_namespace WHERE pg_catalog.starts_with(nspname, $1) ORDER BY 1"
local HAS_PART = [[
SELECT true FROM pg_catalog.pg_constraint WHERE conrelid = $1::pg_catalog.regclass AND conname = $2 UNION ALL
SELECT true FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indexrelid
WHERE indrelid = $1::pg_catalog.regclass AND relname = $2]]
local HAS_INDEX = "SELECT true FROM pg_catalog.pg_index WHERE indrelid = pg_catalog.to_regclass($1)"
local COMMENT = "SELECT coalesce(pg_catalog.obj_description(oid, 'pg_class'), '') FROM pg_catalog.pg_class "
  .. "WHERE oid = pg_catalog.to_regclass($1)"

---@param source string
---@return string sql the table that says how far each old node has been copied to this source
function stage.positions(source)
  return plan.prefix("new", source) .. ".position_v1"
end

---@param on moonshard.ReshardConnection
---@param purpose "new"|"old"|"log"
---@return string[] names of the schemas that exist
function stage.schemas(on, purpose)
  return collections.map(on:run({ SCHEMAS }, { plan.prefix(purpose, on.name) }), function(row) return row[1] end)
end

local function stamp(move)
  local found = move.definition
  return plan.digest(definition.text { found.columns, found.parts, found.partition_key, found.partition_of })
end

local function creation(move, place)
  return {
    "CREATE SCHEMA IF NOT EXISTS " .. plan.prefix("new", place.source), "CREATE SCHEMA IF NOT EXISTS " .. place.staging,
    ("CREATE TABLE IF NOT EXISTS %s (origin text PRIMARY KEY, table_id text NOT NULL, batch bigint NOT NULL, "
      .. "last_key text)"):format(stage.positions(place.source)),
    ddl.table(move, place), ("COMMENT ON TABLE %s IS '%s'"):format(place.staged_sql, stamp(move)),
  }
end

---Builds a source's staged tables with all their parts, to see that it can be done. The caller rolls that back.
---@param job moonshard.ReshardJob
---@param on moonshard.ReshardConnection
function stage.rehearse(job, on)
  local finishing, has_begun = {}, false
  for _, move in ipairs(job.moves) do
    for _, place in ipairs(move.places) do
      if place.is_staged and place.source == on.name then
        local is_there = on:value(COMMENT, place.staged_sql) ~= nil
        has_begun = has_begun or is_there and (move.partition_of or move.definition.partition_key) ~= nil
        on:run(is_there and {} or creation(move, place))
        for _, part in ipairs(is_there and {} or ddl.parts(move, place)) do on:run(part.statements) end
        collections.add_all(finishing, is_there and {} or ddl.finishing(move, place, place.staged_sql))
      end
    end
  end
  -- To attach a partition that has rows would take long, and an earlier run has tried all this.
  if has_begun then return end
  partitions.attach(job, on)
  on:run(finishing)
end

---Makes the staged tables that are not there yet.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
function stage.create(job, move)
  for _, place in ipairs(move.places) do
    local on = job.writers[place.source]
    local found = place.is_staged and on:value(COMMENT, place.staged_sql)
    if place.is_staged and not found then on:run(creation(move, place)) end
    if found and found ~= stamp(move) then
      errors.raise("wrong_state", 'table "%s" has been altered since its copy began: use --abandon, and start again',
        move.name)
    end
  end
end

---Throws away what has been copied of one table, if it has its indexes by now. Rows that are copied beside writes may
---clash in a unique index until they have caught up.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
function stage.restart(job, move)
  local on_source, targets = {}, plan.targets(move)
  local function has_index(place) return job.writers[place.source]:value(HAS_INDEX, place.staged_sql) end
  for _, place in ipairs(collections.any(targets, has_index) and targets or {}) do
    local list = on_source[place.source]
      or { ("DELETE FROM %s WHERE table_id = %s"):format(stage.positions(place.source), quote.string(move.model.sql)) }
    on_source[place.source], list[#list + 1] = list, "DROP TABLE " .. place.staged_sql
    for _, sql in ipairs(creation(move, place)) do list[#list + 1] = sql end
  end
  for source, list in pairs(on_source) do job.writers[source]:run(list) end
end

---Adds the indexes and constraints that are missing. That is faster after the copy than before it.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
function stage.add_indexes(job, move)
  reshard_connection.on_each(job.writers, function(on)
    for _, place in ipairs(move.places) do
      if place.is_staged and place.source == on.name then
        for _, part in ipairs(ddl.parts(move, place)) do
          if not on:value(HAS_PART, place.staged_sql, part.name) then on:run(part.statements) end
        end
        on:run { "ANALYZE " .. place.staged_sql }
      end
    end
  end)
end

---@param on moonshard.ReshardConnection
---@return string[] statements drop its staging schemas
function stage.removal(on)
  return collections.map(stage.schemas(on, "new"), function(name) return ("DROP SCHEMA %s CASCADE"):format(name) end)
end

return stage
