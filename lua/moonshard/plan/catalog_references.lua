-- A table with no shell is its own node in the catalog, so its foreign keys refer to nodes, which listings leave out.
-- This shows the shell in that node's place, unless the query has a source hint.
--   SELECT confrelid FROM pg_constraint  ->  SELECT (the shell of confrelid, or else confrelid) FROM pg_constraint
local any = require("moonshard.util.collections").any
local catalog_listing = require "moonshard.plan.catalog_listing"
local shell = require "moonshard.topology.shell"
local tree = require "moonshard.sql.tree"

local catalog_references = {}

-- In these queries, `given` is the catalog's value, and `names` a JSON object of logical names by physical name.
local SHELLS = "pg_catalog.pg_class node JOIN pg_catalog.pg_class shell ON shell.relnamespace = node.relnamespace "
  .. "AND shell.relname = (names ->> node.relname::pg_catalog.text)::pg_catalog.name"
local INDEXES = SHELLS .. " JOIN pg_catalog.pg_index own ON own.indrelid = node.oid "
  .. "JOIN pg_catalog.pg_index shown ON shown.indrelid = shell.oid AND shown.indisprimary = own.indisprimary "
  .. "AND shown.indisunique AND pg_catalog.substring(pg_catalog.pg_get_indexdef(shown.indexrelid), ' USING .*') "
  .. "= pg_catalog.substring(pg_catalog.pg_get_indexdef(own.indexrelid), ' USING .*')"
local COLUMNS = {
  ["pg_catalog.pg_constraint.confrelid"] = "shell.oid FROM " .. SHELLS .. " WHERE node.oid = given",
  ["pg_catalog.pg_constraint.conindid"] = "shown.indexrelid FROM " .. INDEXES .. " WHERE own.indexrelid = given",
  ["information_schema.constraint_column_usage.table_name"] =
    "(names ->> given::pg_catalog.text)::information_schema.sql_identifier",
  ["information_schema.referential_constraints.unique_constraint_name"] =
    "its.relname::information_schema.sql_identifier FROM " .. INDEXES
    .. " JOIN pg_catalog.pg_class its ON its.oid = shown.indexrelid "
    .. "JOIN pg_catalog.pg_class stored ON stored.oid = own.indexrelid WHERE stored.relname = given",
}
local DEFINITION = "pg_catalog.replace(given, written, lead || pg_catalog.quote_ident(value) || '(') "
  .. "FROM pg_catalog.jsonb_each_text(names), (VALUES ('REFERENCES '), ('.')) AS leads(lead), "
  .. "pg_catalog.concat(lead, pg_catalog.quote_ident(key), '(') AS written "
  .. "WHERE given LIKE 'FOREIGN KEY%' AND pg_catalog.strpos(given, written) > 0"

local function no_names_if_hinted(call)
  return call.hint and call.hint.source and { "'{}'" } or nil
end

local function wrap(context, node, output, query, names)
  context:prepend(node, ("(SELECT coalesce((SELECT %s LIMIT 1), given) AS %s FROM (SELECT "):format(query, output))
  context:add("append", node, { ", ", { as = "sql", otherwise = { names }, fill = no_names_if_hinted },
    "::pg_catalog.jsonb) AS moonshard_reference(given, names))" })
end

-- A single table can refer only to a sharded table that has one node.
local function may_refer_to_node(rules)
  return any(rules.spellings, function(logical)
    return logical.kind == "sharded" and not (logical.nodes[2] and shell.is_wanted(rules, logical))
  end)
end

---@param context moonshard.Context of a read
function catalog_references.rewrite(context)
  local names = may_refer_to_node(context.rules) and catalog_listing.logical_names(context.rules)
  if not names then return end
  tree.walk(context.statement.root, function(node)
    local item = node.tag == "ColumnRef" and node.column and node.column.item
    local query = item and item.kind == "table" and COLUMNS[catalog_listing.name_of(item) .. "." .. node.column.name]
    if query then wrap(context, node, node.column.name, query, names) end
    if node.tag == "FuncCall" and tree.builtin_name(node.funcname) == "pg_get_constraintdef"
      and not catalog_listing.is_in_from(context.statement, node) then
      wrap(context, node, "pg_get_constraintdef", DEFINITION, names)
    end
  end)
end

return catalog_references
