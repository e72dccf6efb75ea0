-- Spool: keeps its input's rows in memory, and supplies them to other SQL as `SELECT ... FROM unnest($1, $2)`.
-- Its input runs once, however many statements hold the rows.
local estimates = require "moonshard.exec.estimates"
local semi_join = require "moonshard.exec.semi_join"
local spools = require "moonshard.exec.spool"

local spool = {}

local ALL_ROWS = { streams = true, lossless = true }

-- What the servers have told of each operator's column types. It is kept for as long as the plan is.
local memos = setmetatable({}, { __mode = "k" })

---Drains the rows of an operator's first input into memory, within the statement's limits.
---@param operator moonshard.SpoolOperator|moonshard.SortOperator
---@param call moonshard.Execution
---@param walker moonshard.Walker
---@param rows moonshard.Cursor
---@return moonshard.Spool
function spool.collect(operator, call, walker, rows)
  memos[operator] = memos[operator] or {}
  return spools.collect(rows, {
    dispatcher = call.session.dispatcher, limits = call.session.generation.rules.limits, spent = call.spent,
    label = operator.label, origin = walker.columns(call, operator.inputs[1]), memo = memos[operator],
    collations = call.distributed.collations, domains = call.distributed.domains,
  })
end

---@param operator moonshard.SpoolOperator
function spool.run(operator, call, walker, demand)
  semi_join.prepare(call, operator, walker, demand)
  if not call.state[operator] then
    -- The count stays up after a failure, which shows that a part running ahead of the statement has failed.
    call.fetching = call.fetching + 1
    call.state[operator] = spool.collect(operator, call, walker, walker.rows(call, operator.inputs[1], ALL_ROWS))
    call.fetching = call.fetching - 1
    estimates.correct(call, operator, call.state[operator].count)
  end
  local rows = call.state[operator]
  call.state[operator.hole] = rows:select(operator.names)
  for position, hole in pairs(operator.type_holes or {}) do call.state[hole] = { rows.type_sql[position] } end
  return {}
end

function spool.explain(operator, _, step)
  step.label, step.detail = "Spool", "rows of " .. operator.label .. semi_join.describe(operator)
end

return spool
