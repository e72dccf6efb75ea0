-- Runs one of the logical statements that a write was cut into.
local executions = require "moonshard.route.execution"

local substatement = {}

---@param call moonshard.Execution
---@param distributed moonshard.Plan
---@param unit moonshard.Unit
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor, moonshard.Execution
---@return moonshard.Cursor
function substatement.run(call, distributed, unit, run_statement)
  local step = executions.new({ text = unit.sql, params = unit.params, types = unit.types, vars = call.vars,
    hint = call.hint, decorator = distributed.decorator }, call.session)
  step.whole = call.whole or call
  local answer, routed = run_statement(step)
  local made = routed.generated_keys
  if made then
    local all = call.generated_keys or {}
    call.generated_keys = table.move(made, 1, #made, #all + 1, all)
  end
  return answer
end

return substatement
