-- Keeps physical tables, and their indexes, out of listings of the catalog. A source hint shows them.
--   FROM pg_tables  ->  FROM pg_tables WHERE (the row is not about a node of a table that has a shell)
local json = require "cjson"
local quote = require "moonshard.sql.quote"
local restriction = require "moonshard.rewrite.restriction"

local catalog_listing = {}

-- The name of the table that a row is about. `@` stands for the row.
local TABLE_OF = {
  ["pg_catalog.pg_tables"] = "@.tablename", ["pg_catalog.pg_indexes"] = "@.tablename",
  ["pg_catalog.pg_class"] = "coalesce((SELECT moonshard_table.relname FROM pg_catalog.pg_index moonshard_index, "
    .. "pg_catalog.pg_class moonshard_table WHERE moonshard_index.indexrelid = @.oid "
    .. "AND moonshard_table.oid = moonshard_index.indrelid), @.relname)",
}
for name in ("tables columns table_constraints key_column_usage constraint_column_usage"):gmatch "%S+" do
  TABLE_OF["information_schema." .. name] = "@.table_name"
end

local IS_SHOWN = "NOT EXISTS (SELECT FROM pg_catalog.pg_class moonshard_shell "
  .. "WHERE moonshard_shell.relname = (%s::pg_catalog.jsonb ->> %s::pg_catalog.text)::pg_catalog.name)"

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
  for _, item in ipairs(next(names) and context.statement.tables or {}) do
    local name = TABLE_OF[(item.node.schemaname or "pg_catalog") .. "." .. item.node.relname]
    -- On the inner side of an outer join, a catalog looks rows up and lists none.
    if name and restriction.fits_where(item) then
      name = name:gsub("@", function() return quote.name(item.name) end)
      restriction.add(context, item, {
        { as = "sql", otherwise = {}, fill = unless_hinted }, IS_SHOWN:format(quote.string(json.encode(names)), name),
      })
    end
  end
end

return catalog_listing
