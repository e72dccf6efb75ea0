-- Shows what a plan of several steps would send, without running any of them.
local errors = require "moonshard.util.errors"
local operators = require "moonshard.exec.operators"
local parent_lookup = require "moonshard.route.parent_lookup"
local render = require "moonshard.route.render"
local router = require "moonshard.route.router"
local rows = require "moonshard.route.rows"
local shard_key_check = require "moonshard.route.shard_key_check"
local targets = require "moonshard.route.targets"

local preview = {}

local function add_step(found, step)
  if found.seen[step.operator] then return end
  found.seen[step.operator] = true
  for _, input in ipairs(step.inputs) do add_step(found, input) end
  for _, unit in ipairs(step.units or {}) do table.insert(found.units, unit) end
  found.finish[#found.finish + 1] = step.finish
end

local function add_operator(found, call, operator)
  add_step(found, operators.explain(call, operator, found.default_source))
end

local function add_inputs(found, call, template)
  for _, input in ipairs(template.inputs or {}) do add_operator(found, call, input) end
end

local function add_units(found, call, template, list)
  add_inputs(found, call, template)
  local units = render.units(template, call, list)
  table.move(units, 1, #units, #found.units + 1, found.units)
end

local function add_final(found, call, template, source)
  add_inputs(found, call, template)
  source = source or (found.units[1] and found.units[1].source) or found.default_source
  table.insert(found.finish, render.unit(template, call, { source = source }))
end

local function refuse_expression(insert)
  errors.refuse("a key of %s is an expression, so its node is known only when it runs", insert.target.table.name)
end

local function add_write(found, call, distributed)
  local plan = distributed.scatter or distributed
  ---@type moonshard.Place[]?
  local list = distributed.copies and targets.copies(distributed.copies, plan.tables)
  if distributed.insert and not distributed.copies then list = rows.places(call, distributed) end
  if distributed.insert and not list then refuse_expression(distributed.insert) end
  list = list or targets.scattered(call, plan)
  if distributed.guard then call.state[distributed.guard] = shard_key_check.is_needed(call, distributed.guard, list) end
  add_units(found, call, plan.template, list)
end

---@param call moonshard.Execution
---@param distributed moonshard.Plan
---@param default_source string
---@return moonshard.Unit[] units what the shards get
---@return moonshard.Unit[] finish what one server runs over their rows
function preview.units(call, distributed, default_source)
  local found = { units = {}, finish = {}, seen = {}, default_source = default_source }
  if distributed.operator then
    add_operator(found, call, distributed.operator)
  elseif distributed.stage then
    add_inputs(found, call, distributed.stage.rest)
  elseif distributed.selection then
    add_final(found, call, distributed.selection.rows)
  elseif distributed.lookup then
    local texts = rows.join_keys(call, distributed.insert)
    if texts then found.units = parent_lookup.units(distributed.lookup,
      texts) else refuse_expression(distributed.insert) end
  else
    add_write(found, call, distributed)
  end
  return found.units, found.finish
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
