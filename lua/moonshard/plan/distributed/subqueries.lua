-- Plans each uncorrelated subquery by itself, to run first, as PostgreSQL does with an InitPlan.
--
--   before:     SELECT * FROM t_order WHERE user_id IN (SELECT user_id FROM t_event)
--   each node:  SELECT * FROM t_order_0 WHERE user_id IN (<rows of t_event>)
local colocation = require "moonshard.plan.analysis.colocation"
local equality = require "moonshard.sql.equality"
local grouping_sets = require "moonshard.rewrite.grouping_sets"
local inputs = require "moonshard.plan.distributed.inputs"
local items = require "moonshard.sql.items"
local key_filters = require "moonshard.plan.distributed.key_filters"
local layout = require "moonshard.sql.layout"
local operators = require "moonshard.plan.operator"
local query_properties = require "moonshard.sql.query_properties"
local scatter = require "moonshard.plan.distributed.scatter"
local sequences = require "moonshard.plan.analysis.sequences"
local template = require "moonshard.rewrite.template"

local subqueries = {}

local function tables_beside(query)
  local found = {}
  items.each(query.parent.from, function(item)
    if item.kind == "table" and item.table.kind ~= "broadcast" then found[#found + 1] = item end
  end)
  return found
end

local function runs_first(query)
  if not query.sublink or not inputs.stands_alone(query) or not inputs.can_carry(query.sublink) then return false end
  return not colocation.is_whole(query, tables_beside(query))
end

local BEFORE_TEST, AFTER_TEST = "SELECT true WHERE EXISTS (", ")"

-- One row from each node is enough to tell whether there is any.
local function plan_exists(context, query, plan)
  local statement = context.statement
  local distribution = not sequences.source(context, query) and colocation.of_body(statement, query)
  if not distribution then
    local operator = plan(context, query)
    if operator.kind == "finish" then template.enclose(operator.template, BEFORE_TEST, AFTER_TEST) end
    return operator
  end
  local steps = template.compose(context, { BEFORE_TEST, layout.span(statement, query), AFTER_TEST })
  return operators.append({ scatter.new(context, steps, colocation.tables(query), distribution) })
end

local function bracketed(statement, query)
  local last = statement:span(query.sublink).last
  return { first = statement.partner[last], last = last }
end

local function find_repeats(statement, query)
  local in_where, distinct = {}, {}
  if query.node.whereClause then
    query_properties.each_own(query.node.whereClause, function(node)
      in_where[node] = true
    end)
  end
  for _, sublink in ipairs(query.sublinks) do
    local body = sublink.query
    if not in_where[sublink] and not body.properties.volatile then
      for _, earlier in ipairs(distinct) do
        local alike = not body.repeats and earlier.sublink.subLinkType == sublink.subLinkType
        if alike and equality.same_text(statement, bracketed(statement, earlier), bracketed(statement, body)) then
          body.repeats = earlier
        end
      end
      if not body.repeats then distinct[#distinct + 1] = body end
    end
  end
  if query_properties.has_grouping_sets(query) then grouping_sets.check_subqueries(statement, query, distinct) end
end

---Makes each repeat of a subquery get the same SQL as its first occurrence, with the same fetched rows.
---In `SELECT (SELECT ...) GROUP BY (SELECT ...)`, PostgreSQL matches the two only while they stay the same.
---@param context moonshard.Context
function subqueries.share_repeats(context)
  local statement = context.statement
  for _, query in ipairs(statement.queries) do
    if query.kind == "select" and query.sublinks[2] then find_repeats(statement, query) end
    if query.repeats then
      context:replace(bracketed(statement, query), "(", layout.span(statement, query.repeats), ")")
    end
  end
end

---Replaces such subqueries in the context, and marks them `materialized`.
---@param context moonshard.Context
---@param plan fun(context: moonshard.Context, query: moonshard.Query): moonshard.Operator
---@return boolean any
function subqueries.run_first(context, plan)
  local statement, any = context.statement, false
  for i = #statement.queries, 1, -1 do
    local query = statement.queries[i]
    if runs_first(query) then
      if not query.repeats then
        local is_test = query.sublink.subLinkType == "EXISTS_SUBLINK"
        local operator = is_test and plan_exists(context, query, plan) or plan(context, query)
        local spool, hole = inputs.new(operator, colocation.tables(query))
        key_filters.route_by_subquery(context, query, spool)
        context:replace(layout.span(statement, query), hole)
      end
      colocation.materialize(statement, query)
      any = true
    end
  end
  return any
end

return subqueries
