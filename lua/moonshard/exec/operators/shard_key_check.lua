-- Shard Key Check: undoes a write that set a sharding column to a value which belongs on another node.
local shard_key_check = require "moonshard.route.shard_key_check"
local write = require "moonshard.exec.write"

local kind = {}

local function ask(operator, call, walker)
  local is_needed = shard_key_check.is_needed(call, operator, walker.places(call, operator))
  return is_needed and write.ask_for(call, operator.stored)
end

local function write_and_check(operator, call, walker, returned)
  local answer = walker.run(call, operator.inputs[1])
  for i, place in ipairs(walker.places(call, operator)) do
    for _, row in ipairs(returned[i]) do shard_key_check.check(operator, place, row) end
  end
  return answer
end

function kind.run(operator, call, walker)
  local returned = ask(operator, call, walker)
  if not returned then return walker.run(call, operator.inputs[1]) end
  return call.session.dispatcher:atomically(write_and_check, operator, call, walker, returned)
end

kind.prepare = ask

---@param operator moonshard.ShardKeyCheck
function kind.explain(operator, _, step)
  step.label, step.detail = "Shard Key Check", table.concat(operator.columns, ", ")
end

return kind
