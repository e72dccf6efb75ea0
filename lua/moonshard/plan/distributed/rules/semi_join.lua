-- Lets the keys of a gathered table that is fetched early filter and route those that are fetched later.
--
--   before:     SELECT ... FROM follows f JOIN articles a ON a.author_id = f.followee_id WHERE f.follower_id = 5
--   first:      SELECT f.followee_id FROM follows_1 AS f WHERE (f.follower_id = 5)
--   then, on the nodes of those authors:
--               SELECT ... FROM articles_0 AS a WHERE a.author_id = ANY ($1::int8[])
--
-- This rule only finds which input may filter which. exec/semi_join.lua chooses the order on each call.
-- The preserved side of an outer or anti join is never filtered, since no equality is implied for its rows.
local columns = require "moonshard.sql.columns"
local fetch = require "moonshard.plan.distributed.fetch"
local filter = require("moonshard.util.collections").filter
local filters = require "moonshard.plan.distributed.filters"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local inputs = require "moonshard.plan.distributed.inputs"
local query_properties = require "moonshard.sql.query_properties"
local tree = require "moonshard.sql.tree"

local semi_join = { matches = { gather = true } }

---A row of one input matters only if its `own` columns equal the `theirs` of some row of `source`.
---@class moonshard.LogicalSemiJoin
---@field source moonshard.LogicalFetch|moonshard.LogicalSubplan
---@field own moonshard.Column[]
---@field theirs moonshard.Column[]

-- Every pair of inputs is tried.
local MAX_INPUTS = 24

local function can_be_key(column)
  return (column.used or not column.item) and columns.family(columns.base(column)) ~= nil
end

-- Those of a FROM item, or the outputs of the subquery in `x IN (SELECT ...)`.
local function key_columns(input)
  local item, query = input.item or input.query and input.query.holder, input.query
  if item then return item.open and {} or filter(item.columns, can_be_key) end
  local is_list = query and query.sublink and query.sublink.subLinkType == "ANY_SUBLINK"
  return is_list and columns.is_transparent(query) and not query.open and filter(query.outputs, can_be_key) or {}
end

-- With no GROUP BY, `SELECT max(x) FROM b WHERE ...` gives a row although none matched.
local function needs_a_match(body)
  if body.kind ~= "select" or body.materialized then return false end
  return not body.properties.grouped or body.node.groupClause ~= nil and not query_properties.has_grouping_sets(body)
end

-- In `WHERE EXISTS (SELECT FROM b WHERE b.x = a.x)`, what holds inside the subquery holds for the rows of a too.
local function predicates_of(input)
  local item = input.item or input.query.holder
  if not item then return { input.query.implied } end
  local found = { item.implied }
  for _, node in ipairs(tree.conjuncts(item.query.node.whereClause)) do
    local body = (node.subLinkType == "EXISTS_SUBLINK" or node.subLinkType == "ANY_SUBLINK") and node.query
    found[#found + 1] = body and needs_a_match(body) and body.implied or nil
  end
  return found
end

local function match(known, own_columns, source, their_columns)
  local found = { source = source, own = {}, theirs = {} }
  for _, own in ipairs(own_columns) do
    for _, theirs in ipairs(their_columns) do
      if implied_predicates.equate(known, columns.base(own), columns.base(theirs)) then
        table.insert(found.own, own)
        table.insert(found.theirs, theirs)
        break
      end
    end
  end
  return found.own[1] and found or nil
end

-- In `(SELECT user_id, count(*) FROM t_event GROUP BY 1) q`, the keys for q.user_id go into that query's own WHERE.
local function is_plain_output(column)
  local node = (column.item and column.from or column).expression
  return columns.base(column) ~= column and node ~= nil and node.tag == "ColumnRef" and #node.fields <= 2
end

local function takes_keys(input)
  if input.kind ~= "subplan" then return input.kind == "table" or input.kind == "subquery" end
  local plan = input.inputs[1]
  return plan.branches ~= nil and not plan.arms and plan.query == input.query and not inputs.locks_rows(input.query)
end

local function semi_joins_of(statement, input, candidates, keys_of)
  local found, predicates = {}, predicates_of(input)
  local own_columns = input.kind == "subplan" and filter(keys_of[input], is_plain_output) or keys_of[input]
  for _, source in ipairs(candidates) do
    local best
    for _, known in ipairs(source ~= input and predicates or {}) do
      statement:spend(1 + math.floor(#keys_of[input] * #keys_of[source] / 16))
      local each = match(known, own_columns, source, keys_of[source])
      if each and (not best or #each.own > #best.own) then best = each end
    end
    found[#found + 1] = best
  end
  return found[1] and found or nil
end

---@param context moonshard.Context
---@param node moonshard.LogicalGather
function semi_join.apply(context, node)
  local statement, candidates, keys_of = context.statement, {}, {}
  local function add(input)
    keys_of[input] = key_columns(input)
    candidates[#candidates + 1] = keys_of[input][1] and input or nil
  end
  for _, input in ipairs(node.inputs) do add(input) end
  for _, input in ipairs(statement.query.kind == "select" and node.unfetched or {}) do
    -- The last step reads such a table again.
    if inputs.can_read_twice(input.item) then
      input.where = filters.of(statement, input.item, input.conditions, fetch.column_names(context, input.item),
        input.overrides)
      add(input)
    end
  end
  if #candidates > MAX_INPUTS then return end
  for _, input in ipairs(candidates) do
    if takes_keys(input) then input.semi_joins = semi_joins_of(statement, input, candidates, keys_of) end
  end
end

return semi_join
