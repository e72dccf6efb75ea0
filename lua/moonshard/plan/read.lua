-- Plans a SELECT: first as the whole text on one node, and only when a call needs more, for many.
local catalog_queries = require "moonshard.plan.catalog_queries"
local distributed = require "moonshard.plan.distributed"
local inputs = require "moonshard.plan.distributed.inputs"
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

-- Without a primary key, only a new snapshot finds a row that has changed while it was waited for. So the rows to lock
-- can be read under the statement's snapshot only if no other step depends on that.
local function share_snapshot_of_locks(plan)
  local locker = plan.operator.kind == "limit" and plan.operator.inputs[1] or plan.operator
  if locker.kind ~= "lock_rows" or locker.skips or plan.reads_first then return end
  locker.is_alone, locker.inputs[1].inputs[1].reads_latest = true, nil
end

---@param context moonshard.Context
---@return moonshard.Plan
function read.plan_distributed(context)
  local plan = distributed.prepare(context)
  plan.operator = distributed.operator(context, context.statement.query)
  plan.hazards = plan.hazards or context.statement.aggregates_early or nil
  share_snapshot_of_locks(plan)
  local sender = plan.operator.inputs[1] --[[@as moonshard.ScatterOperator?]]
  plan.is_repeatable = target_rows.is_repeatable(context.statement)
  plan.finds_rows = sender and (sender.targets or sender.locks and not plan.is_repeatable) and true
  return plan
end

return read
