-- Writes the shards' query for one gathered FROM item: the columns that are used, of the rows that can matter.
local add_all = require("moonshard.util.collections").add_all
local correlation = require "moonshard.plan.distributed.correlation"
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local operator = require "moonshard.plan.operator"
local scatter = require "moonshard.plan.distributed.scatter"
local template = require "moonshard.rewrite.template"

local fetch = {}

local function alias_of(context, item)
  return context:quote_name(item.name == "partner" and "own" or assert(item.name))
end

local function positions_of(item)
  local positions = {}
  for i, column in ipairs(item.columns) do positions[column] = i end
  return positions
end

---How the shards' query names the columns of an item.
---@param context moonshard.Context
---@param item moonshard.Item
---@param alias? string of a table, if not the one that it is fetched under
---@return fun(column: moonshard.Column): string
function fetch.column_names(context, item, alias)
  local positions = item.kind ~= "table" and positions_of(item)
  return function(column)
    if positions then return positions[column] and "q.c" .. positions[column] end
    return (alias or alias_of(context, item)) .. "." .. context:quote_name(column.stored or column.name)
  end
end

---@param pieces moonshard.Piece[]
---@param context moonshard.Context
---@param item moonshard.Item a table
---@param alias string
---@return moonshard.Piece[] pieces with a FROM clause added
function fetch.add_table(pieces, context, item, alias)
  local node = item.node
  local head = (node.inh and "" or "ONLY ") .. (node.schemaname and context:quote_name(node.schemaname) .. "." or "")
  local name = item.table.kind == "sharded" and context:physical_name(item) or context:quote_name(node.relname)
  return add_all(pieces, { " FROM " .. head, name, " AS " .. alias })
end

---@param pieces moonshard.Piece[]
---@param conditions moonshard.Piece[][]
---@return moonshard.Piece[] pieces with a WHERE clause added, if there are conditions
function fetch.add_where(pieces, conditions)
  for i, condition in ipairs(conditions) do
    add_all(pieces, { i == 1 and " WHERE " or " AND " })
    add_all(pieces, condition)
  end
  return pieces
end

local function selection(item, name_of, keys)
  local keeps_places, selected, names, position = item.kind ~= "table" or item.by_position, {}, {}, {}
  for _, column in ipairs(item.columns) do
    if (column.used or keeps_places) and (not keys or keys[column]) then
      names[#names + 1] = column.stored or (column.from or column).name
      selected[#names], position[names[#names]] = column.used and name_of(column) or "NULL", #names
    end
  end
  if item.open then return "*" end
  if not names[1] then return "NULL", { "moonshard_1" }, position end
  return table.concat(selected, ", "), names, position
end

local function index_positions(item, position)
  local indexes = {}
  for _, index in ipairs(item.relation and item.relation.indexes or {}) do
    local leading = {}
    for i, name in ipairs(index.columns) do
      if not position[name] then break end
      leading[i] = position[name]
    end
    indexes[#indexes + 1] = leading[1] and leading or nil
  end
  return indexes
end

local function has_unsharded_table(statement)
  for _, item in ipairs(statement.tables) do
    if item.table.kind ~= "sharded" then return true end
  end
  return false
end

-- With no GROUP BY, a node that has no rows would still give one.
local function group_clause(grouping, list)
  if next(grouping.keys) then return " GROUP BY " .. list end
  return grouping.partials[1] and " HAVING count(*) > 0" or " LIMIT 1"
end

local function add_partials(pieces, names, grouping)
  local type_holes = {}
  for i, partial in ipairs(grouping.partials) do
    add_all(add_all(pieces, { ", " }), partial.pieces)
    names[#names + 1] = partial.name
    type_holes[#names] = grouping.type_holes[i]
  end
  return type_holes
end

local function new_spool(context, node, pieces, names, ending)
  add_all(fetch.add_where(pieces, node.where), { node.key_filter and node.key_filter.hole })
  local steps = template.compose(context, add_all(pieces, { ending }), node.overrides)
  -- A broadcast table has no distribution, and one copy gives all its rows.
  local rows = node.distribution and operator.append({ scatter.new(context, steps, node.tables, node.distribution) })
    or operator.finish(steps, node.tables[1].table.sources[1])
  return (inputs.new(rows, { node.tables[1] }, names))
end

---@param context moonshard.Context
---@param node moonshard.LogicalFetch
---@return moonshard.SpoolOperator
function fetch.table(context, node)
  local item, grouping = node.item, node.grouping
  local list, names, position = selection(item, fetch.column_names(context, item), grouping and grouping.keys)
  local pieces = { "SELECT " .. list }
  local type_holes = grouping and add_partials(pieces, names, grouping)
  fetch.add_table(pieces, context, item, alias_of(context, item))
  if item.sample then add_all(pieces, { " ", item.sample }) end
  local spool = new_spool(context, node, pieces, names, grouping and group_clause(grouping, list))
  spool.type_holes = type_holes
  spool.reduction = grouping and (grouping.partials[1] and "pre-aggregated" or "de-duplicated")
  spool.indexes = index_positions(item, position or {})
  spool.meets_tables = has_unsharded_table(context.statement)
  spool.correlation = correlation.of(context, item, node.conditions, function(column)
    return position and position[column.stored]
  end)
  return spool
end

---@param context moonshard.Context
---@param node moonshard.LogicalFetch a subquery, or the only reader of a WITH query
---@return moonshard.SpoolOperator
function fetch.subquery(context, node)
  local item, aliases, positions = node.item, {}, positions_of(node.item)
  for i in ipairs(item.columns) do aliases[i] = "c" .. i end
  local list, names = selection(item, fetch.column_names(context, item))
  local body = layout.span(context.statement, item.body)
  local pieces = { "SELECT " .. list .. " FROM (", body, ") AS q (" .. table.concat(aliases, ", ") .. ")" }
  local spool = new_spool(context, node, pieces, names)
  spool.correlation = not item.cte and correlation.of(context, item, node.conditions, function(column)
    return positions[column]
  end) or nil
  return spool
end

fetch.alias_of = alias_of

return fetch
