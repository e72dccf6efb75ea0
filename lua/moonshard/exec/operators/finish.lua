-- Finish: has one server run SQL over spooled rows, to combine partial aggregates or to join rows of several nodes.
local render = require "moonshard.route.render"
local scatter = require "moonshard.exec.operators.scatter"
local spool_query = require "moonshard.exec.spool.query"
local statement_snapshot = require "moonshard.exec.statement_snapshot"

local finish = {}

---@param operator moonshard.FinishOperator
function finish.run(operator, call, walker, demand)
  local dispatcher, inputs = call.session.dispatcher, {}
  local target = { source = operator.source or call.distributed.function_source }
  walker.supply(call, operator, { spill = target })
  for i, input in ipairs(operator.inputs) do
    inputs[i] = setmetatable({ spool = call.state[input] }, { __index = input })
  end
  local source = target.source or inputs[1] and inputs[1].spool.source
  local place = { source = source or scatter.source_near(call, call.distributed.operator) }
  call.state[operator] = place
  local snapshot = statement_snapshot.of(call)
  local function write(queries)
    for i, input in ipairs(operator.inputs) do call.state[input.hole] = queries[i] end
    return statement_snapshot.apply_in_place(snapshot, render.unit(operator.template, call, place))
  end
  local limit = call.session.generation.rules.limits.rows
  local lossless_rows = demand.lossless and dispatcher.settings.inexact and limit or nil
  local options = { source = place.source, lossless_rows = lossless_rows, streams = demand.streams }
  return { spool_query.run(dispatcher, inputs, write, options) }
end

-- The SQL that ran may have read temporary tables, which are gone. So it is written again, over the spools themselves.
function finish.columns(operator, call, walker)
  walker.supply(call, operator, { spill = { source = call.state[operator].source } })
  return render.unit(operator.template, call, call.state[operator])
end

function finish.explain(operator, call, step, default_source)
  local source = operator.source or step.source or default_source
  step.label, step.finish = "Finish", render.unit(operator.template, call, { source = source })
end

return finish
