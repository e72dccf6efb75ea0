-- Evaluate: makes the values of an INSERT that cannot be left to the nodes, and then runs its input in a transaction.
-- It generates keys, draws from sequences, and has one server compute the key in `VALUES (1 + 2)` or a broadcast
-- table's `DEFAULT now()`.
local draw = require "moonshard.exec.sequences.draw"
local keys = require "moonshard.route.keys"
local lossless = require "moonshard.exec.lossless"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local rows = require "moonshard.route.rows"
local targets = require "moonshard.route.targets"

local evaluate = { atomic = true, label = "Evaluate" }

local function wanted_rows(call, insert, found)
  local typed, defaulted, drawn = {}, {}, call.evaluated[found.name] or {}
  for i = 0, rows.count(call, insert) - 1 do
    if drawn[i] or not found.cell or keys.is_default(call, insert.rows, i, found.cell) then
      defaulted[#defaulted + 1] = found.default and i
    elseif found.always[i] or (found.key and not rows.has_certain_key(call, insert, found.key, i)) then
      typed[#typed + 1] = i
    end
  end
  return typed, defaulted
end

-- Fills `call.evaluated[column][row]`.
local function ask_server(operator, call, walker)
  -- Sequences live on the default source.
  local source = call.distributed.function_source or call.session.generation.rules.default_source
  local dispatcher, units, asked = call.session.dispatcher, {}, {}
  local first, any = dispatcher.transaction.branches[1], false
  for _, found in ipairs(operator.evaluations) do
    local typed, defaulted = wanted_rows(call, operator.insert, found)
    if typed[1] then
      walker.supply(call, found.template)
      -- Naming a node has the table checked for changes first, or a cell cast by a stale plan would fail for ever.
      local target = operator.insert.target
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
    local typed = render.unit(operator.as_typed, call, targets.any(operator.insert.target, operator.tables))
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

function evaluate.run(operator, call, walker)
  call.evaluated = {}
  rows.generate_keys(call, operator.insert)
  -- All that the statement reads is fetched before a sequence is drawn from.
  walker.supply(call, operator.as_typed)
  if operator.draws then draw.run(call, operator.insert, operator.draws) end
  ask_server(operator, call, walker)
  return walker.run(call, operator.inputs[1])
end

---@param operator moonshard.Evaluate
function evaluate.prepare(operator, call)
  if operator.draws and not call.evaluated then draw.examples(call, operator.insert, operator.draws) end
  rows.generate_keys(call, operator.insert)
end

return evaluate
