-- Remembers which plans have lately been heavy. Such a read needs a transaction of its own, to hold a temporary table
-- or to export a snapshot. That costs round trips, so a read of one step starts without, and starts again if need be.
local errors = require "moonshard.util.errors"

local heavy_reads = {}

local REMEMBERED_SECONDS = 60
-- The gap keeps a plan from counting as quick only because it ran on several connections.
local SLOW_SECONDS, QUICK_SECONDS = 0.1, 0.02

---@type table<moonshard.DistributedPlan, number>
local needs_transaction_until = setmetatable({}, { __mode = "k" })
---@type table<moonshard.DistributedPlan, true?>
local slow = setmetatable({}, { __mode = "k" })

---@param plan moonshard.DistributedPlan
---@param host moonshard.Host
---@return boolean
function heavy_reads.needs_transaction(plan, host)
  local expiry = needs_transaction_until[plan]
  return expiry ~= nil and host.now() < expiry
end

---Raises, for exec/retries.lua, if the statement has no transaction of its own but would get one on another try.
---@param call moonshard.Execution
---@return moonshard.Transaction? transaction nil in a user's transaction or a write
function heavy_reads.transaction(call)
  local dispatcher, plan = call.session.dispatcher, assert(call.distributed)
  local transaction, options, host = dispatcher.transaction, dispatcher.options, dispatcher.pools.host
  if transaction and not transaction.is_read or not options.plan or options.plan.kind ~= "read" then return nil end
  local was_known = heavy_reads.needs_transaction(plan, host)
  needs_transaction_until[plan] = host.now() + REMEMBERED_SECONDS
  if transaction or was_known and options.snapshots ~= "step" then return transaction end
  local failure = errors.new(errors.sqlstate.serialization_failure, "a large read needs a transaction; try again")
  failure.is_heavy = true
  error(failure, 0)
end

---@param plan moonshard.DistributedPlan
---@param seconds number how long it has just run
function heavy_reads.note_time(plan, seconds)
  if seconds >= SLOW_SECONDS then slow[plan] = true elseif seconds < QUICK_SECONDS then slow[plan] = nil end
end

---@param plan moonshard.DistributedPlan
---@return boolean
function heavy_reads.was_slow(plan)
  return slow[plan] == true
end

return heavy_reads
