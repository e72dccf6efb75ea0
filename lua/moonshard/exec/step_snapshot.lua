-- What surrounds a read's units on each connection, so that they all see one moment. If no commit has been seen
-- lately, it costs no round trip:
--
--   BEGIN ISOLATION LEVEL REPEATABLE READ; <assert the gate's version>; <units>; <assert no rewrite>; COMMIT
local quote = require "moonshard.sql.quote"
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

-- The checks of a plan that reads all of one table's nodes on a source, by plan and source.
local whole_table_checks = setmetatable({}, { __mode = "k" })

-- A read of some nodes only has too many combinations to keep a check for each.
local function whole_table_check(plan, source, tables, seen)
  local use = plan and plan.uses and not plan.uses[2] and plan.uses[1]
  if not use then return nil end
  local nodes = use.relation.kind == "r" and use.table.nodes_on[source]
  if not nodes or #nodes ~= #tables then return nil end
  for _, node in ipairs(nodes) do
    if not seen[node.table] then return nil end
  end
  local made = whole_table_checks[plan] or {}
  if not made[source] then
    local qualified = {}
    for i, name in ipairs(tables) do qualified[i] = quote.qualified(use.relation.schema, name) end
    whole_table_checks[plan], made[source] = made, snapshot.rewrite_check(tables, qualified)
  end
  return made[source]
end

---Queues what follows a leg's units.
---@param leg moonshard.Leg
---@param units moonshard.SourceSql[]
---@param commits boolean the units leave no portal open, so a transaction that `open` began can end
---@param plan? moonshard.Plan the units'
---@return integer queued
function step_snapshot.queue_ending(leg, units, commits, plan)
  local tables, seen = {}, {}
  for _, place in ipairs(leg.places) do
    local nodes = units[place] and units[place].nodes
    for i = 1, nodes and table.maxn(nodes) or 0 do
      local name = nodes and nodes[i] and nodes[i].table
      if name and not seen[name] then tables[#tables + 1], seen[name] = name, true end
    end
  end
  if tables[1] then
    snapshot.queue_rewrite_check(leg.connection,
      whole_table_check(plan, leg.source, tables, seen) or snapshot.rewrite_check(tables))
  end
  commits = commits and leg.opening ~= nil
  if commits then snapshot.queue_commit(leg.connection) end
  return (tables[1] and 1 or 0) + (commits and 1 or 0)
end

return step_snapshot
