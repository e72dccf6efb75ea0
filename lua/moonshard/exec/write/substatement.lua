-- Runs one of the logical statements that a write was cut into.
local substatement = {}

---@param call moonshard.Call
---@param distributed moonshard.Plan
---@param unit moonshard.Unit
---@param run_statement fun(call: moonshard.Call): moonshard.Cursor, moonshard.Call
---@return moonshard.Cursor
function substatement.run(call, distributed, unit, run_statement)
  local answer, routed = run_statement {
    text = unit.sql, params = unit.params, types = unit.types, decorator = distributed.decorator,
    session = call.session, hint = call.hint, whole = call.whole or call,
  }
  local made = routed.generated_keys
  if made then
    local all = call.generated_keys or {}
    call.generated_keys = table.move(made, 1, #made, #all + 1, all)
  end
  return answer
end

return substatement
