-- Keeps a statement from using the old placement after a resharding's switch, when a physical table of the same name
-- may hold other rows.
--
-- While a resharding is announced, each statement on its tables is sent behind
--     SELECT moonshard.reshard_enter_v1()      -- LOCK moonshard.reshard_fence_v1 IN ACCESS SHARE MODE NOWAIT
-- in the same transaction. The switch drops that table. So it waits for those who have passed, and nobody passes
-- afterwards, whatever their snapshot. With NOWAIT, a statement that has passed on one source never waits for the
-- switch on another, which would be a deadlock.
--
-- The fence is left out if a recent check of the source (a "look") has found no announcement. The switch waits until
-- all such checks have expired, but a paused process may send its statement later still. So an autocommit write carries
-- a deadline, which the server enforces. Any other statement whose answer comes late checks the source again first.
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local fingerprint = require "moonshard.topology.fingerprint"
local physical = require "moonshard.topology.physical"
local reshard_store = require "moonshard.exec.record.reshard_store"
local reuse = require "moonshard.exec.reuse"
local trust = require "moonshard.exec.trust"

local fence = {}

local NONE = {}
local MISSING_FUNCTION = { ["42883"] = true, ["3F000"] = true }

---@return moonshard.Error
function fence.failure()
  local failure = errors.new(errors.sqlstate.serialization_failure,
    "could not serialize access, since a resharding is switching tables over: run the transaction again")
  failure.met_switch = true
  return failure
end

---@param failure any
---@return boolean
function fence.has_stopped(failure)
  if not errors.is(failure) then return false end
  if failure.met_switch then return true end
  -- A replica may not have replayed the announcement yet.
  local mark = MISSING_FUNCTION[failure.sqlstate] and reshard_store.ENTER.name or reshard_store.CLOSED
  return failure.source ~= nil and failure.message:find(mark, 1, true) ~= nil
end

-- A function, a trigger or a view may use tables that the statement does not name.
local function runs_code(plan)
  return plan.stored_code ~= nil and plan.stored_code[1] ~= nil
end

---@param resharding moonshard.Resharding
---@param plan moonshard.Plan
---@return boolean
local function concerns(resharding, plan)
  -- Advisory locks move only with the default source. A sequence may be that of any table.
  if plan.advisory_locks and reshard_store.moves_all(resharding) then return true end
  if plan.sequence_source and not plan.advisory_locks then return true end
  return runs_code(plan) or any(plan.uses or NONE, function(use)
    return use.relation.kind == "v" or reshard_store.lists(resharding, use.table)
  end)
end

-- The switch that has ended the placement which was in use at `since`, if one is known.
---@param watch moonshard.ReshardWatch
---@param since number
---@return moonshard.Resharding?
local function switch_since(watch, since)
  return watch.superseded_by or watch.switch_seen_at >= since and watch.switch or nil
end

---Raises if the statement was routed by a placement that a switch is known to have ended.
---@param watch moonshard.ReshardWatch
---@param plan moonshard.Plan
---@param started number when routing began
function fence.check(watch, plan, started)
  local switch = switch_since(watch, started)
  if switch and concerns(switch, plan) then error(fence.failure(), 0) end
end

---@param watch moonshard.ReshardWatch
---@param plan moonshard.Plan
---@return boolean
function fence.applies(watch, plan)
  for _, announced in pairs(watch.announced_on) do
    if concerns(announced, plan) then return true end
  end
  return false
end

---A short path sends no fence. If one may be needed, it must leave the statement to session/statement.lua.
---@param guard moonshard.RecordGuard
---@param source string
---@param now number
---@return boolean may_be_needed a resharding is known of, or the last look at the source is too old to rule one out
function fence.may_be_needed(guard, source, now)
  local watch, look = guard.watch, guard.looks[source]
  return watch.is_active or watch.successor ~= nil or trust.is_late(look and look.at, now)
end

local function has_table_on(plan, source)
  for _, use in ipairs(plan.uses or NONE) do
    if use.table.nodes_on[source] then return true end
  end
  return runs_code(plan) or plan.sequence_source == source or plan.advisory_locks ~= nil
end

-- Has the server stop a statement that arrives too long after the last look that succeeded.
---@return integer queued
local function queue_stop(guard, dispatcher, connection, source, now)
  local look = guard.looks[source]
  if trust.is_late(look and look.at, now) then
    reuse.queue_check(dispatcher, connection, reshard_store.STOP_IF_EVER_ANNOUNCED)
  elseif look.server_time then
    local limit = ("%.3f"):format(look.server_time + trust.ARRIVAL_SECONDS)
    reuse.queue_check(dispatcher, connection, reshard_store.STOP_AFTER, { limit })
  else
    return 0
  end
  return 1
end

