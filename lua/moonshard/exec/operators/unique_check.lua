-- Unique Check: undoes a write that stored a unique key's value which another node has too.
local candidate_nodes = require "moonshard.route.candidate_nodes"
local check = require "moonshard.exec.unique.check"
local deferred = require "moonshard.exec.unique.deferred"
local write = require "moonshard.exec.write"

local unique_check = { atomic = true }

local function ask(operator, call)
  local returned = {}
  for i, each in ipairs(operator.keys) do returned[i] = write.ask_for(call, each.stored) end
  return returned
end

local function written_rows(operator, places, rows_at)
  local rows = {}
  for i, place in ipairs(places) do
    for _, row in ipairs(rows_at[i] or {}) do
      row.node, rows[#rows + 1] = place[operator.target.index], row
    end
  end
  return rows
end

---@param operator moonshard.UniqueCheck
function unique_check.run(operator, call, walker)
  local returned, dispatcher, rules = ask(operator, call), call.session.dispatcher, call.session.generation.rules
  local answer, due = walker.run(call, operator.inputs[1]), {}
  local transaction, nodes = assert(dispatcher.transaction), candidate_nodes.all(call, operator.target.table)
  for i, each in ipairs(operator.keys) do
    local rows = written_rows(operator, walker.places(call, operator), returned[i])
    local batch = rows[1] and { key = each.key, rows = rows, nodes = nodes }
    if batch and deferred.applies(transaction, each.key) then
      deferred.add(transaction, rules, batch)
    elseif batch then
      due[#due + 1] = batch
    end
  end
  if due[1] then check.run(dispatcher, rules, due) end
  return answer
end

unique_check.prepare = ask

---@param operator moonshard.UniqueCheck
function unique_check.explain(operator, _, step)
  local names = {}
  for i, each in ipairs(operator.keys) do names[i] = each.key.name end
  step.label, step.detail = "Unique Check", table.concat(names, ", ")
end

return unique_check
