-- Runs a read of broadcast tables alone on any source with a copy: best one that is already in the transaction, else
-- a healthy one. If that source is down, another is tried.
local health = require "moonshard.pg.health"
local retries = require "moonshard.exec.retries"

local broadcast_read = {}

---@param plan moonshard.Plan
---@return boolean
function broadcast_read.can_serve(plan)
  local tables = plan.tables
  -- Two SELECT ... FOR UPDATE block each other only if they lock the same copy.
  if plan.locks or plan.may_write or plan.function_source or not (tables and tables[1]) then return false end
  for i = 1, #tables do
    if tables[i].table.kind ~= "broadcast" then return false end
  end
  return true
end

local function rank_of(dispatcher, plan, name)
  for _, found in ipairs(plan.tables) do
    if not found.table.nodes_on[name] then return nil end
  end
  local transaction = dispatcher.transaction
  -- Under SERIALIZABLE only one source may be read, though catalog queries may have joined others.
  if transaction and transaction.branch_on[name] then return transaction.data_source == name and 0 or 1 end
  return health.is_avoided(dispatcher.pools:of(name).source, dispatcher.pools.host.now()) and 3 or 2
end

local function best_source(dispatcher, plan, routed, tried)
  local best, best_rank = routed, not tried[routed] and rank_of(dispatcher, plan, routed) or math.huge
  for _, name in ipairs(plan.tables[1].table.sources) do
    local rank = not tried[name] and rank_of(dispatcher, plan, name)
    if rank and rank < best_rank then best, best_rank = name, rank end
  end
  return not tried[best] and best or nil
end

---@param dispatcher moonshard.Dispatcher
---@param route moonshard.Route with one unit
---@param run fun(dispatcher: moonshard.Dispatcher, units: moonshard.SourceSql[]): moonshard.Cursor[]
---@return moonshard.Cursor
function broadcast_read.read(dispatcher, route, run)
  local transaction, unit, tried, attempt = dispatcher.transaction, route.units[1], {}, {}
  if transaction then transaction:check_usable() end
  local routed, first_failure = unit.source, nil
  local source = best_source(dispatcher, route.plan, routed, tried)
  while source do
    unit.source, tried[source] = source, true
    local records = dispatcher.options.records
    if records then records:review(dispatcher, source, dispatcher.pools.host.now()) end
    local ok, answer = pcall(run, dispatcher, route.units)
    if ok then return answer[1] end
    attempt.can_move = not (transaction and transaction.branch_on[source])
    if not retries.allow("broadcast", attempt, answer) then error(answer, 0) end
    first_failure, source = first_failure or answer, best_source(dispatcher, route.plan, routed, tried)
    -- The source never joined, so the transaction has lost nothing.
    if source and transaction then transaction.failed = false end
  end
  error(first_failure, 0)
end

return broadcast_read
