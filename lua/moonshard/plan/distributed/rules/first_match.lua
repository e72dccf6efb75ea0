-- Lets a gathered subquery under IN stop at the first match for each value, as a server's own semi-join does.
--
--   before:     ... IN (SELECT o.seller_id FROM t_order o JOIN t_event e ON e.event_id = o.order_id)
--   first:      fetch t_order, and join a few orders of each seller with their events
--   then:       join the other orders, but only of the sellers who had no match
--
-- This rule only finds that the subquery can be run on one table's rows in parts. exec/operators/first_match.lua
-- decides on each call whether to do so.
local collections = require "moonshard.util.collections"
local duplicates = require "moonshard.plan.distributed.duplicates"
local equality = require "moonshard.sql.equality"
local inputs = require "moonshard.plan.distributed.inputs"
local items = require "moonshard.sql.items"
local query_properties = require "moonshard.sql.query_properties"
local tree = require "moonshard.sql.tree"

local all, any = collections.all, collections.any

local first_match = { matches = { gather = true } }

local function is_volatile(node)
  return node.routine and node.routine.volatile
end

-- Whether a row of FROM gives its result whatever the other rows are, and only the set of results matters.
local function is_row_by_row(node)
  local query = node.query
  if not query.sublink or query.sublink.subLinkType == "EXISTS_SUBLINK" or not duplicates.ignored_in_result(query) then
    return false
  end
  if not duplicates.ignored_in_from(query) or query.properties.grouped or query.node.sortClause then return false end
  if query_properties.has_distinct_on(query) or tree.find(query.node, is_volatile) then return false end
  -- `(SELECT x FROM t LIMIT 1)` is evaluated once, and might give each part another row.
  return all(node.queries, function(each) return each == query or each.correlated end)
end

-- The query's outputs, if all are plain columns of one table in its FROM.
---@return moonshard.Column[]?
local function selected_columns(query)
  local found = {}
  for i, output in ipairs(query.open and {} or query.outputs) do
    local column = output.expression and output.expression.column and equality.unjoined(output.expression.column)
    if not (column and duplicates.can_group_by(column)) or column.item ~= (found[1] or column).item then return nil end
    found[i] = column
  end
  return found[1] and items.is_nullable(query.from, found[1].item) == false and found or nil
end

local function leads_an_index(input, semi_join)
  return input.kind == "table" and input.item.relation and any(input.item.relation.indexes or {}, function(index)
    return any(semi_join.own, function(column) return column.stored == index.columns[1] end)
  end)
end

-- Without an index, a table is scanned for each part, however few keys that has.
local function costs_follow_keys(node, driver)
  local has_dependent = false
  for _, input in ipairs(node.inputs) do
    local is_indexed = input == driver or not input.semi_joins
    for _, each in ipairs(input ~= driver and input.semi_joins or {}) do
      local leads = leads_an_index(input, each)
      if each.source == driver and not leads then return false end
      is_indexed, has_dependent = is_indexed or leads, has_dependent or each.source == driver
    end
    if not is_indexed then return false end
  end
  return has_dependent
end

-- Each part reads the tables that stay on the finishing server, and fetches those that keys filter.
local function has_steady_tables(node, driver)
  for item in pairs(node.in_place) do
    if not inputs.can_read_twice(item) then return false end
  end
  return all(node.inputs, function(input)
    return input == driver or not input.semi_joins or inputs.can_read_twice(input.item)
  end)
end

---@param node moonshard.LogicalGather
function first_match.apply(_, node)
  local columns = node.rewrites and not node.with and is_row_by_row(node) and selected_columns(node.query)
  if not columns then return end
  for _, input in ipairs(node.inputs) do
    local is_driver = input.kind == "table" and input.item == columns[1].item
    if is_driver and costs_follow_keys(node, input) and has_steady_tables(node, input) then
      node.first_match = { driver = input --[[@as moonshard.LogicalFetch]], columns = columns }
    end
  end
end

return first_match
