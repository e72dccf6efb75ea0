-- Scatter: sends SQL to each node that can have rows for it, and gives one cursor for each.
local key_sets = require "moonshard.exec.key_sets"
local lossless = require "moonshard.exec.lossless"
local move_log = require "moonshard.exec.moves.log"
local parallel = require "moonshard.exec.parallel"
local render = require "moonshard.route.render"
local statement_snapshot = require "moonshard.exec.statement_snapshot"
local target_rows = require "moonshard.exec.target_rows"
local targets = require "moonshard.route.targets"

local scatter = {}

local function units_of(operator, call)
  local units, places = {}, {}
  for _, each in ipairs(operator.scatters) do
    for _, place in ipairs(key_sets.places(call, each)) do
      units[#units + 1], places[#places + 1] = render.unit(each.template, call, place), place
    end
  end
  return units, places
end

---@param operator moonshard.ScatterOperator
function scatter.run(operator, call, walker, demand)
  walker.supply(call, operator)
  local dispatcher, units, places = call.session.dispatcher, units_of(operator, call)
  call.state[operator] = units[1]
  if not operator.reads_latest then statement_snapshot.apply(statement_snapshot.of(call), units) end
  if demand.lossless and dispatcher.settings.inexact then
    local watch = operator.locks and move_log.watch(dispatcher, operator.scatters[1].driver.table, units)
    local check = watch and watch:begin()
    local answers = lossless.run(dispatcher, units, call.session.generation.rules.limits.rows)
    if check then check() end
    return answers
  end
  if operator.locks then
    local logical = operator.scatters[1].driver.table
    if not units[2] then return dispatcher:run(units, true) end
    return dispatcher:atomically(target_rows.run, call, operator.targets, places, units, logical, true)
  end
  parallel.assign(call, operator, units)
  return demand.streams and dispatcher:stream(units) or dispatcher:run(units)
end

function scatter.columns(operator, call)
  return call.state[operator]
end

function scatter.explain(operator, call, step)
  step.label, step.units = "Scatter", (units_of(operator, call))
end

---A data source for SQL that could run on any: if it can, one that the operator is about to use anyway.
---@param call moonshard.Execution
---@param operator? moonshard.Operator
---@return string
function scatter.source_near(call, operator)
  while operator and operator.kind ~= "scatter" and operator.kind ~= "spool" do operator = operator.inputs[1] end
  ---@cast operator moonshard.ScatterOperator?
  if operator and operator.scatters then return targets.scattered(call, operator.scatters[1])[1].source end
  return call.distributed.function_source or call.session.generation.rules.default_source
end

return scatter
