-- Shows what a plan of several steps would send, without running any of them.
local errors = require "moonshard.errors"
local guard = require "moonshard.route.guard"
local page = require "moonshard.route.page"
local parents = require "moonshard.route.parents"
local places = require "moonshard.route.places"
local render = require "moonshard.route.render"
local rows = require "moonshard.route.rows"

local outline = {}

---Calls `visit` on each input whose rows a template needs.
---@param template moonshard.Template
---@param visit fun(input: moonshard.Input)
function outline.each_input(template, visit)
  for _, step in ipairs(template.open) do
    if step.hole.input then visit(step.hole.input) end
  end
end

local add_operator

local function add_inputs(found, call, template)
  outline.each_input(template, function(input)
    add_operator(found, call, input.operator)
  end)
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

function add_operator(found, call, operator)
  if found.seen[operator] then return end
  found.seen[operator] = true
  if operator.template then return add_final(found, call, operator.template, operator.source) end
  if operator.page then page.settle(call, operator.page) end
  add_units(found, call, operator.scatter.template, places.scattered(call, operator.scatter))
end

local function refuse_expression(insert)
  errors.refuse("a key of %s is an expression, so its node is known only when it runs", insert.target.table.name)
end

local function add_write(found, call, wide)
  local plan = wide.scatter or wide
  ---@type moonshard.Place[]?
  local list = wide.copies and places.copies(wide.copies, plan.tables)
  if wide.insert and not wide.copies then list = rows.places(call, wide) end
  if wide.insert and not list then refuse_expression(wide.insert) end
  list = list or places.scattered(call, plan)
  if wide.guard then call[wide.guard] = guard.is_needed(call, wide.guard, list) end
  add_units(found, call, plan.template, list)
end

---@param call moonshard.Call
---@param wide moonshard.Plan
---@param default_source string
---@return moonshard.Unit[] units what the shards get
---@return moonshard.Unit[] finish what one server runs over their rows
function outline.of(call, wide, default_source)
  local found = { units = {}, finish = {}, seen = {}, default_source = default_source }
  if wide.operator then
    add_operator(found, call, wide.operator)
  elseif wide.stage then
    add_inputs(found, call, wide.stage.rest)
  elseif wide.selection then
    add_final(found, call, wide.selection.rows)
  elseif wide.lookup then
    local texts = rows.join_keys(call, wide.insert)
    if texts then found.units = parents.units(wide.lookup, texts) else refuse_expression(wide.insert) end
  else
    add_write(found, call, wide)
  end
  return found.units, found.finish
end

return outline
