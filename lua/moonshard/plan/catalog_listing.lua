-- Keeps physical tables, their indexes, constraints and sequences out of listings of the catalog. A source hint
-- shows them.
--   FROM pg_tables  ->  FROM pg_tables WHERE (the row is not about a node of a table that has a shell)
local json = require "cjson"
local quote = require "moonshard.sql.quote"
local restriction = require "moonshard.rewrite.restriction"

local catalog_listing = {}

local OWNER_OF_SEQUENCE = "(SELECT pg_catalog.min(moonshard_table.relname::pg_catalog.text) FROM pg_catalog.pg_class "
  .. "moonshard_sequence, pg_catalog.pg_depend moonshard_link, pg_catalog.pg_class moonshard_table "
  .. "WHERE moonshard_sequence.relkind = 'S' AND moonshard_sequence.%s AND moonshard_link.classid = 1259 "
  .. "AND moonshard_link.objid = moonshard_sequence.oid AND moonshard_link.refclassid = 1259 "
  .. "AND moonshard_table.oid = moonshard_link.refobjid)"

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
}
for name in ("tables columns table_constraints key_column_usage constraint_column_usage"):gmatch "%S+" do
  TABLE_OF["information_schema." .. name] = "@.table_name"
end

local IS_SHOWN = "NOT EXISTS (SELECT FROM pg_catalog.pg_class moonshard_shell "
  .. "WHERE moonshard_shell.relname = (%s::pg_catalog.jsonb ->> %s::pg_catalog.text)::pg_catalog.name)"

-- Tests that leave out the objects which guard a shell.
local IS_NO_GUARD = {
  ["pg_catalog.pg_trigger"] = "@.tgname <> 'moonshard_shell'",
  ["information_schema.triggers"] = "@.trigger_name <> 'moonshard_shell'",
  ["pg_catalog.pg_statistic_ext"] = "@.stxname !~ '^moonshard_shell_'",
}

local function unless_hinted(call)
  return call.hint and call.hint.source and { "true OR " } or nil
end

-- Dynamic nodes stay in sight, since they are made and dropped by their own names.
local function logical_names(rules)
  local names = {}
  for _, logical in ipairs(rules.spellings) do
    for _, node in ipairs(logical.nodes_on[rules.default_source] or {}) do
      if node.table ~= logical.name and not node.dynamic then names[node.table] = logical.name end
    end
  end
  return names
end

---@param context moonshard.Context of a read
function catalog_listing.restrict(context)
  local names = logical_names(context.rules)
  for _, item in ipairs(context.statement.tables) do
    local catalog = (item.node.schemaname or "pg_catalog") .. "." .. item.node.relname
    local name = next(names) and TABLE_OF[catalog]
    local sql = name or IS_NO_GUARD[catalog]
    -- On the inner side of an outer join, a catalog looks rows up and lists none.
    if sql and restriction.fits_where(item) then
      sql = sql:gsub("@", function() return quote.name(item.name) end)
      restriction.add(context, item, { { as = "sql", otherwise = {}, fill = unless_hinted },
        name and IS_SHOWN:format(quote.string(json.encode(names)), sql) or sql })
    end
  end
end

return catalog_listing
