-- Scatter: sends SQL to each node that can have rows for it, and gives one cursor for each.
local any = require("moonshard.util.collections").any
local key_sets = require "moonshard.exec.key_sets"
local lossless = require "moonshard.exec.lossless"
local overlap = require "moonshard.exec.overlap"
local parallel = require "moonshard.exec.parallel"
local render = require "moonshard.route.render"
local statement_snapshot = require "moonshard.exec.statement_snapshot"
local target_rows = require "moonshard.exec.target_rows"
local targets = require "moonshard.route.targets"

local scatter = {}

-- EXPLAIN lists units before any keys have ruled some out. This tells which of them are those that ran.
local function name_of(position, each, place)
  local node = each.driver and place[each.driver.index]
  return table.concat({ position, place.source, node and node.table }, "\0")
end

local function units_of(operator, call)
  local units, places = {}, operator.locks and {}
  local names = (call.is_explained or (call.whole or call).profile) and {} or nil
  for i, each in ipairs(operator.scatters) do
    for _, place in ipairs(key_sets.places(call, each)) do
      units[#units + 1] = render.unit(each.template, call, place)
      if places then places[#units] = place end
      if names then names[#units] = name_of(i, each, place) end
    end
  end
  return units, places, names
end

---@param operator moonshard.ScatterOperator
function scatter.run(operator, call, walker, demand)
  walker.supply(call, operator)
  local dispatcher, units, places, names = call.session.dispatcher, units_of(operator, call)
  local profile = (call.whole or call).profile
  if profile then profile:note_units(operator, names) end
  call.state[operator] = units[1]
  if not operator.reads_latest then statement_snapshot.apply(statement_snapshot.of(call), units) end
  if demand.lossless and dispatcher.settings.inexact then
    local limit = call.session.generation.rules.limits.rows
    if not operator.locks then return lossless.run(dispatcher, units, limit) end
    -- Such a query cannot run under a snapshot, and this way of sending it cannot look for rows that it has missed.
    local sources, snapshot = operator.scatters[1].driver.table.sources, target_rows.snapshot(call)
    local answers = dispatcher:atomically(overlap.guard, dispatcher, sources, lossless.run, dispatcher, units, limit)
    if snapshot and not statement_snapshot.is_current(snapshot) then overlap.raise() end
    return answers
  end
  if operator.locks then
    local logical = operator.scatters[1].driver.table
    if not (units[2] or call.distributed.reads_first) then return dispatcher:run(units, true) end
    return dispatcher:atomically(target_rows.run, call, operator.targets, places, units, logical, true)
  end
  -- No other connection would see a temporary table, and no later call has one of that name to prepare SQL for.
  if any(operator.inputs, function(input) return call.state[input].everywhere ~= nil end) then
    for _, unit in ipairs(units) do unit.has_rows = true end
  else
    parallel.assign(call, operator, units)
  end
  return demand.streams and dispatcher:stream(units) or dispatcher:run(units)
end

function scatter.columns(operator, call)
  return call.state[operator]
end

---@class moonshard.ScatterStep: moonshard.ExplainStep
---@field unit_names? string[] one for each of `units`

---@param step moonshard.ScatterStep
function scatter.explain(operator, call, step)
  local units, _, names = units_of(operator, call)
  step.label, step.units, step.unit_names = "Scatter", units, names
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
