-- Plans the statement that is described to type a write's repeated parameters, whose uses may end up in separate SQL.
local physical_text = require "moonshard.plan.physical_text"

local parameter_types = {}

---Sets `probe` and `probe_place`, if some data source has a node of every table.
---@param context moonshard.Context
---@param plan moonshard.DistributedPlan
---@param always? boolean also if no parameter is repeated
function parameter_types.add(context, plan, always)
  if not (always or context.statement.params_repeat) then return end
  plan.probe, plan.probe_place = physical_text.of(context.statement, context.rules, context.catalog)
end

return parameter_types
