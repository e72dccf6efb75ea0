-- Shows what a plan of several steps would send, without running any of them.
local directory = require "moonshard.topology.directory"
local operators = require "moonshard.exec.operators"
local router = require "moonshard.route.router"

local preview = {}

local function add_step(step, units, finish, seen)
  if seen[step.operator] then return end
  seen[step.operator] = true
  for _, input in ipairs(step.inputs) do add_step(input, units, finish, seen) end
  if step.units then table.move(step.units, 1, #step.units, #units + 1, units) end
  if step.finish then finish[#finish + 1] = step.finish end
end

---@param call moonshard.Execution
---@param distributed moonshard.DistributedPlan
---@param default_source string
---@return moonshard.Unit[] units what the shards get
---@return moonshard.Unit[] finish what one server runs over their rows
---@return moonshard.ExplainStep step the root
function preview.units(call, distributed, default_source)
  local units, finish = {}, {}
  call.distributed = distributed
  local step = operators.explain(call, distributed.operator, default_source)
  add_step(step, units, finish, {})
  return units, finish, step
end

---Routes a call that is only shown, for `engine:plan` and `moonshard explain`. It opens no connection.
---@param call moonshard.Execution
---@param store moonshard.PlanCache
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@return moonshard.Route
function preview.route(call, store, catalog_for)
  call.preview = preview.units
  if not store.rules.directories then return router.preview(call, store, catalog_for) end
  return directory.within(directory.given_by(call.vars), router.preview, call, store, catalog_for)
end

return preview
