-- Begins a REPEATABLE READ transaction on every data source that it may use, with snapshots of one moment.
-- A snapshot that was taken only when its source was first used would show commits that the earlier ones do not.
-- A source that the transaction does not need yet is left out if it is down, and using it later fails with 40001.
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local health = require "moonshard.pg.health"
local order = require "moonshard.txn.order"
local replay_log = require "moonshard.txn.replay_log"
local snapshot = require "moonshard.txn.snapshot"

local reservation = {}

-- How long to wait for a source that the transaction may never use.
local OPTIONAL_SECONDS = 3
local MOST_TRIES = 8

---@class moonshard.Wanted
---@field source string
---@field pool moonshard.Pool
---@field is_needed? boolean by the statement that is about to run

-- The rest of the log is replayed when the branch joins. A `SELECT set_config(...)` would take the snapshot too early,
-- and a savepoint may be gone by then.
local function before_any_query(commands)
  local early = {}
  for _, sql in ipairs(commands) do
    if sql:find "^SELECT" or sql:find "^SAVEPOINT" then break end
    early[#early + 1] = sql
  end
  return early
end

local function begin_all(transaction, branches, is_needed)
  local host, legs, commands = transaction.pools.host, {}, before_any_query(transaction.commands)
  for i, branch in ipairs(branches) do
    local connection, places = branch.connection, {}
    local due = transaction.branch_on[branch.source] and transaction.commands or commands
    for j = 1, replay_log.catch_up(branch, due) do places[j] = 0 end
    legs[i] = { source = branch.source, connection = connection, places = places }
    connection.channel.deadline = not is_needed[branch.source] and host.now() + OPTIONAL_SECONDS or nil
  end
  local failure = fanout.exchange(host, legs, {})
  for _, branch in ipairs(branches) do branch.connection.channel.deadline = nil end
  if failure then error(failure, 0) end
  for _, branch in ipairs(branches) do replay_log.progress(branch) end
end

-- A source that the transaction may never use is not waited for if it seems stuck.
local function open_branch(transaction, wanted)
  transaction.deadline.has_choice = not wanted.is_needed
  local ok, branch = pcall(transaction.open_branch, transaction, wanted.source, wanted.pool)
  transaction.deadline.has_choice = nil
  if not ok then error(branch, 0) end
  return branch
end

local function take(transaction, wanted, left_out, progress)
  local branches, is_needed, seconds = {}, {}, nil
  for _, each in ipairs(wanted) do
    local source = each.source
    if not left_out[source] then
      progress.source = source
      local branch = transaction.branch_on[source] or open_branch(transaction, each)
      if not transaction.branch_on[source] then transaction.reserved[source] = branch end
      branches[#branches + 1], is_needed[source] = branch, each.is_needed
      seconds = seconds or not each.is_needed and OPTIONAL_SECONDS or nil
    end
  end
  progress.source = nil
  begin_all(transaction, branches, is_needed)
  snapshot.take(transaction.pools, branches, { is_last_try = transaction.branches[1] ~= nil, seconds = seconds })
end

---Leaves out the source that failed. If that one is needed and only its gate is shut, it leaves out the optional ones.
---@return boolean any
local function leave_out(wanted, left_out, source, failure)
  local any = false
  for _, each in ipairs(wanted) do
    if each.source == source and not each.is_needed then
      left_out[source] = failure
      return true
    end
  end
  for _, each in ipairs(failure.sqlstate == "55P03" and wanted or {}) do
    if not (each.is_needed or left_out[each.source]) then left_out[each.source], any = failure, true end
  end
  return any
end

---Fills `transaction.reserved`. The branches that have already joined must have run no query.
---@param transaction moonshard.Transaction
---@param wanted moonshard.Wanted[]
function reservation.take(transaction, wanted)
  local pools, left_out = transaction.pools, {}
  order.sort(pools, wanted)
  for _, each in ipairs(wanted) do
    each.is_needed = each.is_needed or transaction.branch_on[each.source] ~= nil
    if not each.is_needed and health.is_avoided(each.pool.source, pools.host.now()) then
      left_out[each.source] = true
    end
  end
  for _, each in ipairs(wanted) do
    if each.is_needed then each.pool.watchdog:admit(each.pool, transaction.deadline) end
  end
  for try = 1, math.huge do
    local progress = {}
    transaction.reserved = {}
    local ok, failure = pcall(take, transaction, wanted, left_out, progress)
    if ok then return end
    transaction:drop_reserved()
    if not errors.is(failure) then error(failure, 0) end
    ---@cast failure moonshard.Error
    local is_stale = snapshot.is_stale(failure)
    if is_stale then snapshot.distrust(pools) end
    if transaction.branches[1] or try >= MOST_TRIES + #wanted or failure.sqlstate == errors.sqlstate.timeout
      or not (is_stale or failure.can_retry or leave_out(wanted, left_out, progress.source or failure.source, failure)
        or failure.unanswered) then
      error(snapshot.explain(failure), 0)
    end
  end
end

return reservation