---Call with a connection in hand, just before a statement's units are queued on it.
---@param guard moonshard.RecordGuard
---@param dispatcher moonshard.Dispatcher
---@param leg moonshard.Leg
---@param writes? boolean
---@return integer queued
function fence.queue(guard, dispatcher, leg, writes)
  local options, watch, now = dispatcher.options, guard.watch, guard.pools.host.now()
  local connection, source = leg.connection, leg.source
  local plan = assert(options.plan)
  -- The statement has waited long for this connection, or has had other steps first.
  local look = guard.looks[source]
  local is_late = trust.is_late(guard.reviewed_at[source], now) or trust.is_late(look and look.at, now)
  local is_exposed = (watch.successor or is_late) and has_table_on(plan, source)
  if is_exposed then guard:review(dispatcher, source, now, true) end
  fence.check(watch, plan, assert(options.started))
  local announced = watch.announced_on[source]
  if announced and concerns(announced, plan) then
    reuse.queue_check(dispatcher, connection, ("SELECT %s.%s()"):format(announced.schema, reshard_store.ENTER.name))
    return 1
  end
  -- What such a statement does cannot be undone once it has answered, so the server itself must stop it.
  local is_final = writes and not dispatcher.transaction or plan.advisory_locks or plan.leaves_session_state
  if not is_final then leg.trusted_at = guard.reviewed_at[source] end
  local needs_stop = not options.members and (is_exposed or is_final and has_table_on(plan, source))
  return needs_stop and queue_stop(guard, dispatcher, connection, source, now) or 0
end

---Call when the answers have come, before they are used or committed. Raises if a switch may have come before them.
---@param guard moonshard.RecordGuard
---@param dispatcher moonshard.Dispatcher
---@param legs moonshard.Leg[]
function fence.confirm(guard, dispatcher, legs)
  local options, now, is_late = dispatcher.options, guard.pools.host.now(), false
  local plan = assert(options.plan)
  for i = 1, #legs do
    local leg = legs[i]
    if leg.trusted_at and trust.is_late(leg.trusted_at, now) and has_table_on(plan, leg.source) then
      guard:look_again(dispatcher, leg.source)
      is_late = true
    end
  end
  if is_late then fence.check(guard.watch, plan, assert(options.started)) end
end

local function ddl_refusal(announced, rules, plan, text)
  for _, item in ipairs(plan.items) do
    -- A later table that is made meanwhile joins the resharding, but the rows of a dropped one would stay in the copy.
    local logical = plan.drops_tables and physical.owner(rules, item.schema, item.name) or item.table
    if reshard_store.lists(announced, logical) then return ('table "%s" is being resharded'):format(item.name) end
  end
  -- A view, a foreign key or a policy that refers to the table would go on referring to its old node.
  for word in text:lower():gmatch "[%w_$\128-\255]+" do
    for _, each in ipairs(announced.tables) do
      if each.name:lower() == word then return ('table "%s" is being resharded'):format(each.name) end
    end
  end
  -- The command has copied types, functions and the like to the new sources, which would miss a change of them.
  local function is_ours(each) return each.from == fingerprint.in_rules(rules, each) and each.from ~= each.to end
  if not plan.items[1] and any(announced.tables, is_ours) then return "the data sources are being resharded" end
end

---Raises 0A000 for DDL or TRUNCATE that a resharding would not carry over to the new nodes.
---@param watch moonshard.ReshardWatch
---@param plan moonshard.DdlPlan
---@param text string
function fence.check_ddl(watch, plan, text)
  if not watch.is_active then return end
  if watch.superseded_by then error(fence.failure(), 0) end
  -- LOCK, VACUUM and ANALYZE change neither rows nor definitions.
  if not (plan.changes_catalog or plan.runs_code or plan.writes and plan.table_locks.mode) then return end
  for _, announced in pairs(watch.announced_on) do
    local refusal = ddl_refusal(announced, watch.rules, plan, text)
    if refusal then
      errors.refuse("%s: run this statement when `moonshard reshard` has finished, or has been abandoned", refusal)
    end
  end
end

---Call when DDL or TRUNCATE has run, before it commits. It holds its tables' locks, so no switch can come any more, but
---one may have come while it waited for them.
---@param guard moonshard.RecordGuard
---@param dispatcher moonshard.Dispatcher
---@param plan moonshard.DdlPlan
---@param checked_at number when `check_ddl` let it pass
function fence.confirm_ddl(guard, dispatcher, plan, checked_at)
  local watch, now = guard.watch, guard.pools.host.now()
  for _, place in ipairs(plan.places) do
    if trust.is_late(guard.reviewed_at[place.source], now) then guard:look_again(dispatcher, place.source) end
  end
  local switch = switch_since(watch, checked_at)
  if not switch then return end
  for _, item in ipairs(plan.items) do
    if reshard_store.lists(switch, item.table) then error(fence.failure(), 0) end
  end
end

return fence
