-- Finds the functions, views and triggers on one data source that statements would be refused for.
local Finder = require "moonshard.plan.views.finder"
local Inspector = require "moonshard.plan.analysis.routines.inspector"
local catalog = require "moonshard.catalog"
local common_sql = require "moonshard.admin.common_sql"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local physical = require "moonshard.topology.physical"
local result = require "moonshard.pg.result"
local stored_code = require "moonshard.exec.catalog.stored_code"

-- A trigger's function is judged with its table. A visible name comes without its schema, as statements write it.
local OBJECTS = [[
SELECT DISTINCT kind, CASE WHEN NOT visible THEN nspname END AS schema, name FROM (
  SELECT 'function', tableoid, oid, pronamespace, proname, pg_catalog.pg_function_is_visible(oid)
  FROM pg_catalog.pg_proc
  WHERE prorettype NOT IN ('pg_catalog.trigger'::pg_catalog.regtype, 'pg_catalog.event_trigger'::pg_catalog.regtype)
  UNION ALL
  SELECT CASE relkind WHEN 'v' THEN 'view' ELSE 'table' END, tableoid, oid, relnamespace, relname,
    pg_catalog.pg_table_is_visible(oid)
  FROM pg_catalog.pg_class WHERE relkind IN ('r', 'p', 'v', 'm')
) o (kind, class, id, namespace, name, visible) JOIN pg_catalog.pg_namespace n ON n.oid = namespace
WHERE id >= 16384 AND ]] .. common_sql.IS_USER_SCHEMA .. [[ AND pg_catalog.has_schema_privilege(n.oid, 'USAGE')
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = class AND objid = id AND deptype = 'e')
ORDER BY 1, 2, 3]]

local EVENTS = { "select", "insert", "update", "delete", "truncate", "default" }

-- The table whose first node on this source has that name, if the rules look for one there.
local function logical_of(rules, source, schema, name)
  local owner = physical.owners_on(rules, source, name)[1]
  if owner then return owner.nodes_on[source][1].table == name and owner or nil end
  local logical = rules:table(schema, name)
  return logical.kind ~= "sharded" and logical.nodes_on[source] and logical or nil
end

-- The engine runs such a view's query as a part of the statement.
local function is_inlined(rules, live, logical, schema)
  local finder = Finder.new { rules = rules, catalog = live }
  local node = { schemaname = schema, relname = logical.name }
  return finder:inlined { node = node, table = logical, relation = live:get(schema, logical.name) or nil } ~= nil
end

---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules those that place the tables now
---@param source string
---@param planned? moonshard.Rules judges by these, as if the tables had moved
---@return { kind: "function"|"view"|"table", message: string }[] refusals a message may come several times
return function(dispatcher, rules, source, planned)
  local store, refusals = catalog.new(), {}
  local live = introspect.catalog(dispatcher, rules, store)
  live.code, planned = stored_code.reader(dispatcher, store, source), planned or rules
  for _, object in ipairs(result.keyed(dispatcher:run({ { source = source, sql = OBJECTS } })[1])) do
    local function judge(...)
      local ok, failure = errors.try(...)
      if not ok and failure.sqlstate ~= errors.sqlstate.refused then error(failure, 0) end
      if not ok then refusals[#refusals + 1] = { kind = object.kind, message = failure.message } end
    end
    local schema = type(object.schema) == "string" and object.schema or nil
    local logical = object.kind ~= "function" and logical_of(rules, source, schema, object.name)
    if object.kind == "function" then
      local call = { kind = "function", schema = schema, name = object.name }
      judge(Inspector.call, Inspector.new(planned, live, { entries = {} }), {}, call)
    elseif logical and not (object.kind == "view" and is_inlined(rules, live, logical, schema)) then
      local sources = (planned == rules and logical or planned:table(schema, logical.name)).sources
      for _, event in ipairs(EVENTS) do
        local use = { schema = schema, name = logical.name, events = { [event] = true } }
        judge(Inspector.attached, Inspector.new(planned, live, { entries = {} }, sources), {}, use, logical)
      end
    end
  end
  return refusals
end
