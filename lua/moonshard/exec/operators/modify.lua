-- Modify: sends an UPDATE or DELETE to each node that may hold its rows.
local target_rows = require "moonshard.exec.target_rows"
local targets = require "moonshard.route.targets"
local work_tables = require "moonshard.exec.spool.work_tables"
local write = require "moonshard.exec.write"

local modify = {}

---@param operator moonshard.ModifyOperator
function modify.places(operator, call)
  return targets.scattered(call, operator.scatter)
end

local function send(operator, call, walker, places)
  -- Only one source reads the rows of `INSERT INTO report SELECT ... FROM sale`, so they may spill there.
  local may_spill = operator.inputs[1] and operator.table.kind == "single" and call.session.dispatcher.transaction
  local tables = may_spill and work_tables.open(call)
  walker.supply(call, operator, tables and { spill = { source = places[1].source } } or nil)
  local answers = target_rows.run(call, operator.targets, places, write.units(call, operator, places), operator.table)
  if tables then tables:drop() end
  return { write.combine(places, write.take_extra_columns(call, operator, answers), places[1].source) }
end

---@param operator moonshard.ModifyOperator
function modify.run(operator, call, walker)
  local places = walker.places(call, operator)
  if places[2] or operator.reads_first or write.extra_width(call, operator) > 0 then
    return call.session.dispatcher:atomically(send, operator, call, walker, places)
  end
  -- `UPDATE customer SET id = 7, name = 'a' WHERE id = 7` turns out to need one node and no check, and so no BEGIN.
  places[1].alone = true
  return send(operator, call, walker, places)
end

---@param operator moonshard.ModifyOperator
function modify.explain(operator, call, step)
  step.label, step.detail = "Modify", operator.table.name
  step.units = write.units(call, operator, modify.places(operator, call))
end

return modify
