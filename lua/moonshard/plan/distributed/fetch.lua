-- Plans the shards' query for one gathered FROM item: the columns that are used, of the rows that can matter.
local colocation = require "moonshard.plan.analysis.colocation"
local columns = require "moonshard.sql.columns"
local correlation = require "moonshard.plan.distributed.correlation"
local filters = require "moonshard.plan.distributed.filters"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local links = require "moonshard.plan.analysis.colocated_joins"
local scatter = require "moonshard.plan.distributed.scatter"
local template = require "moonshard.rewrite.template"

local fetch = {}

local function add(pieces, more)
  return table.move(more, 1, #more, #pieces + 1, pieces)
end

local function table_pieces(context, item)
  local node = item.node
  local head = (node.inh and "" or "ONLY ") .. (node.schemaname and context:quote_name(node.schemaname) .. "." or "")
  return { head, item.table.kind == "sharded" and context:physical_name(item) or context:quote_name(node.relname) }
end

local function stored_names(context, alias)
  return function(column)
    return alias .. "." .. context:quote_name(column.stored or column.name)
  end
end

local function equalities(item, partner, name_of, partner_name)
  local found = {}
  for _, own in ipairs(item.columns) do
    for _, other in ipairs(own.used and columns.family(own) and partner.columns or {}) do
      if implied_predicates.equate(item.facts, own, other) then
        found[#found + 1] = { name_of(own) .. " = " .. partner_name(other) }
      end
    end
  end
  return found
end

local function add_where(pieces, conditions)
  for i, condition in ipairs(conditions) do
    add(pieces, { i == 1 and " WHERE " or " AND " })
    add(pieces, condition)
  end
  return pieces
end

-- The join with a colocated table runs on the shards as a test that a partner row exists.
local function partner_test(context, item, partner, name_of, tables)
  if partner.item.sampled or partner.item.kind ~= "table" or partner.item == item then return nil end
  local other = partner.item
  if other.table.kind ~= "broadcast" and not links.follows(item.facts, other, item) then return nil end
  local partner_name, overrides = stored_names(context, "partner"), {}
  local conditions = equalities(item, other, name_of, partner_name)
  local own = conditions[1] and filters.of(context.statement, other, partner.conditions, partner_name, overrides)
  if not own or not own[1] then return nil end
  tables[#tables + 1] = other
  local pieces = add(add({ "EXISTS (SELECT FROM " }, table_pieces(context, other)), { " AS partner" })
  add(add_where(pieces, add(conditions, own)), { ")" })
  return { template.nested(context, pieces, overrides) }
end

local function selection(item, name_of)
  local keeps_places, selected, names, position = item.kind ~= "table" or item.by_position, {}, {}, {}
  for _, column in ipairs(item.columns) do
    if column.used or keeps_places then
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

local function has_unsharded_table(view)
  for _, item in ipairs(view.tables) do
    if item.table.kind ~= "sharded" then return true end
  end
  return false
end

local function new_input(context, steps, tables, distribution, names)
  local operator = inputs.concat(scatter.new(context, steps, tables, distribution), "its rows are gathered")
  return inputs.new(operator, { tables[1] }, names)
end

---@class moonshard.Neighbour
---@field item moonshard.Item
---@field conditions moonshard.Condition[]

---@param context moonshard.Context
---@param item moonshard.Item a table
---@param conditions moonshard.Condition[]
---@param neighbours moonshard.Neighbour[] the items that are inner-joined with it
---@return moonshard.Input, moonshard.Hole
function fetch.table(context, item, conditions, neighbours)
  local view, overrides, tables = context.statement, {}, { item }
  local alias = context:quote_name(item.name == "partner" and "own" or assert(item.name))
  local name_of = stored_names(context, alias)
  local list, names, position = selection(item, name_of)
  local pieces = add(add({ "SELECT " .. list .. " FROM " }, table_pieces(context, item)), { " AS " .. alias })
  if item.sample then add(pieces, { " ", item.sample }) end
  local where = filters.of(view, item, conditions, name_of, overrides)
  for _, partner in ipairs(neighbours) do
    where[#where + 1] = partner_test(context, item, partner, name_of, tables)
  end
  local steps = template.compose(context, add_where(pieces, where), overrides)
  local input, hole = new_input(context, steps, tables, colocation.of_table(item), names)
  input.indexes = index_positions(item, position or {})
  input.meets_tables = has_unsharded_table(view)
  input.lookup = correlation.of(context, item, conditions, function(column)
    return position and position[column.stored]
  end)
  return input, hole
end

---@param context moonshard.Context
---@param item moonshard.Item a subquery, or the only reader of a WITH query, that each unit can run by itself
---@param distribution moonshard.Distribution
---@param conditions moonshard.Condition[]
---@return moonshard.Input, moonshard.Hole
function fetch.subquery(context, item, distribution, conditions)
  local view, overrides, places, place_of = context.statement, {}, {}, {}
  for i, column in ipairs(item.columns) do
    places[i], place_of[column] = "c" .. i, "q.c" .. i
  end
  local function name_of(column)
    return place_of[column]
  end
  local list, names = selection(item, name_of)
  local body = layout.span(view, item.body)
  local pieces = { "SELECT " .. list .. " FROM (", body, ") AS q (" .. table.concat(places, ", ") .. ")" }
  local where = filters.of(view, item, conditions, name_of, overrides)
  local steps = template.compose(context, add_where(pieces, where), overrides)
  local input, hole = new_input(context, steps, colocation.tables(item.body), distribution, names)
  input.lookup = not item.cte and correlation.of(context, item, conditions, function(column)
    return tonumber(place_of[column]:match "%d+")
  end) or nil
  return input, hole
end

return fetch
