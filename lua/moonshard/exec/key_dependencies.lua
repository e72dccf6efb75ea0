-- Refuses DDL that would reach a sharding column through something that it depends on:
--   ALTER TYPE region RENAME VALUE 'eu' TO 'europe'     -- an enum key is placed by its label
--   DROP SCHEMA types CASCADE                           -- drops the columns of those types, and leaves their tables
-- A rule covers its table in every schema, also off the search path, so only the servers know which tables are reached.
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local physical = require "moonshard.topology.physical"
local placement = require "moonshard.topology.placement"
local result = require "moonshard.pg.result"

local key_dependencies = {}

---What a statement drops with CASCADE, or relabels.
---@class moonshard.ChangedObjects
---@field catalog "pg_type"|"pg_collation"|"pg_proc"|"pg_namespace"|"pg_extension"
---@field names string[] as SQL
---@field relabels? boolean

-- NULL for a name that nothing has, which is left to the statement itself.
local OID_OF_NAME = {
  pg_type = "pg_catalog.to_regtype(name)",
  pg_collation = "pg_catalog.to_regcollation(name)",
  -- Every function of that name, whatever its arguments.
  pg_proc = [[pg_catalog.unnest(ARRAY(SELECT p.oid FROM pg_catalog.pg_proc p
    JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace, pg_catalog.parse_ident(name) AS path
    WHERE proname = coalesce(path[2], path[1])::pg_catalog.name
      AND CASE WHEN path[2] IS NULL THEN pg_catalog.pg_function_is_visible(p.oid) ELSE nspname = path[1] END))]],
  pg_namespace = "pg_catalog.to_regnamespace(name)",
  pg_extension = "(SELECT oid FROM pg_catalog.pg_extension WHERE extname = (pg_catalog.parse_ident(name))[1])",
}

-- The columns that depend on the objects, also through domains. A table that depends on them as a whole is left out,
-- since it is dropped with its rows.
local DEPENDENT_COLUMNS = [[
WITH RECURSIVE reached (class, object, part) AS (
  SELECT $1::pg_catalog.regclass::pg_catalog.oid, %s::pg_catalog.oid, 0
  FROM pg_catalog.unnest($2::pg_catalog.text[]) AS name
  UNION SELECT classid, objid, objsubid FROM pg_catalog.pg_depend
  JOIN reached ON refclassid = class AND refobjid = object AND part IN (0, refobjsubid))
SELECT nspname, relname, attname FROM reached
JOIN pg_catalog.pg_class c ON c.tableoid = class AND c.oid = object
JOIN pg_catalog.pg_attribute ON attrelid = object AND attnum = part
JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'f') AND (class, object, 0) NOT IN (TABLE reached)
  AND NOT pg_catalog.starts_with(nspname, 'moonshard_old_')
ORDER BY 1, 2, 3]]

local function refuse(objects, logical, column)
  if objects.relabels then
    errors.refuse("a label of %s cannot be renamed, because %s.%s places rows by it", objects.names[1], logical.name,
      column)
  end
  errors.refuse('CASCADE would drop "%s": it is a sharding column of "%s"', column, logical.name)
end

---Refuses if a sharding column depends on one of the objects.
---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param objects moonshard.ChangedObjects
function key_dependencies.check(dispatcher, rules, objects)
  local sql = DEPENDENT_COLUMNS:format(OID_OF_NAME[objects.catalog])
  local units = collections.map(rules.source_names, function(source)
    return { source = source, sql = sql, params = { "pg_catalog." .. objects.catalog, objects.names } }
  end)
  for _, answer in ipairs(dispatcher:run(units)) do
    for _, use in ipairs(result.keyed(answer)) do
      local logical = physical.owner(rules, use.nspname, use.relname) or rules:table(use.nspname, use.relname)
      if collections.index_of(placement.of(logical).columns, use.attname) then refuse(objects, logical, use.attname) end
    end
  end
end

return key_dependencies
