-- Broadcast: sends one INSERT, UPDATE or DELETE to every copy of a broadcast table.
local errors = require "moonshard.util.errors"
local targets = require "moonshard.route.targets"
local write = require "moonshard.exec.write"

local broadcast = { atomic = true }

---@param operator moonshard.BroadcastOperator
function broadcast.places(operator)
  return targets.copies(operator.table, operator.tables)
end

function broadcast.run(operator, call, walker)
  walker.supply(call, operator)
  local dispatcher, places = call.session.dispatcher, walker.places(call, operator)
  local units = write.units(call, operator, places)
  -- The first copy goes alone, so that two writers queue there and reach the others in the same order.
  local answers = dispatcher:run({ table.remove(units, 1) }, true)
  for i, other in ipairs(units[1] and dispatcher:run(units, true) or {}) do
    answers[i + 1] = other
    if other.count ~= answers[1].count then
      errors.raise("serialization_failure", "the write met other rows in one copy of %s than in another",
        operator.table.name)
    end
  end
  return { write.combine(places, { write.take_extra_columns(call, operator, answers)[1] }, places[1].source) }
end

---@param operator moonshard.BroadcastOperator
function broadcast.explain(operator, call, step)
  step.label, step.detail = "Broadcast", operator.table.name
  step.units = write.units(call, operator, broadcast.places(operator))
end

return broadcast
