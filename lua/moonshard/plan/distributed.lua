-- Chooses the cheapest tier that answers a query over several nodes.
local aggregate = require "moonshard.plan.distributed.aggregate"
local colocation = require "moonshard.plan.analysis.colocation"
local derived_table = require "moonshard.plan.distributed.derived_table"
local gather = require "moonshard.plan.distributed.gather"
local inputs = require "moonshard.plan.distributed.inputs"
local order = require "moonshard.plan.distributed.order"
local pushdown_safety = require "moonshard.plan.distributed.pushdown_safety"
local query_properties = require "moonshard.sql.query_properties"
local sequences = require "moonshard.plan.analysis.sequences"
local subqueries = require "moonshard.plan.distributed.subqueries"

local distributed = {}

local function plan_cheaply(context, query)
  local view = context.statement
  local distribution = query.kind == "select" and not view.lazy and colocation.distribution(view, query)
  if not distribution or not distribution.members[1] or sequences.source(context, query) then return nil end
  if colocation.groups_are_local(view, query, distribution) and colocation.windows_are_local(query, distribution) then
    return order.plan(context, query, distribution)
  end
  return query.properties.grouped and aggregate.plan(context, query, distribution) or nil
end

---@param context moonshard.Context after `merge.prepare`
---@param query moonshard.Query one that stands alone, but for `with`
---@param with? moonshard.Piece[] the WITH queries that it reads, none of which reads a table
---@return moonshard.Operator
function distributed.operator(context, query, with)
  if with and with[1] then return gather.plan(context, query, plan_cheaply, with) end
  return plan_cheaply(context, query) or gather.plan(context, query, plan_cheaply)
end

---Starts the plan of a statement that spans nodes.
---@param context moonshard.Context
---@return moonshard.Plan plan to which the caller adds its `operator` or `scatter`
function distributed.prepare(context)
  local view = context.statement
  query_properties.find(view, context.catalog)
  local plan = { kind = "distributed", domains = inputs.has_own_types(view) or nil }
  plan.collations = plan.domains or inputs.has_collations(view)
  -- A repeated parameter takes its type from its first use, which may end up in another piece of SQL.
  plan.probe = view.params_repeat and not view.query.target and derived_table.probe(context) or nil
  if view.lazy then return plan end
  plan.hazards = pushdown_safety.lie_ahead(view) or nil
  subqueries.share_repeats(context)
  plan.reads_first = subqueries.run_first(context, distributed.operator)
  return plan
end

---Replaces all that a write reads, but its target and broadcast tables, by rows that are fetched first.
---@param context moonshard.Context
---@param query moonshard.Query
---@param is_shared boolean several nodes will run the write, and must all see the same rows
---@return moonshard.Token[] overrides
function distributed.fetch_remote(context, query, is_shared)
  return gather.around_target(context, query, plan_cheaply, is_shared)
end

return distributed
