-- Keeps physical tables, their indexes, constraints, types and sequences out of listings of the catalog, and so the
-- engine's own tables and functions. A source hint shows them.
--   FROM pg_tables  ->  FROM pg_tables WHERE (the row is not about a node of a table that has a shell)
local json = require "cjson"
local quote = require "moonshard.sql.quote"
local restriction = require "moonshard.rewrite.restriction"
local tree = require "moonshard.sql.tree"

local catalog_listing = {}

local OWNER_OF_SEQUENCE = "(SELECT pg_catalog.min(moonshard_table.relname::pg_catalog.text) FROM pg_catalog.pg_class "
  .. "moonshard_sequence, pg_catalog.pg_depend moonshard_link, pg_catalog.pg_class moonshard_table "
  .. "WHERE moonshard_sequence.relkind = 'S' AND moonshard_sequence.%s AND moonshard_link.classid = 1259 "
  .. "AND moonshard_link.objid = moonshard_sequence.oid AND moonshard_link.refclassid = 1259 "
  .. "AND moonshard_table.oid = moonshard_link.refobjid)"
local OWNER_OF_KEY = "(SELECT pg_catalog.min(moonshard_table.relname::pg_catalog.text) FROM pg_catalog.pg_constraint "
  .. "moonshard_key, pg_catalog.pg_class moonshard_table WHERE moonshard_key.conname = @.constraint_name "
  .. "AND moonshard_table.oid = moonshard_key.conrelid AND moonshard_key.contype = %s)"

-- The name of the table that a row is about. `@` stands for the row.
local TABLE_OF = {
  ["pg_catalog.pg_tables"] = "@.tablename", ["pg_catalog.pg_indexes"] = "@.tablename",
  ["pg_catalog.pg_class"] = "coalesce((SELECT moonshard_table.relname FROM pg_catalog.pg_index moonshard_index, "
    .. "pg_catalog.pg_class moonshard_table WHERE moonshard_index.indexrelid = @.oid "
    .. "AND moonshard_table.oid = moonshard_index.indrelid), CASE WHEN @.relkind = 'S' THEN "
    .. OWNER_OF_SEQUENCE:format("oid = @.oid") .. " END, @.relname)",
  ["pg_catalog.pg_sequences"] = OWNER_OF_SEQUENCE:format("relname = @.sequencename"),
  ["information_schema.sequences"] = OWNER_OF_SEQUENCE:format("relname = @.sequence_name"),
  ["pg_catalog.pg_constraint"] = "(SELECT moonshard_table.relname FROM pg_catalog.pg_class moonshard_table "
    .. "WHERE moonshard_table.oid = @.conrelid)",
  ["pg_catalog.pg_index"] = "(SELECT moonshard_table.relname FROM pg_catalog.pg_class moonshard_table "
    .. "WHERE moonshard_table.oid = @.indrelid)",
  ["pg_catalog.pg_type"] = "CASE WHEN @.oid >= 16384 THEN (SELECT moonshard_table.relname FROM pg_catalog.pg_type "
    .. "moonshard_row, pg_catalog.pg_class moonshard_table WHERE moonshard_table.oid = moonshard_row.typrelid "
    .. "AND moonshard_row.oid = coalesce(nullif(@.typelem, 0), @.oid)) END",
  ["information_schema.referential_constraints"] = OWNER_OF_KEY:format "'f'",
  ["information_schema.check_constraints"] = OWNER_OF_KEY:format "'c'",
  -- For a foreign key, `table_name` is the table that it refers to.
  ["information_schema.constraint_column_usage"] = "coalesce(" .. OWNER_OF_KEY:format("'f' AND confrelid "
    .. "IN (SELECT oid FROM pg_catalog.pg_class moonshard_target WHERE relname = @.table_name)")
    .. ", @.table_name)",
}

-- The columns with a row's schema and name, to tell the engine's own objects. Those are all named like `gate_v1`.
local OBJECT_OF = {
  ["pg_catalog.pg_class"] = { "relnamespace", "relname" }, ["pg_catalog.pg_type"] = { "typnamespace", "typname" },
  ["pg_catalog.pg_proc"] = { "pronamespace", "proname" }, ["pg_catalog.pg_constraint"] = { "connamespace", "conname" },
  ["pg_catalog.pg_tables"] = { "schemaname", "tablename" }, ["pg_catalog.pg_indexes"] = { "schemaname", "tablename" },
  ["pg_catalog.pg_sequences"] = { "schemaname", "sequencename" },
  ["information_schema.sequences"] = { "sequence_schema", "sequence_name" },
  ["information_schema.routines"] = { "routine_schema", "routine_name" },
  ["information_schema.check_constraints"] = { "constraint_schema", "constraint_name" },
  ["information_schema.referential_constraints"] = { "constraint_schema", "constraint_name" },
}
for name in ([[tables columns table_constraints key_column_usage constraint_column_usage table_privileges
  column_privileges role_table_grants]]):gmatch "%S+" do
  local catalog = "information_schema." .. name
  TABLE_OF[catalog], OBJECT_OF[catalog] = TABLE_OF[catalog] or "@.table_name", { "table_schema", "table_name" }
end
for name in ("pg_stat_user_tables pg_stat_user_indexes pg_statio_user_tables"):gmatch "%S+" do
  TABLE_OF["pg_catalog." .. name], OBJECT_OF["pg_catalog." .. name] = "@.relname", { "schemaname", "relname" }
