-- Puts a subquery in a table's place: `FROM t_order o` becomes `FROM (SELECT ...) o`.
-- A subquery's rows have no named type, so where the statement uses `o` as a value, that is cast to the table's type.
local columns = require "moonshard.sql.columns"
local functional_deps = require "moonshard.rewrite.functional_deps"
local items = require "moonshard.sql.items"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local derived_table = {}

local function is_whole_row(node)
  return node.tag == "ColumnRef" and not node.column and node.item ~= nil
end

local function may_hold_rows(node)
  if node.tag ~= "ColumnRef" then return false end
  local column = node.column
  while column and column.from do
    column = column.from
  end
  return is_whole_row(node) or (column ~= nil and not column.definition)
end

-- PostgreSQL finds the fields of a subquery's row only while it can trace the value back to that subquery.
local function needs_row_type(node)
  if node.tag == "A_Indirection" then
    local last = node.indirection[#node.indirection]
    return last.tag ~= "A_Indices" and not is_whole_row(node.arg) and tree.find(node.arg, may_hold_rows)
  end
  local call = node.tag == "RangeFunction" and not node.coldeflist and node.functions[1].items[1]
  local name = call and call.funcname and call.funcname[#call.funcname].sval or ""
  return (name == "unnest" or name:find("populate_record")) and tree.find(node, may_hold_rows)
end

local function has_domain(item)
  for _, column in ipairs(item.relation and item.relation.columns or {}) do
    if column.domain or column.element_base then return true end
  end
  return false
end

-- Whether a row's parent node uses only its fields' names and values, and not its type.
local function takes_any_row(statement, parent)
  if parent.tag == "FuncCall" then
    local name = parent.funcname[#parent.funcname].sval
    return (parent.routine or {}).builtin and name ~= "pg_typeof" and not name:find "populate" and (name:find "json"
      or name == "count" or name == "concat" or name == "format")
  end
  if parent.tag == "ResTarget" then
    for _, target in ipairs(statement.root.targetList or {}) do
      if target == parent then return true end
    end
  end
  return parent.tag == "NullTest" or parent.tag == "TypeCast" and tree.builtin_name(parent.typeName.names) == "text"
end

-- `t.*` is a row value too, as in `to_json(t.*)`, except where it stands for a list of columns.
local function row_values(node, item, found)
  local expands = node.tag == "RowExpr" or node.tag == "List" or node.tag == "ResTarget"
  for _, child in ipairs(node) do
    if is_whole_row(child) and child.item == item and node.tag ~= "A_Indirection" and not child.fields[3] then
      if not child.fields[2] or (tree.is_star(child) and not expands) then
        found[#found + 1] = { reference = child, parent = node }
      end
    end
    row_values(child, item, found)
  end
  return found
end

-- A cast alone would turn the NULL of an outer join into a row of NULLs.
-- It also checks domains again, which stored values may break after `ADD CHECK ... NOT VALID`. So a row with a domain
-- is cast only where its type matters.
local function cast_rows(statement, item, schema, name, overrides)
  for _, value in ipairs(row_values(statement.root, item, {})) do
    local span = statement:span(value.reference)
    if not (has_domain(item) and takes_any_row(statement, value.parent)) then
      table.insert(overrides, template.token("replace", span,
        "CASE WHEN ", span, " IS NOT DISTINCT FROM NULL THEN NULL ELSE CAST(", span, " AS " .. schema, name, ") END"))
    end
  end
end

-- Unlike a subquery, a function in FROM gives rows of a named type, but it has no indexes.
local function from_item(context, item, rows, overrides)
  local statement, is_everywhere = context.statement, #item.table.sources == #context.rules.source_names
  if not (item.whole_row and is_everywhere and not item.open) then return { "(", rows, ")" } end
  local schema = item.node.schemaname and context:quote_name(item.node.schemaname) .. "." or ""
  local name = context:row_type(item.table, context:quote_name(item.node.relname))
  -- GROUP BY matches a row only as it is written, so it takes no cast. Its fields must not take column aliases.
  local is_grouped = item.query.node.groupClause
  if (is_grouped and item.node.alias and item.node.alias.colnames) or tree.find(statement.root, needs_row_type) then
    return { "unnest(ARRAY(SELECT CAST(ROW(moonshard.*) AS " .. schema, name, ") FROM (", rows, ") AS moonshard))" }
  end
  if not is_grouped then cast_rows(statement, item, schema, name, overrides) end
  return { "(", rows, ")" }
end

---@param context moonshard.Context
---@param item moonshard.Item a table
---@param rows moonshard.Piece a SELECT with its columns
---@param overrides moonshard.Token[]
function derived_table.replace(context, item, rows, overrides)
  local statement, span = context.statement, assert(item.span)
  local alias = item.node.alias and "" or " AS " .. context:quote_name(item.node.relname)
  local keyword = items.table_keyword(item)
  if keyword then table.insert(overrides, template.token("replace", keyword, "SELECT * FROM")) end
  local pieces = from_item(context, item, rows, overrides)
  pieces[#pieces + 1] = alias
  table.insert(overrides, template.token("replace", span, unpack(pieces)))
  if item.sample then table.insert(overrides, template.token("replace", item.sample, "")) end
  for _, reference in ipairs(item.table.kind ~= "sharded" and statement.references or {}) do
    if reference.item == item and #reference.fields > 2 then
      local written = statement:span(reference)
      table.insert(overrides, template.token("replace", { first = written.first, last = written.last - 3 }, ""))
    end
  end
end

-- A stand-in for a table that has its columns' types, for SQL that reads none of its rows.
local function typed_nulls(context, item, only_used)
  local list = {}
  for i, definition in ipairs(item.relation.columns) do
    local column = only_used and columns.stored(item, definition.name)
    local type_sql = "::" .. definition.type_sql .. (definition.collation and " COLLATE " .. definition.collation or "")
    list[i] = (column and not column.used and "NULL" or "NULL" .. type_sql) .. " AS "
      .. context:quote_name(definition.name)
  end
  return "SELECT " .. table.concat(list, ", ")
end

local function is_replaced(item)
  return item.table.kind ~= "broadcast" and item ~= item.query.target
end

---Replaces the tables in a query and its subqueries by stand-ins, so that a server which lacks them can parse it.
---@param context moonshard.Context
---@param query moonshard.Query whose tables are all in the catalog
---@param overrides moonshard.Token[]
function derived_table.empty_tables(context, query, overrides)
  if query.materialized then return end
  items.each(query.from, function(item)
    if item.kind == "table" and is_replaced(item) then
      -- Without the LIMIT, the planner would put NULL into `1 / coalesce(x, 0)` and fail.
      derived_table.replace(context, item, typed_nulls(context, item, true) .. " LIMIT 0", overrides)
    end
  end)
  for _, child in ipairs(query.children) do derived_table.empty_tables(context, child, overrides) end
  functional_deps.cover(context, query, overrides, is_replaced)
end

---The statement with empty subqueries for its tables. Any server can describe it, and so type its parameters.
---The target of a write stays, so that needs one of its nodes.
---@param context moonshard.Context before any subquery is replaced by its rows
---@return moonshard.Template? template nil with no catalog
function derived_table.probe(context)
  local statement, overrides = context.statement, {}
  for _, item in ipairs(statement.tables) do
    if not item.relation then return nil end
    if is_replaced(item) then derived_table.replace(context, item, typed_nulls(context, item), overrides) end
  end
  for _, query in ipairs(statement.queries) do
    functional_deps.cover(context, query, overrides, is_replaced)
  end
  return template.compose(context, { statement:whole() }, overrides)
end

return derived_table
