-- What surrounds a read's units on each connection, so that they all see one moment. If no commit has been seen
-- lately, it costs no round trip:
--
--   BEGIN ISOLATION LEVEL REPEATABLE READ; <assert the gate's version>; <units>; <assert no rewrite>; COMMIT
local snapshot = require "moonshard.txn.snapshot"

local step_snapshot = {}

local BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ"

---Begins a transaction on each leg, whose connection must be idle. What it queues must be sent at once.
---@param pools moonshard.Pools
---@param legs moonshard.Leg[]
function step_snapshot.open(pools, legs)
  local branches = legs --[[@as moonshard.GateBranch[] ]]
  local opened = snapshot.open(pools, branches, BEGIN)
  for i, leg in ipairs(legs) do leg.opening = snapshot.queue_start(opened, branches[i], BEGIN) end
end

---Queues what follows a leg's units.
---@param leg moonshard.Leg
---@param units moonshard.SourceSql[]
---@param commits boolean the units leave no portal open, so a transaction that `open` began can end
---@return integer queued
function step_snapshot.queue_ending(leg, units, commits)
  local tables, seen = {}, {}
  for _, place in ipairs(leg.places) do
    local nodes = units[place] and units[place].nodes
    for i = 1, nodes and table.maxn(nodes) or 0 do
      local name = nodes and nodes[i] and nodes[i].table
      if name and not seen[name] then tables[#tables + 1], seen[name] = name, true end
    end
  end
  if tables[1] then snapshot.queue_rewrite_check(leg.connection, tables) end
  commits = commits and leg.opening ~= nil
  if commits then snapshot.queue_commit(leg.connection) end
  return (tables[1] and 1 or 0) + (commits and 1 or 0)
end

return step_snapshot
