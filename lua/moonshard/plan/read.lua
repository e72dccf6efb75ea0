-- Plans a SELECT: first as the whole text on one node, and only when a call needs more, for many.
local catalog_queries = require "moonshard.plan.catalog_queries"
local distributed = require "moonshard.plan.distributed"
local inputs = require "moonshard.plan.distributed.inputs"
local operators = require "moonshard.plan.operator"
local point = require "moonshard.plan.point"
local sequences = require "moonshard.plan.analysis.sequences"
local target_rows = require "moonshard.plan.distributed.target_rows"
local template = require "moonshard.rewrite.template"

local read = {}

---@param context moonshard.Context
---@return moonshard.Plan
function read.plan(context)
  local refusal = catalog_queries.prepare(context)
  local tables, whole = context.facts.conditions, template.whole(context)
  local locks = inputs.locks_rows(context.statement.query) or nil
  local plan = { kind = "read", tables = tables, template = whole, locks = locks }
  plan.sequence_source = sequences.source(context, context.statement.query)
  plan.physical = refusal
  plan.point = not (plan.sequence_source or plan.physical) and point.of(tables, whole) or nil
  plan.types_hold = plan.point and point.binds_only_integers(plan.point, context.statement) or nil
  return plan
end

---@param context moonshard.Context
---@return moonshard.Plan
function read.plan_distributed(context)
  local plan = distributed.prepare(context)
  plan.operator = distributed.operator(context, context.statement.query)
  plan.may_fail_early = plan.may_fail_early or context.statement.aggregates_early or nil
  local sender = plan.operator.inputs[1] --[[@as moonshard.ScatterOperator?]]
  plan.is_repeatable = target_rows.is_repeatable(context.statement)
  if inputs.locks_rows(context.statement.query) then
    plan.reads_first = plan.reads_first or operators.count_scatters(plan.operator) > 1
    plan.finds_rows = (plan.reads_first or sender and sender.targets or not plan.is_repeatable) and true or nil
  end
  return plan
end

return read
