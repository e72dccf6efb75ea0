-- Asks a server for the types of a statement's parameters, once for each plan.
-- In `WHERE a.id = $1 AND b.note = $1::text` the first use decides the type of $1. When the plan sends the two uses
-- in different statements, each must be told that type.
local catalog = require "moonshard.catalog"
local render = require "moonshard.route.render"
local scatter = require "moonshard.exec.operators.scatter"

local parameter_types = {}

local by_plan = setmetatable({}, { __mode = "k" })

local function has_all(types, count)
  for i = 1, count do
    if not types[i] then return false end
  end
  return true
end

---@param call moonshard.Execution
---@param plan moonshard.DistributedPlan with a `probe`
---@return table<integer, integer> oids of the built-in types, by parameter
function parameter_types.of(call, plan)
  local declared = call.types
  if declared and (call.whole or has_all(declared, #call.request.params)) then return declared end
  if by_plan[plan] and not declared then return by_plan[plan] end
  call.keeps_order = true
  local unit = render.unit(plan.probe, call, plan.probe_place or { source = scatter.source_near(call, plan.operator) })
  local _, oids = call.session.dispatcher:describe(unit.source, unit.sql, unit.types)
  local types = {}
  for new, old in ipairs(unit.order or {}) do
    types[old] = oids[new] < catalog.FIRST_USER_OID and old <= #call.request.params and oids[new] or nil
  end
  if not declared then by_plan[plan] = types end
  return types
end

return parameter_types
