-- Shard Key Check: undoes a write that set a sharding column to a value which belongs on another node.
-- If a BEFORE trigger gave an INSERT's rows such values, the INSERT runs once more, with those rows on their nodes.
-- Moving them would fire the trigger twice.
local attempt = require "moonshard.exec.locks.attempt"
local checked_write = require "moonshard.exec.checked_write"
local rows = require "moonshard.route.rows"
local shard_key_check = require "moonshard.route.shard_key_check"
local write = require "moonshard.exec.write"

local function ask(operator, call, walker)
  local is_needed = shard_key_check.is_needed(call, operator, walker.places(call, operator))
  return is_needed and write.ask_for(call, operator.stored)
end

local function write_and_check(operator, call, walker)
  local answer = walker.run(call, operator.inputs[1])
  for _, row in ipairs(checked_write.rows(operator, call, walker, operator.stored)) do
    shard_key_check.check(operator, row.node, row)
  end
  return answer
end

---@return table<integer, moonshard.DataNode> nodes for each row of VALUES that was misplaced, where it belongs
local function destinations(operator, call, places, returned)
  local nodes = {}
  for i, place in ipairs(places) do
    local node = place[operator.target.index]
    local count = place.rows and #place.rows or rows.count(call, operator.reroutes.insert)
    for n, row in ipairs(returned[i]) do
      -- If the trigger has skipped a row, the others cannot be matched with VALUES.
      if #returned[i] ~= count then shard_key_check.check(operator, node, row) end
      local to = shard_key_check.destination(call, operator, node, row)
      if to ~= node then nodes[place.rows and place.rows[n] or n - 1] = to end
    end
  end
  return nodes
end

local function write_or_reroute(operator, call, walker, returned)
  if not operator.reroutes then return write_and_check(operator, call, walker) end
  local places, nodes = walker.places(call, operator), {}
  local answer = attempt.tentatively(call.session.dispatcher, function()
    local written = walker.run(call, operator.inputs[1])
    nodes = destinations(operator, call, places, returned)
    return not next(nodes) and written
  end)
  if answer then return answer end
  call.conflict_nodes = nodes
  -- The list is changed in place, since the operators around this one hold it.
  local rerouted = assert(rows.places(call, operator.reroutes))
  for i = 1, math.max(#places, #rerouted) do places[i], returned[i] = rerouted[i], nil end
  return write_and_check(operator, call, walker)
end

return checked_write.kind {
  label = "Shard Key Check", names = function(operator) return operator.columns end, ask = ask, run = write_or_reroute,
}
