-- Spool: keeps its input's rows in memory, and supplies them to other SQL as `SELECT ... FROM unnest($1, $2)`.
-- Many rows spill into a temporary table instead, if the SQL is for one server. However many statements hold the rows,
-- its input runs once, unless they have spilled and another server needs them too.
local estimates = require "moonshard.exec.estimates"
local heavy_reads = require "moonshard.exec.heavy_reads"
local semi_join = require "moonshard.exec.semi_join"
local spill = require "moonshard.exec.spool.spill"
local spools = require "moonshard.exec.spool"
local work_tables = require "moonshard.exec.spool.work_tables"

local spool = {}

local ALL_ROWS = { streams = true, lossless = true, any_order = true }

-- What the servers have told of each operator's column types. It is kept for as long as the plan is.
local memos = setmetatable({}, { __mode = "k" })

---Drains the rows of an operator's first input into memory, within the statement's limits.
---@param operator moonshard.SpoolOperator|moonshard.SortOperator
---@param call moonshard.Execution
---@param walker moonshard.Walker
---@param rows moonshard.Cursor
---@param target? moonshard.SpillTarget where they go instead, if they are many
---@return moonshard.Spool
function spool.collect(operator, call, walker, rows, target)
  memos[operator] = memos[operator] or {}
  return spools.collect(rows, {
    dispatcher = call.session.dispatcher, limits = call.session.generation.rules.limits, spent = call.spent,
    label = operator.label, origin = walker.columns(call, operator.inputs[1]), memo = memos[operator],
    collations = call.distributed.collations, domains = call.distributed.domains,
    spill = target and function(empty)
      local dispatcher = call.session.dispatcher
      local store = work_tables.of(call) or heavy_reads.transaction(call) and spill.temporary(dispatcher)
      -- COPY would reject an outer join's NULL in a domain that forbids it. A work table has no index, so a correlated
      -- subquery reads it through spool/buckets.lua, which takes text.
      local as_text = call.distributed.domains or work_tables.of(call) ~= nil and operator.correlation ~= nil
      return store and spill.begin(dispatcher, store, empty(), target, as_text)
    end,
  })
end

---@param operator moonshard.SpoolOperator
function spool.run(operator, call, walker, demand)
  semi_join.prepare(call, operator, walker, demand)
  local spilled, target = call.state[operator] and call.state[operator].table, demand.spill
  if spilled and target then target.source = target.source or spilled.source end
  if not call.state[operator] or spilled and not (target and target.source == spilled.source) then
    -- The count stays up after a failure, which shows that a part running ahead of the statement has failed.
    call.fetching = call.fetching + 1
    local input = walker.rows(call, operator.inputs[1], ALL_ROWS)
    call.state[operator] = spool.collect(operator, call, walker, input, not spilled and target or nil)
    call.fetching = call.fetching - 1
    estimates.correct(call, operator, call.state[operator].count)
  end
  local rows = call.state[operator]
  call.state[operator.hole] = rows.everywhere or rows:select(operator.names)
  for position, hole in pairs(operator.type_holes or {}) do call.state[hole] = { rows.type_sql[position] } end
  return {}
end

function spool.explain(operator, _, step)
  local reduction = operator.reduction and ", " .. operator.reduction or ""
  step.label, step.detail = "Spool", "rows of " .. operator.label .. reduction .. semi_join.describe(operator)
end

return spool
