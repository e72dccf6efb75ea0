-- Append: gives the rows of each unit in turn.
local cursor = require "moonshard.pg.cursor"

local append = {}

---@param operator moonshard.Operator
function append.run(operator, call, walker, demand)
  local parts = walker.run(call, operator.inputs[1], demand)
  return { demand.any_order and cursor.interleave(parts) or cursor.concat(parts) }
end

function append.explain(_, _, step)
  step.label = "Append"
end

return append
