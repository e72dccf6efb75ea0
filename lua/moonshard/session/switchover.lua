-- Moves sessions from the previous rules to the new ones when the databases say that a resharding has switched over.
-- Each file has a Generation. The two share their pools, so a session keeps its advisory locks and open loops.
local block = require "moonshard.session.block"
local errors = require "moonshard.util.errors"
local fence = require "moonshard.exec.record.fence"

local switchover = {}

---@class moonshard.Switchover
---@field old moonshard.Generation
---@field new moonshard.Generation
---@field in_force? moonshard.Generation nil until a data source has been asked
---@field on_change? fun(generation: moonshard.Generation)

local function put_in_force(pair, generation)
  if pair.in_force == generation or pair.in_force == pair.new then return end
  pair.in_force = generation
  if pair.on_change then pair.on_change(generation) end
end

local function ask_first(pair, dispatcher)
  local watch = pair.old.records.watch
  -- After the switch, the sources that only the previous rules have may be gone.
  local is_read, failure = watch:poll(dispatcher, pair.new.rules.source_names)
  if not (is_read or watch:poll(dispatcher)) then
    error(failure or errors.new(errors.sqlstate.cannot_connect, "no data source can be reached, to say whether the "
      .. "previous rules are still in force"), 0)
  end
  if not watch.superseded_by then put_in_force(pair, pair.old) end
end

---Finds which rules are in force. It asks the data sources at first, and then at most once a second.
---@param pair moonshard.Switchover
---@param dispatcher moonshard.Dispatcher
---@return moonshard.Generation
function switchover.settle(pair, dispatcher)
  local old = pair.old
  local watch = old.records.watch
  if pair.in_force == old and not watch.superseded_by then
    old.records:look_for_switch(dispatcher, old.pools.host.now())
  elseif not (pair.in_force or watch.superseded_by) then
    ask_first(pair, dispatcher)
  end
  if watch.superseded_by and pair.in_force ~= pair.new then
    -- Until the switch has committed on every source, some of the new nodes do not have their names.
    local is_known = not pair.in_force and not watch:is_switching()
    if not (is_known or watch:await(dispatcher)) then error(fence.failure(), 0) end
    put_in_force(pair, pair.new)
  end
  return assert(pair.in_force)
end

---@param session moonshard.Session
---@return boolean untouched no data source has a part in its transaction, if it has one
function switchover.is_untouched(session)
  local transaction = session.dispatcher.transaction
  return not transaction
    or session.block ~= nil and not (transaction.branches[1] or transaction.reserved or transaction.failed)
end

---Call before a statement is routed. A transaction that has begun its work stays with its rules.
---@param session moonshard.Session
function switchover.follow(session)
  local pair = session.generation.switchover
  if not pair or session.generation == pair.new and pair.in_force == pair.new then return end
  if session.generation == pair.new or switchover.is_untouched(session) then
    session.generation = switchover.settle(pair, session.dispatcher)
  end
end

-- While tables are renamed, planning may find one missing, or find records that contradict each other.
local function may_come_from_switch(failure)
  local sqlstate = errors.is(failure) and failure.sqlstate
  return sqlstate == errors.sqlstate.refused or sqlstate == "42P01" or sqlstate == "XX000"
end

local function has_met_switch(session, failure)
  if fence.has_stopped(failure) then return true end
  local watch = session.generation.records.watch
  if not ((watch.successor or watch.is_active) and may_come_from_switch(failure)) then return false end
  if watch.superseded_by then return true end
  local was_active = watch.is_active
  watch:poll(session.dispatcher)
  return watch.superseded_by ~= nil or was_active and not watch.is_active
end

local function restart(session, depth)
  local open, transaction = session.block, session.dispatcher.transaction
  transaction:restart()
  -- A snapshot from before the switch would miss the last rows that reached the new nodes.
  transaction:drop_reserved()
  transaction.failed = false
  open.verified, open.ran = {}, {}
  -- The savepoints that the engine took for the failed try.
  for i = #open.savepoints, depth + 1, -1 do transaction:release(table.remove(open.savepoints, i).position) end
end

---If a switch is the cause of a failure, frees the statement's locks and waits for the switch to end.
---@param session moonshard.Session
---@param attempt moonshard.Attempt
---@param failure any
---@param depth? integer how many savepoints a transaction block had before the statement, if it was untouched
---@return any failure 40001 in place of the given one. With `met_switch`, the statement can be run again.
function switchover.after_failure(session, attempt, failure, depth)
  if not has_met_switch(session, failure) then return failure end
  local dispatcher = session.dispatcher
  local can_repeat = not dispatcher.transaction or depth ~= nil
  if depth then restart(session, depth) end
  if not can_repeat then block.fail(session, true) end
  -- A transaction waits too, or its client would try again and again while the fence is closed.
  local is_over = session.generation.records.watch:await(dispatcher)
  attempt.undo, attempt.options, attempt.suspects, attempt.changed_code = nil, nil, nil, nil
  failure = fence.failure()
  failure.met_switch = can_repeat and is_over
  return failure
end

return switchover
