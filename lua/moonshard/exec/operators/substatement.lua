-- Substatement: runs a part of the user's statement as a statement of its own, which is planned and routed afresh.
local executions = require "moonshard.route.execution"
local render = require "moonshard.route.render"

local substatement = { atomic = true }

local NOWHERE = {}

function substatement.run(operator, call, walker, demand)
  walker.supply(call, operator)
  local unit = render.unit(operator.template, call, NOWHERE)
  local step = executions.new({ text = unit.sql, params = unit.params, types = unit.types, vars = call.vars,
    hint = call.hint, decorator = call.distributed.decorator, staging = demand.staging }, call.session)
  step.whole = call.whole or call
  local answer, routed = call.run_substatement(step)
  local made = routed.generated_keys
  if made then
    local all = call.generated_keys or {}
    call.generated_keys = table.move(made, 1, #made, #all + 1, all)
  end
  return { answer }
end

---@param operator moonshard.Substatement
function substatement.explain(operator, call, step, default_source, walker)
  step.label = "Substatement"
  if not operator.is_first then return end
  local unit = render.unit(operator.template, call, NOWHERE)
  local route = call.route_substatement(executions.derive(call, unit.sql, unit.params, call.distributed.decorator))
  step.units = route.units
  if route.units then return end
  walker.begin(route.call, route.distributed)
  step.inputs[#step.inputs + 1] = walker.explain(route.call, route.distributed.operator, default_source)
end

return substatement
