-- Lists the relations that the data sources have. That finds what no rule names, such as the tables that follow the
-- default source, and tells at the switch whether one has been made since.
local addresses = require "moonshard.config.addresses"
local common_sql = require "moonshard.admin.common_sql"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local shell_sql = require "moonshard.exec.catalog.shell_sql"

local inventory = {}

---@class moonshard.ReshardRelation
---@field source string
---@field stored string its schema
---@field schema? string the same, unless a statement can leave it out
---@field name string
---@field sql string its schema and name
---@field kind string as in `pg_class.relkind`
---@field is_shell boolean

---@alias moonshard.ReshardRelations table<string|integer, moonshard.ReshardRelation> in order, and by `sql`

-- A sequence that a column owns goes with its table, and an extension's table with the extension. A work table of
-- exec/spool/work_tables.lua lasts only for one statement.
local RELATIONS = [[
SELECT nspname, relname, relkind, pg_catalog.pg_table_is_visible(c.oid), ]] .. shell_sql.is_shell:format "c.oid" .. [[

FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'f') AND ]] .. common_sql.IS_USER_SCHEMA .. [[

  AND relname !~ '^moonshard_rows_[0-9a-f]{32}$'
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = c.tableoid AND objid = c.oid
    AND (deptype = 'e' OR relkind = 'S' AND refclassid = c.tableoid AND deptype IN ('a', 'i')))
ORDER BY 1, 2]]

-- A relation that another transaction has made, and not committed, shows only by its lock.
local UNCOMMITTED = [[
SELECT true FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_database d ON d.oid = l.database
WHERE datname = pg_catalog.current_database() AND locktype = 'relation' AND mode = 'AccessExclusiveLock'
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_class c WHERE c.oid = l.relation)]]

---@return moonshard.ReshardRelations
local function read_source(job, source)
  local list, is_others = {}, {}
  -- Two data sources may be schemas of one database.
  for _, other in ipairs(job.rules.all_sources) do
    if addresses.overlap(other, source) then is_others[other.options.currentSchema or ""] = true end
  end
  is_others[source.options.currentSchema or ""] = nil
  for _, row in ipairs(job.readers[source.name]:run { RELATIONS }) do
    local relation = {
      source = source.name, stored = row[1], schema = row[4] ~= "t" and row[1] or nil, name = row[2], kind = row[3],
      sql = quote.qualified(row[1], row[2]), is_shell = row[5] == "t",
    }
    if not is_others[relation.stored] then list[#list + 1], list[relation.sql] = relation, relation end
  end
  return list
end

---@param job moonshard.ReshardJob
---@return table<string, moonshard.ReshardRelations> by data source
function inventory.read(job)
  local by_source = {}
  for _, source in ipairs(job.rules.all_sources) do by_source[source.name] = read_source(job, source) end
  return by_source
end

---@param job moonshard.ReshardJob
---@param matters? fun(relation: moonshard.ReshardRelation): any all do, unless given
---@return moonshard.ReshardRelation? relation one that has been made or dropped since the plan was
function inventory.find_change(job, matters)
  for _, source in ipairs(job.rules.all_sources) do
    local before, now = job.relations[source.name], read_source(job, source)
    for _, pair in ipairs { { before, now }, { now, before } } do
      for _, relation in ipairs(pair[1]) do
        if not pair[2][relation.sql] and (not matters or matters(relation)) then return relation end
      end
    end
  end
end

---Call in the switch, once no engine can write.
---@param job moonshard.ReshardJob
---@param matters? fun(relation: moonshard.ReshardRelation): any
function inventory.check_unchanged(job, matters)
  for _, source in ipairs(job.rules.all_sources) do
    if job.readers[source.name]:value(UNCOMMITTED) then
      errors.raise("lock_not_available", 'an open transaction is making a table on data source "%s"', source.name)
    end
  end
  local changed = inventory.find_change(job, matters)
  if not changed then return end
  errors.raise("wrong_state", "%s.%s has been made or dropped meanwhile: run this again", changed.source, changed.name)
end

return inventory
