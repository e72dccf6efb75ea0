-- Puts a subquery in a table's place, and makes up for what a subquery lacks.
local columns = require "moonshard.plan.columns"
local items = require "moonshard.sql.items"
local layout = require "moonshard.sql.layout"
local template = require "moonshard.plan.template"
local traits = require "moonshard.sql.traits"

local stand_ins = {}

---@param context moonshard.Context
---@param item moonshard.Item a table
---@param rows moonshard.Piece a SELECT with its columns
---@param overrides moonshard.Token[]
function stand_ins.replace(context, item, rows, overrides)
  local view, span = context.statement, assert(item.span)
  local alias = item.node.alias and "" or " AS " .. context:quote_name(item.node.relname)
  if view:word(span.first - 1) == "table" then
    local keyword = { first = span.first - 1, last = span.first - 1 }
    table.insert(overrides, template.token("replace", keyword, "SELECT * FROM"))
  end
  table.insert(overrides, template.token("replace", span, "(", rows, ")" .. alias))
  if item.sample then table.insert(overrides, template.token("replace", item.sample, "")) end
  for _, reference in ipairs(item.table.kind ~= "sharded" and view.references or {}) do
    if reference.item == item and #reference.fields > 2 then
      local written = view:span(reference)
      table.insert(overrides, template.token("replace", { first = written.first, last = written.last - 3 }, ""))
    end
  end
end

-- A column that USING merged is one side's column too, except in a full join.
local function under_joins(column)
  while column.from and column.item.kind == "join" do
    column = column.from
  end
  return column
end

-- Maps each column outside aggregates to SQL that names it, or to true. A join's alias may hide its table's name.
local function shown_columns(view, query)
  local shown, is_aggregate = {}, {}
  for _, call in ipairs(query.traits.aggregates) do
    is_aggregate[call] = true
  end
  local function visit(node)
    if is_aggregate[node] then return end
    if node.column then shown[under_joins(node.column)] = view:span(node) end
    if node.tag == "ColumnRef" and not node.column and node.item and node.item.whole_row then
      shown[node.item] = true
    end
    for _, column in ipairs(node.tag == "ColumnRef" and not node.column and node.item and node.item.columns or {}) do
      shown[under_joins(column)] = shown[under_joins(column)] or true
    end
    for _, child in ipairs(node) do
      visit(child)
    end
  end
  for position, output in ipairs(query.outputs) do
    if output.from then shown[under_joins(output.from)] = query.open or tostring(position) end
  end
  local node = query.node
  for _, field in ipairs({ "targetList", "sortClause", "windowClause", "distinctClause" }) do
    for _, entry in ipairs(node[field] or {}) do
      visit(entry)
    end
  end
  if node.havingClause then visit(node.havingClause) end
  return shown
end

---A subquery has no primary key, so the columns that GROUP BY covered through one are added to it.
---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[]
---@param is_replaced fun(item: moonshard.Item): boolean
function stand_ins.complete_groups(context, query, overrides, is_replaced)
  if not query.node.groupClause or traits.has_grouping_sets(query) then return end
  local view, shown, added = context.statement, shown_columns(context.statement, query), {}
  items.each(query.from, function(item)
    for _, column in ipairs(item.kind == "table" and is_replaced(item) and item.columns or {}) do
      if shown[column] and columns.depends_on_groups(view, query, column) then
        local qualified = context:quote_name(item.name) .. "." .. context:quote_name(column.name)
        added[#added + 1] = ", "
        added[#added + 1] = shown[column] == true and qualified or shown[column]
      end
    end
    if shown[item] and item.kind == "table" and columns.depends_on_groups(view, query, item.columns[1]) then
      added[#added + 1] = ", " .. context:quote_name(item.name) .. ".*"
    end
  end)
  if added[1] then
    table.insert(overrides, template.token("append", layout.clauses(view, query).group, unpack(added)))
  end
end

local function empty_rows(context, item)
  local list = {}
  for i, definition in ipairs(item.relation.columns) do
    list[i] = ("NULL::%s AS %s"):format(definition.type_sql, context:quote_name(definition.name))
  end
  return "SELECT " .. table.concat(list, ", ")
end

---The statement with empty subqueries for its tables. Any server can describe it, and so type its parameters.
---@param context moonshard.Context before any subquery is replaced by its rows
---@return moonshard.Template? template nil with no catalog
function stand_ins.probe(context)
  local view, overrides = context.statement, {}
  local function is_replaced(item)
    return item.table.kind ~= "broadcast"
  end
  for _, item in ipairs(view.tables) do
    if not item.relation then return nil end
    if is_replaced(item) then stand_ins.replace(context, item, empty_rows(context, item), overrides) end
  end
  for _, query in ipairs(view.queries) do
    stand_ins.complete_groups(context, query, overrides, is_replaced)
  end
  return template.compose(context, { view:whole() }, overrides)
end

return stand_ins