end

local OWN_SCHEMAS, OWN_NAME = "('moonshard', 'moonshard_commit')", "'_v[0-9]+(_|$)'"
local OWN_SCHEMA_OIDS = "(SELECT oid FROM pg_catalog.pg_namespace WHERE nspname IN " .. OWN_SCHEMAS .. ")"
-- The schemas in which a resharding stages new nodes, logs changes and sets old nodes aside (admin/reshard/plan.lua).
local WORK_SCHEMA = "'^moonshard_(new|old|log)_[0-9a-f]{12}'"
local WORK_SCHEMA_OIDS = "(SELECT oid FROM pg_catalog.pg_namespace WHERE nspname ~ " .. WORK_SCHEMA .. ")"
-- A role named moonshard may keep its own tables in the schema of that name.
local IS_USERS_SCHEMA = "@.%s !~ " .. WORK_SCHEMA .. " AND @.%s NOT IN " .. OWN_SCHEMAS
  .. " OR @.%s = ANY (pg_catalog.current_schemas(false)) "
  .. "OR @.%s IN " .. OWN_SCHEMAS .. " AND EXISTS (SELECT FROM pg_catalog.pg_class moonshard_table WHERE "
  .. "relnamespace = pg_catalog.to_regnamespace(pg_catalog.quote_ident(@.%s)) AND relname !~ " .. OWN_NAME .. ")"
local IS_USERS_TRIGGER = "@.%s !~ '^moonshard_(shell$|reshard_|lookup_)'"

local IS_SHOWN = "NOT EXISTS (SELECT FROM pg_catalog.pg_class moonshard_shell "
  .. "WHERE moonshard_shell.relname = (%s::pg_catalog.jsonb ->> %s::pg_catalog.text)::pg_catalog.name)"

-- Tests that leave out what the engine has made for itself, such as the objects that guard a shell.
local IS_USERS = {
  ["pg_catalog.pg_trigger"] = IS_USERS_TRIGGER:format "tgname",
  ["information_schema.triggers"] = IS_USERS_TRIGGER:format "trigger_name" .. " AND @.trigger_schema !~ "
    .. WORK_SCHEMA,
  ["pg_catalog.pg_index"] = "NOT EXISTS (SELECT FROM pg_catalog.pg_class moonshard_table "
    .. "WHERE moonshard_table.oid = @.indrelid AND relnamespace IN " .. WORK_SCHEMA_OIDS .. ")",
  ["pg_catalog.pg_statistic_ext"] = "@.stxname !~ '^moonshard_shell_'",
  ["pg_catalog.pg_namespace"] = (IS_USERS_SCHEMA:gsub("%%s", "nspname")),
  ["information_schema.schemata"] = (IS_USERS_SCHEMA:gsub("%%s", "schema_name")),
}
for catalog, columns in pairs(OBJECT_OF) do
  local schema, is_oid = columns[1], columns[1]:find "namespace$"
  IS_USERS[catalog] = ("(@.%s NOT IN %s OR @.%s !~ %s) AND @.%s %s"):format(schema,
    is_oid and OWN_SCHEMA_OIDS or OWN_SCHEMAS, columns[2], OWN_NAME,
    schema, is_oid and "NOT IN " .. WORK_SCHEMA_OIDS or "!~ " .. WORK_SCHEMA)
end

local function unless_hinted(call)
  return call.hint and call.hint.source and { "true OR " } or nil
end

---Dynamic nodes stay in sight, since they are made and dropped by their own names.
---@param rules moonshard.Rules
---@return string? literal a JSON object: the logical name of each node on the default source that has another
function catalog_listing.logical_names(rules)
  local names = {}
  for _, logical in ipairs(rules.spellings) do
    for _, node in ipairs(logical.nodes_on[rules.default_source] or {}) do
      if node.table ~= logical.name and not node.dynamic then names[node.table] = logical.name end
    end
  end
  return next(names) and quote.string(json.encode(names)) or nil
end

---@param item moonshard.Item a table
---@return string name with its schema, if the table is a catalog
function catalog_listing.name_of(item)
  return (item.node.schemaname or "pg_catalog") .. "." .. item.node.relname
end

---@param statement moonshard.Statement
---@param call moonshard.Node
---@return boolean is_in_from the call is part of a function in FROM, where a subquery may not fit
function catalog_listing.is_in_from(statement, call)
  return tree.find(statement.root, function(part)
    return part.tag == "RangeFunction" and tree.find(part, function(inner) return inner == call end)
  end) ~= nil
end

---@param context moonshard.Context of a read
function catalog_listing.restrict(context)
  local names = catalog_listing.logical_names(context.rules)
  for _, item in ipairs(context.statement.tables) do
    local catalog = catalog_listing.name_of(item)
    local function of_row(sql) return (sql:gsub("@", function() return quote.name(item.name) end)) end
    local function restrict(sql)
      restriction.add(context, item, { { as = "sql", otherwise = {}, fill = unless_hinted }, sql })
    end
    -- On the inner side of an outer join, a catalog looks rows up and lists none.
    if restriction.fits_where(item) then
      if names and TABLE_OF[catalog] then restrict(IS_SHOWN:format(names, of_row(TABLE_OF[catalog]))) end
      if IS_USERS[catalog] then restrict(of_row(IS_USERS[catalog])) end
    end
  end
end

return catalog_listing
