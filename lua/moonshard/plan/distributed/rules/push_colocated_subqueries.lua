-- Has the shards apply an IN or EXISTS test whose subquery lies beside the gathered table that it tests.
-- The subquery's tables are then not fetched at all.
--
--   before:     ... FROM t_order o, t_event e WHERE e.event_id = o.order_id
--                 AND NOT EXISTS (SELECT FROM t_order_item i WHERE i.user_id = o.user_id AND i.order_id = o.order_id)
--   each node:  SELECT ... FROM t_order_0 AS o WHERE (NOT EXISTS (SELECT FROM t_order_item_0 i WHERE ...))
--   then:       ... FROM <rows of t_order> o, <rows of t_event> e WHERE e.event_id = o.order_id AND (true)
local collections = require "moonshard.util.collections"
local colocation = require "moonshard.plan.analysis.colocation"
local fetch = require "moonshard.plan.distributed.fetch"
local inputs = require "moonshard.plan.distributed.inputs"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local push_colocated_subqueries = { matches = { gather = true } }

local function is_within(query, root)
  while query and query ~= root do query = query.parent end
  return query ~= nil
end

local function subquery_of(test)
  local sublink = test.boolop == "NOT_EXPR" and test.args[1] or test
  local is_test = sublink.subLinkType == "EXISTS_SUBLINK" or sublink.subLinkType == "ANY_SUBLINK"
  return is_test and not (sublink.testexpr and tree.find(sublink.testexpr, function(node) return node.query end))
    and sublink.query or nil
end

-- Whether the test reads a column of this table, and nothing else from outside its subquery.
local function concerns_only(item, test, subquery)
  local reads_item = false
  local foreign = tree.find(test, function(node)
    if node.tag ~= "ColumnRef" or node.output or tree.is_star(node) and not node.fields[2] then return false end
    local holder = node.column and node.column.item
    reads_item = reads_item or holder == item
    return not holder or node.fields[3] ~= nil or holder ~= item and not is_within(holder.query, subquery)
  end)
  return reads_item and not foreign
end

local function is_stored_apart(item)
  return item.table.kind == "single" or item.table.dynamic
end

local function can_push(item, test, subquery)
  return not (subquery.materialized or subquery.reads_outer_cte or inputs.locks_rows(subquery))
    and concerns_only(item, test, subquery) and not tree.find(test, inputs.needs_one_server)
    and not collections.any(colocation.tables(subquery), is_stored_apart) and colocation.is_whole(subquery, { item })
end

-- The test keeps its text, so the shard's query must call the table and its columns what the statement does.
local function keeps_names(context, item)
  return not (item.by_position or item.open) and fetch.alias_of(context, item) == context:quote_name(item.name)
end

local function forget(node, subquery)
  local function is_outside(input) return not is_within(input.query or input.item.query, subquery) end
  node.inputs = collections.filter(node.inputs, is_outside)
  node.unfetched = collections.filter(node.unfetched, is_outside)
  node.queries = collections.filter(node.queries, function(query) return not is_within(query, subquery) end)
end

local function push_tests(context, node, input)
  for _, condition in ipairs(input.conditions) do
    local subquery = not condition.needs_strict and subquery_of(condition.node)
    if subquery and can_push(input.item, condition.node, subquery) then
      local span, tables = context.statement:span(condition.node), colocation.tables(subquery)
      table.insert(input.where, { "(", span, ")" })
      table.move(tables, 1, #tables, #input.tables + 1, input.tables)
      table.insert(node.rewrites, template.token("replace", span, "(true)"))
      forget(node, subquery)
    end
  end
end

---@param context moonshard.Context
---@param node moonshard.LogicalGather
function push_colocated_subqueries.apply(context, node)
  if context.statement.unpushed or not node.rewrites then return end
  for _, input in ipairs(node.inputs) do
    local item = input.kind == "table" and input.item
    if item and item.table.kind == "sharded" and collections.index_of(node.inputs, input)
      and keeps_names(context, item) then
      push_tests(context, node, input)
    end
  end
end

return push_colocated_subqueries
