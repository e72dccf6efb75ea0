-- Append: gives the rows of each unit in turn.
local append = {}

---@param operator moonshard.Operator
function append.run(operator, call, walker, demand)
  return { walker.rows(call, operator.inputs[1], demand) }
end

function append.explain(_, _, step)
  step.label = "Append"
end

return append
