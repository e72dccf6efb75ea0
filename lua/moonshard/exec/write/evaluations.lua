-- Has one server evaluate the cells of an INSERT that cannot be left to the nodes.
local keys = require "moonshard.route.keys"
local lossless = require "moonshard.exec.lossless"
local operators = require "moonshard.exec.operators"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local rows = require "moonshard.route.rows"
local targets = require "moonshard.route.targets"

local evaluations = {}

local function wanted_rows(call, insert, found)
  local typed, defaulted = {}, {}
  for i = 0, rows.count(call, insert) - 1 do
    if not found.cell or keys.is_default(call, insert.rows, i, found.cell) then
      defaulted[#defaulted + 1] = found.default and i
    elseif found.always[i] or (found.key and not rows.has_certain_key(call, insert, found.key, i)) then
      typed[#typed + 1] = i
    end
  end
  return typed, defaulted
end

---Fills `call.evaluated[column][row]`.
---@param call moonshard.Execution
---@param distributed moonshard.Plan
function evaluations.run(call, distributed)
  -- Sequences live on the default source.
  local source, units, asked = distributed.function_source or call.session.generation.rules.default_source, {}, {}
  local dispatcher = call.session.dispatcher
  local first, any = dispatcher.transaction.branches[1], false
  for _, found in ipairs(distributed.evaluations) do
    local typed, defaulted = wanted_rows(call, distributed.insert, found)
    if typed[1] then
      operators.supply(call, found.template)
      -- Naming a node has the table checked for changes first, or a cell cast by a stale plan would fail for ever.
      local target = distributed.insert.target
      local place = { source = source, rows = typed, [target.index] = (target.table.nodes_on[source] or {})[1] }
      units[#units + 1] = render.unit(found.template, call, place)
      asked[#units], any = { name = found.name, rows = typed }, true
    end
    if defaulted[1] then
      local sql = ("SELECT %s FROM pg_catalog.generate_series(1, %d)"):format(found.default, #defaulted)
      -- The transaction's time is that of the first source to join it.
      units[#units + 1] = { source = found.reads_clock and first and first.source or source, sql = sql }
      asked[#units] = { name = found.name, rows = defaulted }
    end
  end
  if not units[1] then return end
  if any then
    -- A cast allows more than an assignment does, so the statement as typed must pass too.
    local typed = render.unit(distributed.as_typed, call, targets.any(distributed.insert.target, distributed.tables))
    dispatcher:describe(typed.source, typed.sql)
  end
  for n, answer in ipairs(dispatcher.settings.inexact and lossless.run(dispatcher, units, math.huge)
    or dispatcher:run(units)) do
    local values = call.evaluated[asked[n].name] or {}
    for k, row in ipairs(result.raw(answer).rows) do
      values[asked[n].rows[k]] = row[1]
    end
    call.evaluated[asked[n].name] = values
  end
end

return evaluations
