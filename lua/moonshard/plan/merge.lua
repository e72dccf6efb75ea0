-- Chooses the cheapest tier that answers a query over several nodes.
local aggregate = require "moonshard.plan.merge.aggregate"
local colocation = require "moonshard.plan.colocation"
local gather = require "moonshard.plan.merge.gather"
local hazards = require "moonshard.plan.merge.hazards"
local inputs = require "moonshard.plan.merge.inputs"
local order = require "moonshard.plan.merge.order"
local sequences = require "moonshard.plan.sequences"
local stand_ins = require "moonshard.plan.merge.stand_ins"
local subqueries = require "moonshard.plan.merge.subqueries"
local traits = require "moonshard.sql.traits"

local merge = {}

local function plan_cheaply(context, query)
  local view = context.statement
  local spread = query.kind == "select" and not view.lazy and colocation.spread(view, query)
  if not spread or not spread.members[1] or sequences.source(context, query) then return nil end
  if colocation.groups_are_local(view, query, spread) and colocation.windows_are_local(query, spread) then
    return order.plan(context, query, spread)
  end
  return query.traits.grouped and aggregate.plan(context, query, spread) or nil
end

---@param context moonshard.Context after `merge.prepare`
---@param query moonshard.Query one that stands alone, but for `with`
---@param with? moonshard.Piece[] the WITH queries that it reads, none of which reads a table
---@return moonshard.Operator
function merge.operator(context, query, with)
  if with and with[1] then return gather.plan(context, query, plan_cheaply, with) end
  return plan_cheaply(context, query) or gather.plan(context, query, plan_cheaply)
end

---Starts the plan of a statement that spans nodes.
---@param context moonshard.Context
---@return moonshard.Plan plan to which the caller adds its `operator` or `scatter`
function merge.prepare(context)
  local view = context.statement
  traits.find(view, context.catalog)
  local plan = { kind = "wide", domains = inputs.has_own_types(view) or nil }
  plan.collations = plan.domains or inputs.has_collations(view)
  -- A repeated parameter takes its type from its first use, which may end up in another piece of SQL.
  plan.probe = view.params_repeat and not view.query.target and stand_ins.probe(context) or nil
  if view.lazy then return plan end
  plan.hazards = hazards.lie_ahead(view) or nil
  subqueries.share_repeats(context)
  plan.reads_first = subqueries.run_first(context, merge.operator)
  return plan
end

---Replaces all that a write reads, but its target and broadcast tables, by rows that are fetched first.
---@param context moonshard.Context
---@param query moonshard.Query
---@param is_shared boolean several nodes will run the write, and must all see the same rows
---@return moonshard.Token[] overrides
function merge.fetch_remote(context, query, is_shared)
  return gather.around_target(context, query, plan_cheaply, is_shared)
end

return merge
