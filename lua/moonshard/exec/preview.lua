-- Shows what a plan of several steps would send, without running any of them.
local operators = require "moonshard.exec.operators"
local router = require "moonshard.route.router"

local preview = {}

local function add_step(found, step)
  if found.seen[step.operator] then return end
  found.seen[step.operator] = true
  for _, input in ipairs(step.inputs) do add_step(found, input) end
  for _, unit in ipairs(step.units or {}) do table.insert(found.units, unit) end
  found.finish[#found.finish + 1] = step.finish
end

---@param call moonshard.Execution
---@param distributed moonshard.DistributedPlan
---@param default_source string
---@return moonshard.Unit[] units what the shards get
---@return moonshard.Unit[] finish what one server runs over their rows
---@return moonshard.ExplainStep step the root
function preview.units(call, distributed, default_source)
  local found = { units = {}, finish = {}, seen = {} }
  call.distributed = distributed
  local step = operators.explain(call, distributed.operator, default_source)
  add_step(found, step)
  return found.units, found.finish, step
end

---Routes a call that is only shown, for `engine:plan` and `moonshard explain`. It opens no connection.
---@param call moonshard.Execution
---@param store moonshard.PlanCache
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@return moonshard.Route
function preview.route(call, store, catalog_for)
  call.preview = preview.units
  return router.preview(call, store, catalog_for)
end

return preview
