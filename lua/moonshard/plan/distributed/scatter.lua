-- Describes one piece of SQL that runs once for each node of a driving table.
local any = require("moonshard.util.collections").any
local placement = require "moonshard.topology.placement"

local scatter = {}

---@class moonshard.Scatter
---@field template moonshard.Template
---@field tables moonshard.Conditions[] every table in the template
---@field driver moonshard.Conditions the table whose nodes are the units
---@field driver_decides? boolean
---@field deciding moonshard.Conditions[] tables without whose rows a unit yields nothing
---@field waits? boolean it may wait for row locks, as in `SELECT count(*) FROM (SELECT * FROM t FOR UPDATE) q`

local function driver_of(distribution)
  local fallback
  for _, member in ipairs(distribution.members) do
    if placement.of(member.table).by_node == distribution.by_node then
      if distribution.non_nullable[member] then return member end
      fallback = fallback or member
    end
  end
  return fallback
end

local function waits(clause)
  return clause.waitPolicy ~= "LockWaitSkip"
end

local function may_wait_for(item)
  return any(item.query.node.lockingClause or {}, waits)
end

---@param context moonshard.Context
---@param template? moonshard.Template nil for a Modify, which has its own
---@param tables moonshard.Item[]
---@param distribution moonshard.Distribution
---@return moonshard.Scatter
function scatter.new(context, template, tables, distribution)
  local conditions = context.facts.conditions
  local plan = { template = template, tables = {}, deciding = {}, waits = any(tables, may_wait_for) or nil }
  for i, item in ipairs(tables) do
    plan.tables[i] = conditions[item.index]
  end
  for _, member in ipairs(distribution.members) do
    if distribution.non_nullable[member] then table.insert(plan.deciding, conditions[member.index]) end
  end
  local driver = driver_of(distribution)
  plan.driver, plan.driver_decides = driver and conditions[driver.index], distribution.non_nullable[driver]
  return plan
end

return scatter
