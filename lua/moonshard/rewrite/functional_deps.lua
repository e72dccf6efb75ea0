-- PostgreSQL lets a query that groups by a table's primary key select its other columns. Once a subquery or gathered
-- rows stand for the table there is no primary key, so those columns are added to GROUP BY:
--   SELECT id, name FROM t GROUP BY id  ->  SELECT id, name FROM (...) t GROUP BY id, name
local collections = require "moonshard.util.collections"
local columns = require "moonshard.sql.columns"
local equality = require "moonshard.sql.equality"
local errors = require "moonshard.util.errors"
local grouping_sets = require "moonshard.rewrite.grouping_sets"
local items = require "moonshard.sql.items"
local layout = require "moonshard.sql.layout"
local query_properties = require "moonshard.sql.query_properties"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local functional_deps = {}

local under_joins = equality.under_joins

-- A key is NULL in the grouping sets that lack it, and must not be added to them.
local function key_columns(statement, query)
  local found = {}
  for _, key in ipairs(query_properties.group_keys(query)) do
    local output = query_properties.output_of(statement, query, key) or key.likely_output
    local column = output and output.from or key.column
    local whole_row = not column and (output and output.expression or key).item
    if column or whole_row then found[whole_row or under_joins(column)] = true end
  end
  return found
end

local function is_group_key(statement, keys, node)
  return collections.any(keys, function(key) return equality.same(statement, key, node) end)
end

local function grouped_expressions(query)
  local list = { query.node.havingClause }
  for _, field in ipairs({ "targetList", "sortClause", "windowClause", "distinctClause" }) do
    local entries = query.node[field] or {}
    table.move(entries, 1, #entries, #list + 1, list)
  end
  return list
end

-- The column references that stand outside aggregates.
local function loose_references(query)
  local found, is_aggregate = {}, {}
  for _, call in ipairs(query.properties.aggregates) do
    is_aggregate[call] = true
  end
  for _, root in ipairs(grouped_expressions(query)) do
    tree.walk(root, function(node)
      if node.tag == "ColumnRef" then found[#found + 1] = node end
      return not is_aggregate[node]
    end)
  end
  return found
end

-- The references inside a repeated key of GROUP BY need no cover. PostgreSQL looks for no keys inside a subquery.
local function within_keys(statement, query)
  local found, keys = {}, query_properties.group_expressions(statement, query)
  for _, root in ipairs(grouped_expressions(query)) do
    query_properties.each_own(root, function(node)
      if not (node.tag and is_group_key(statement, keys, node)) then return true end
      tree.walk(node, function(inner) found[inner] = true end)
      return false
    end)
  end
  return found
end

local function outside_keys(statement, query, references)
  local covered = within_keys(statement, query)
  return collections.filter(references, function(node) return not covered[node] end)
end

-- Maps each `t.*` that stands for a list of columns to its holder: an entry of a select list, or a ROW.
local function expanding_stars(query)
  local found = {}
  for _, root in ipairs(grouped_expressions(query)) do
    tree.walk(root, function(node)
      for _, child in ipairs((node.tag == "ResTarget" or node.tag == "RowExpr") and node or {}) do
        if child.tag == "ColumnRef" and tree.is_star(child) then found[child] = node end
      end
    end)
  end
  return found
end

-- Maps each column outside aggregates to SQL that names it, or to true. A join's alias may hide its table's name.
local function shown_columns(statement, query, references)
  local shown = {}
  for position, output in ipairs(query.outputs) do
    if output.from then shown[under_joins(output.from)] = query.open or tostring(position) end
  end
  for _, node in ipairs(references) do
    if node.column then shown[under_joins(node.column)] = statement:span(node) end
    if not node.column and node.item then
      shown[node.item] = node.item.whole_row
      for _, column in ipairs(node.item.columns) do
        shown[under_joins(column)] = shown[under_joins(column)] or true
      end
    end
  end
  return shown
end

-- All the rows of a group have the same value, so any will do. The subquery keeps the column's name.
local function any_value(context, column, name, written)
  local tail = (" AS text)) AS %s) AS %s)"):format(column.definition.type_sql, context:quote_name(name))
  return "(SELECT CAST(min(CAST(", written, tail
end

local function qualified(context, column)
  local named = column
  while named and not named.item.name do
    named = named.from
  end
  return (named and context:quote_name(named.item.name) .. "." or "") .. context:quote_name((named or column).name)
end

local function columns_of_star(query, star, holder)
  if star.item then return star.item.columns, star.item.open end
  local list = {}
  for _, output in ipairs(query.outputs) do
    if output.target == holder then list[#list + 1] = output.from end
  end
  return list, query.open
end

local function expand_star(context, picked, list, is_open)
  local texts, needed = {}, false
  for i, column in ipairs(list) do
    local stored, written = under_joins(column), qualified(context, column)
    texts[i] = picked[stored] and table.concat { any_value(context, stored, column.name, written) } or written
    needed = needed or picked[stored]
  end
  if needed and is_open then errors.refuse("GROUP BY over gathered rows cannot cover this *: list its columns") end
  return needed and table.concat(texts, ", ") or nil
end

-- A column of a type without equality, such as json, cannot be added to GROUP BY, so it is read through an aggregate.
-- Gives the pieces that replace a reference to one.
local function pick_value(context, query, node, picked, star_holder)
  if star_holder then return expand_star(context, picked, columns_of_star(query, node, star_holder)) end
  local span, column = context.statement:span(node), node.column and under_joins(node.column)
  if picked[column] then return any_value(context, column, node.column.name, span) end
  if column or not picked[node.item] then return nil end
  local label = context:quote_name(node.fields[#node.fields].sval or node.item.name)
  return "(SELECT (array_agg(", span, "))[1] AS " .. label .. ")"
end

local function pick_values(context, query, references, picked, overrides)
  local statement, stars = context.statement, expanding_stars(query)
  for _, node in ipairs(references) do
    local pieces = { pick_value(context, query, node, picked, stars[node]) }
    if pieces[1] then table.insert(overrides, template.token("replace", statement:span(node), unpack(pieces))) end
  end
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[]
---@param is_replaced fun(item: moonshard.Item): boolean
function functional_deps.cover(context, query, overrides, is_replaced)
  if not query.node.groupClause then return end
  local statement, added, picked = context.statement, {}, {}
  local references, has_sets = loose_references(query), query_properties.has_grouping_sets(query)
  local outside = has_sets and outside_keys(statement, query, references)
  local may_be_key = has_sets and grouping_sets.columns(statement, query) or {}
  local shown, is_key = shown_columns(statement, query, outside or references), key_columns(statement, query)
  items.each(query.from, function(item)
    local first = item.kind == "table" and is_replaced(item) and item.columns[1]
    if not (first and columns.depends_on_groups(statement, query, first)) then return end
    for _, column in ipairs(item.columns) do
      if columns.lacks_equality(column) then
        picked[column], picked[item] = true, true
      elseif shown[column] and not is_key[column] then
        if may_be_key[column] then grouping_sets.refuse(('the column "%s"'):format(column.name)) end
        added[#added + 1] = ", "
        added[#added + 1] = shown[column] == true and qualified(context, column) or shown[column]
      end
    end
    if shown[item] and not (picked[item] or is_key[item]) then
      added[#added + 1] = ", " .. context:quote_name(item.name) .. ".*"
    end
  end)
  if next(picked) then
    pick_values(context, query, outside or outside_keys(statement, query, references), picked, overrides)
  end
  if added[1] then
    table.insert(overrides, template.token("append", layout.clauses(statement, query).group, unpack(added)))
  end
end

return functional_deps
