-- Builds the items of a FROM clause, each with its columns.
local labels = require "moonshard.sql.labels"
local placement = require "moonshard.topology.placement"
local scope = require "moonshard.sql.scope"
local spans = require "moonshard.sql.spans"
local tree = require "moonshard.sql.tree"

local items = {}

local JOIN_KINDS = { JOIN_INNER = "inner", JOIN_LEFT = "left", JOIN_RIGHT = "right", JOIN_FULL = "full" }

-- What a column that is passed on costs, for `Statement:spend`. Each join of a chain repeats all those before it.
local COLUMN_STEPS = 10

local function new_item(kind, node, level, name)
  name = node.alias and node.alias.aliasname or name
  return { kind = kind, node = node, query = level.query, name = name, columns = {} }
end

local function pass_on(item, columns, except)
  item.query.statement:spend(COLUMN_STEPS * #columns)
  for _, column in ipairs(columns) do
    if not (except and except[column]) then
      item.columns[#item.columns + 1] = { name = column.name, item = item, from = column }
    end
  end
end

---Applies column aliases, as in `t AS x (a, b)`. If the columns are unknown, so is which one each alias renames.
---@param item moonshard.Item
---@param aliases moonshard.Node[]?
function items.rename(item, aliases)
  if not aliases then return end
  if item.open then
    scope.use_all(item)
    item.columns = {}
  end
  for i, name in ipairs(tree.names(aliases)) do
    item.columns[i] = item.columns[i] or { item = item }
    item.columns[i].name = name
  end
end

local function add_stored_columns(item, catalog)
  if item.relation then
    for i, definition in ipairs(item.relation.columns) do
      item.columns[i] = { name = definition.name, stored = definition.name, item = item, definition = definition }
    end
    return
  end
  -- With no catalog, the rules still name the columns that matter to routing and to decorators.
  item.open = true
  local named = catalog.named_columns and catalog:named_columns(item.node.schemaname, item.node.relname) or {}
  for _, list in ipairs({ placement.of(item.table).columns, named }) do
    for _, name in ipairs(list) do
      if not scope.column_of(item, name) then
        table.insert(item.columns, { name = name, stored = name, item = item })
      end
    end
  end
end

---@param resolver moonshard.Resolver
---@param node moonshard.Node a RangeVar that names a stored relation
---@param level moonshard.Scope
---@return moonshard.Item
function items.table(resolver, node, level)
  local statement, item = resolver.statement, new_item("table", node, level, node.relname)
  item.table = resolver.rules:table(node.schemaname, node.relname)
  local relation = resolver.catalog:get(node.schemaname, node.relname)
  item.relation, item.missing = relation or nil, relation == false
  item.name_span = spans.qualified_name(statement, node)
  local first, last = item.name_span.first, item.name_span.last
  if not node.inh then
    local bracketed = statement.tokens.kind[first - 1] == "("
    first, last = first - (bracketed and 2 or 1), last + (bracketed and 1 or 0)
  elseif statement.tokens.kind[last + 1] == "operator" then
    last = last + 1
  end
  item.span = { first = first, last = last }
  add_stored_columns(item, resolver.catalog)
  item.index = #statement.tables + 1
  statement.tables[item.index] = item
  return item
end

local function from_name(resolver, node, level)
  local cte = not node.schemaname and scope.cte_named(level, node.relname)
  if not cte then
    local stored = items.table(resolver, node, level)
    stored.captured = not node.schemaname and scope.has_cte_among(level, stored.table.nodes_named)
    return stored
  end
  local item = new_item("cte", node, level, node.relname)
  item.cte, item.body, item.open = cte, cte.body, not cte.body or cte.body.open
  cte.readers[#cte.readers + 1] = item
  pass_on(item, cte.body and cte.body.outputs or {})
  items.rename(item, cte.node.aliascolnames)
  item.open = item.open or cte.node.search_clause ~= nil or cte.node.cycle_clause ~= nil
  return item
end

local function from_subquery(resolver, node, level, earlier)
  local item = new_item("subquery", node, level)
  local visible = { query = level.query, parent = level, items = node.lateral and earlier or {} }
  item.body = resolver:query(node.subquery, visible)
  item.body.holder, item.open = item, item.body.open
  pass_on(item, item.body.outputs)
  return item
end

local function from_function(resolver, node, level, earlier)
  local call = node.functions and node.functions[1].items[1]
  local item = new_item("function", node, level, call and labels.of({ at = call.at, val = call }) or "xmltable")
  item.open, item.sublinks = true, {}
  resolver:expression(node, { query = level.query, parent = level, items = earlier }, item.sublinks)
  return item
end

local function shared_names(node, left, right)
  if not node.isNatural then return tree.names(node.usingClause) end
  local names = {}
  for _, column in ipairs(left.columns) do
    if scope.column_of(right, column.name) then names[#names + 1] = column.name end
  end
  if left.open or right.open then
    scope.use_all(left)
    scope.use_all(right)
  end
  return names
end

local function merge_columns(item)
  local taken = {}
  for _, name in ipairs(shared_names(item.node, item.left, item.right)) do
    local left, right = scope.column_of(item.left, name), scope.column_of(item.right, name)
    local column = { name = name, item = item, sides = { left or right, left and right } }
    scope.use(column)
    if left and right then
      item.merged[#item.merged + 1] = column.sides
      column.from = item.join == "right" and right or item.join ~= "full" and left or nil
    elseif item.join ~= "full" then
      column.likely_from = item.join == "right" and right or item.join ~= "right" and left or nil
    end
    taken[left or column], taken[right or column] = true, true
    item.columns[#item.columns + 1] = column
  end
  return taken
end

local function from_join(resolver, node, level, earlier)
  local item = new_item("join", node, level)
  item.left = items.build(resolver, node.larg, level, earlier)
  item.right = items.build(resolver, node.rarg, level, { item.left, unpack(earlier) })
  item.join, item.merged, item.sublinks = JOIN_KINDS[node.jointype], {}, {}
  item.open = item.left.open or item.right.open
  local taken = merge_columns(item)
  if node.join_using_alias then
    item.using_alias = new_item("subquery", {}, level, node.join_using_alias.aliasname)
    pass_on(item.using_alias, item.columns)
  end
  pass_on(item, item.left.columns, taken)
  pass_on(item, item.right.columns, taken)
  if node.quals then
    local sides = { query = level.query, parent = level, items = { item.left, item.right } }
    resolver:expression(node.quals, sides, item.sublinks)
  end
  return item
end

local function from_sample(resolver, node, level, earlier)
  local item = from_name(resolver, node.relation, level)
  local statement = resolver.statement
  item.sampled, item.sublinks = true, {}
  item.sample = { first = statement.token_at[node.location] - 1, last = statement:span(node).last }
  for _, child in ipairs(node) do
    resolver:expression(child, { query = level.query, parent = level, items = earlier }, item.sublinks)
  end
  return item
end

local BUILDERS = {
  RangeVar = from_name,
  RangeSubselect = from_subquery,
  RangeFunction = from_function,
  RangeTableFunc = from_function,
  RangeTableSample = from_sample,
  JoinExpr = from_join,
}

---@param resolver moonshard.Resolver
---@param node moonshard.Node
---@param level moonshard.Scope the query's scope without its FROM items
---@param earlier moonshard.Item[] what LATERAL can see
---@return moonshard.Item
function items.build(resolver, node, level, earlier)
  local item = BUILDERS[node.tag](resolver, node, level, earlier)
  local aliases = item.node.alias and item.node.alias.colnames
  items.rename(item, aliases)
  if aliases then
    items.each({ item }, function(part)
      part.by_position = true
    end)
  end
  return item
end

---Calls `visit` on each item of a FROM list and, before a join, on its sides.
---@param list moonshard.Item[]
---@param visit fun(item: moonshard.Item)
function items.each(list, visit)
  for _, item in ipairs(list) do
    if item.kind == "join" then items.each({ item.left, item.right }, visit) end
    visit(item)
  end
end

---@param query moonshard.Query
---@param item moonshard.Item one of its FROM
---@return boolean is_locked FOR UPDATE or its kin names the item, or names none
function items.is_locked(query, item)
  for _, clause in ipairs(query.node.lockingClause or {}) do
    if not clause.lockedRels then return true end
    for _, named in ipairs(clause.lockedRels) do
      if named.relname == item.name then return true end
    end
  end
  return false
end

---`TABLE t` takes no subquery, alias or WHERE. An edit that needs one writes `SELECT * FROM` over this keyword.
---@param item moonshard.Item a table
---@return moonshard.Span? keyword nil unless the item is the table of that command
function items.table_keyword(item)
  local at = item.span.first - 1
  return item.query.statement:word(at) == "table" and { first = at, last = at } or nil
end

---Whether an outer join may put NULLs in an item's place.
---@param list moonshard.Item[] a FROM clause
---@param item moonshard.Item
---@return boolean? is_nullable nil if the item is not in the list
function items.is_nullable(list, item)
  for _, holder in ipairs(list) do
    if holder == item then return false end
    for _, side in ipairs(holder.join and { "left", "right" } or {}) do
      local found = items.is_nullable({ holder[side] }, item)
      if found ~= nil then return found or (holder.join ~= "inner" and holder.join ~= side) end
    end
  end
end

return items
