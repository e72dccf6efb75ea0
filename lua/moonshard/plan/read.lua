-- Plans a SELECT: first as the whole text on one node, and only when a call needs more, for many.
local inputs = require "moonshard.plan.merge.inputs"
local merge = require "moonshard.plan.merge"
local point = require "moonshard.plan.point"
local sequences = require "moonshard.plan.sequences"
local template = require "moonshard.plan.template"

local read = {}

---@param context moonshard.Context
---@return moonshard.Plan
function read.plan(context)
  local tables, whole = context.facts.conditions, template.whole(context)
  local locks = inputs.locks_rows(context.statement.query) or nil
  local plan = { kind = "read", tables = tables, template = whole, locks = locks }
  plan.sequence_source = sequences.source(context, context.statement.query)
  plan.point = not plan.sequence_source and point.of(tables, whole) or nil
  plan.types_hold = plan.point and point.binds_only_integers(plan.point, context.statement) or nil
  return plan
end

---@param context moonshard.Context
---@return moonshard.Plan
function read.plan_wide(context)
  local plan = merge.prepare(context)
  plan.operator = merge.operator(context, context.statement.query)
  return plan
end

return read
