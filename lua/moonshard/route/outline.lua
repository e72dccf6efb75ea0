-- Shows what a plan of several steps would send, without running any of them.
local page = require "moonshard.route.page"
local places = require "moonshard.route.places"
local render = require "moonshard.route.render"

local outline = {}

---@class moonshard.Outline
---@field units moonshard.Unit[] what the shards get
---@field finish moonshard.Unit[] what one server then runs over their rows

---Calls `visit` on each input whose rows a template needs.
---@param template moonshard.Template
---@param visit fun(input: moonshard.Input)
function outline.each_input(template, visit)
  for _, step in ipairs(template.open) do
    if step.hole.input then visit(step.hole.input) end
  end
end

local function add_operator(found, call, operator, default_source)
  if found.seen[operator] then return end
  found.seen[operator] = true
  local template = operator.template or operator.scatter.template
  outline.each_input(template, function(input)
    add_operator(found, call, input.operator, default_source)
  end)
  if operator.template then
    local source = operator.source or (found.units[1] and found.units[1].source) or default_source
    table.insert(found.finish, render.unit(template, call, { source = source }))
    return
  end
  if operator.page then page.settle(call, operator.page) end
  local units = render.units(template, call, places.scattered(call, operator.scatter))
  table.move(units, 1, #units, #found.units + 1, found.units)
end

---@param call moonshard.Call
---@param operator moonshard.Operator
---@param default_source string
---@return moonshard.Outline
function outline.of(call, operator, default_source)
  local found = { units = {}, finish = {}, seen = {} }
  add_operator(found, call, operator, default_source)
  return { units = found.units, finish = found.finish }
end

return outline
