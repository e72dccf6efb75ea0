-- Moves views, and sequences that no column owns, to another data source. They have no rows to copy, so the switch
-- makes them from what pg_dump says of them.
local collections = require "moonshard.util.collections"
local ddl = require "moonshard.admin.reshard.ddl"
local pg_dump = require "moonshard.admin.dump.pg_dump"
local physical = require "moonshard.topology.physical"
local quote = require "moonshard.sql.quote"

local objects = {}

---@class moonshard.ReshardObject: moonshard.ReshardRelation
---@field destination string a data source

local READS = [[
SELECT DISTINCT nspname AS schema, relname AS name FROM pg_rewrite r
JOIN pg_depend ON classid = r.tableoid AND objid = r.oid
JOIN pg_class c ON refclassid = c.tableoid AND refobjid = c.oid JOIN pg_namespace n ON n.oid = relnamespace
WHERE ev_class = to_regclass($1) ORDER BY 1, 2]]

-- pg_dump writes its SQL for an empty search path.
local CREATE = [[
DECLARE path pg_catalog.text := pg_catalog.current_setting('search_path');
BEGIN
  PERFORM pg_catalog.set_config('search_path', '', true);
  %s
  PERFORM pg_catalog.set_config('search_path', path, true);
END]]

---@param job moonshard.ReshardJob
---@param source string
---@param schema string
---@param name string
---@return moonshard.ReshardObject? object if that relation is one that moves
function objects.at(job, source, schema, name)
  return job.objects[source .. "." .. quote.qualified(schema, name)]
end

-- The default source has a shell of each table. Another source can show only what it has whole.
local function can_be_read(job, relation, source)
  local logical = job.rules:table(relation.schema, relation.name)
  if physical.owner(job.old, relation.schema, relation.name) then return false end
  return logical.kind ~= "sharded" and logical.nodes_on[source] ~= nil
    or source == job.rules.default_source and (relation.kind == "r" or relation.kind == "p")
end

---@param job moonshard.ReshardJob
---@param object moonshard.ReshardObject
---@param refuse fun(format: string, ...: any)
function objects.check(job, object, refuse)
  local from, to = job.readers[object.source], job.readers[object.destination]
  if from.current_schema ~= to.current_schema then
    return refuse("%s and %s have different default schemas: drop it, and create it again after the switch", from.name,
      to.name)
  end
  if to:value("SELECT pg_catalog.to_regclass($1)", object.sql) then
    refuse("%s.%s exists already: drop or rename it", to.name, object.name)
  end
  for _, each in ipairs(from:catalog(READS, object.sql)) do
    local relation = job.relations[from.name][quote.qualified(each.schema, each.name)]
    if relation and not can_be_read(job, relation, to.name) then
      refuse("it reads %s, which will not be on %s: give both one data source, or drop the view", each.name, to.name)
    end
  end
end

local function creation_sql(job, from, moving)
  local flags, steps, grants = {}, {}, {}
  for i, object in ipairs(moving) do
    flags[i] = pg_dump.naming("table", { schema = object.stored, name = object.name })
    grants[i] = ddl.revoke_all(object.sql)
  end
  for _, entry in ipairs((pg_dump.entries(from, { program = job.options.pg_dump, flags = flags }))) do
    table.insert(entry.type == "ACL" and grants or steps, entry.sql)
  end
  local executions = collections.map(collections.add_all(steps, grants), function(sql)
    return ("EXECUTE %s;"):format(quote.string(sql))
  end)
  return "DO " .. quote.string(CREATE:format(table.concat(executions)))
end

---@param job moonshard.ReshardJob
---@return moonshard.SourceSql[] units make them on their new sources, where all tables must have their names by then
function objects.creation(job)
  local units = {}
  for _, from in ipairs(job.old.sources) do
    for _, to in ipairs(job.rules.source_names) do
      local moving = collections.filter(job.objects, function(object)
        return object.source == from.name and object.destination == to
      end)
      units[#units + 1] = moving[1] and { source = to, sql = creation_sql(job, from, moving) }
    end
  end
  return units
end

---A view is dropped. A sequence is set aside, since the old nodes' defaults use it.
---@param job moonshard.ReshardJob
---@param retired_schema fun(source: string, schema: string): string
---@return moonshard.SourceSql[]
function objects.removal(job, retired_schema)
  local units, views_on = {}, {}
  for _, object in ipairs(job.objects) do
    local source, schema = object.source, retired_schema(object.source, object.stored)
    if object.kind == "v" then
      views_on[source] = collections.add(views_on[source] or {}, object.sql)
    else
      collections.add(units, { source = source, sql = "CREATE SCHEMA IF NOT EXISTS " .. schema },
        { source = source, sql = ("ALTER SEQUENCE %s SET SCHEMA %s"):format(object.sql, schema) })
    end
  end
  for _, source in ipairs(collections.sorted_keys(views_on)) do
    units[#units + 1] = { source = source, sql = "DROP VIEW " .. table.concat(views_on[source], ", ") }
  end
  return units
end

return objects
