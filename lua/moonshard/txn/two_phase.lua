-- Commits several writers as one. The first is the decider: its COMMIT, with the decision row, is the commit point.
local control_connection = require "moonshard.pg.control_connection"
local cursor = require "moonshard.pg.cursor"
local decisions = require "moonshard.txn.decisions"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local gate = require "moonshard.txn.gate"
local new_table = require "table.new"
local own_statements = require "moonshard.txn.own_statements"
local random = require "moonshard.ffi.random"
local result = require "moonshard.pg.result"

local two_phase = {}

two_phase.RUN_DEFERRED = "SET CONSTRAINTS ALL IMMEDIATE"

local MAKE_DURABLE = "CASE WHEN pg_catalog.current_setting('synchronous_commit') OPERATOR(pg_catalog.<>) "
  .. "'remote_apply' THEN pg_catalog.set_config('synchronous_commit', 'on', true) END"
-- Undoes the user's SET ROLE and the like before PREPARE. Only the role that prepared a transaction can end it, and
-- recovery connects as the role that logged in.
local TAKE_OVER = {
  "SET LOCAL SESSION AUTHORIZATION DEFAULT",
  "SET LOCAL role TO DEFAULT",
  "SET LOCAL search_path = pg_catalog, pg_temp",
  "SELECT " .. MAKE_DURABLE,
}
-- A plain branch still has the role that logged in, and neither the decision nor PREPARE needs a search path.
local TAKE_OVER_PLAIN, NOTHING = { "SELECT " .. MAKE_DURABLE }, {}

-- A connection stays with one database, and max_prepared_transactions changes only at a restart.
---@type table<moonshard.Connection, moonshard.CommitFacts>
local facts_of = setmetatable({}, { __mode = "k" })

---@class moonshard.CommitAttempt
---@field id string
---@field started number
---@field pools moonshard.Pools
---@field decider moonshard.Branch
---@field others moonshard.Branch[] the writers that are prepared
---@field gids string[] theirs
---@field identity? string the decider's

---@return any[]
local function first_row(reply)
  return result.raw(cursor.buffered(reply)).rows[1]
end

-- In a failed transaction, PREPARE and COMMIT succeed with the tag ROLLBACK.
local function rolled_back(source)
  return errors.new(errors.sqlstate.aborted_transaction,
    ('data source "%s": the transaction had failed, and was rolled back'):format(source))
end

---A leg that runs one statement, whose reply goes to `place`. Only those that come before the decision can time out.
local function leg_for(branch, place, sql, params)
  -- The one statement with parameters, the decision's INSERT, has the same text every time.
  if params then own_statements.queue(branch.connection, sql, params) else branch.connection:queue(sql) end
  return { source = branch.source, connection = branch.connection, places = { place }, shielded = true }
end

---@param entry? moonshard.GateEntry is entered first
---@param runs_deferred? boolean the deferred checks come even before that
local function leg_taking_over(branch, place, sql, params, entry, runs_deferred)
  local is_plain = branch.is_plain and sql ~= decisions.FACTS
  local commands = not is_plain and TAKE_OVER or entry and NOTHING or TAKE_OVER_PLAIN
  if runs_deferred then own_statements.queue(branch.connection, two_phase.RUN_DEFERRED) end
  local queued = (runs_deferred and 1 or 0) + #commands
  if entry then queued = queued + gate.queue_entry(entry, is_plain and MAKE_DURABLE or nil) end
  for i = 1, #commands do own_statements.queue(branch.connection, commands[i]) end
  local leg = leg_for(branch, place, sql, params)
  leg.shielded, leg.places = false, new_table(queued + 1, 0)
  for i = 1, queued do leg.places[i] = 0 end
  leg.places[queued + 1] = place
  return leg
end

-- PgBouncer lends an idle server to others. If they all wait for the prepared branch's locks, none is left to end it.
local function pin_server(leg)
  leg.connection:queue("BEGIN")
  table.insert(leg.places, 0)
end

local function leg_ending(branch, gid, commits)
  local is_pinned = branch.connection.status ~= "idle"
  if is_pinned then branch.connection:queue("ROLLBACK") end
  local leg = leg_for(branch, 0, control_connection.ending(gid, commits))
  if is_pinned then table.insert(leg.places, 0) end
  return leg
end

local function on_fresh_connection(pools, branch, fn, ...)
  return control_connection.run(pools:of(branch.source).source, pools.host, fn, ...)
end

local function learn_facts(pools, writers)
  local legs, replies = {}, {}
  for _, branch in ipairs(writers) do
    if not facts_of[branch.connection] then
      legs[#legs + 1] = leg_taking_over(branch, #legs + 1, decisions.FACTS)
    end
  end
  local failure = fanout.exchange(pools.host, legs, replies)
  if failure then error(failure, 0) end
  for i, leg in ipairs(legs) do facts_of[leg.connection] = decisions.facts(first_row(replies[i])) end
  for _, branch in ipairs(writers) do
    if not facts_of[branch.connection].can_prepare then
      errors.raise("wrong_state", 'data source "%s": max_prepared_transactions is 0, so a write to several data '
        .. "sources cannot commit atomically; raise that setting, or accept a best-effort commit with "
        .. "`transaction: {defaultType: LOCAL}` in the rules", branch.source)
    end
  end
end

local function create_decisions(pools, decider)
  facts_of[decider.connection] = on_fresh_connection(pools, decider, decisions.create)
  -- If the schema was dropped, the gates have probably gone too.
  for _, pool in pairs(pools.named) do gate.forget(pool) end
end

---@param attempt moonshard.CommitAttempt
---@param entry? moonshard.GateEntry the decider's
---@param runs_deferred? boolean
local function insert_decision(attempt, entry, runs_deferred)
  local pools, decider, participants, replies = attempt.pools, attempt.decider, {}, {}
  local facts = facts_of[decider.connection]
  for i, branch in ipairs(attempt.others) do
    participants[i] = decisions.participant(facts_of[branch.connection], branch.source)
  end
  local leg = leg_taking_over(decider, 1, facts.sql.insert, { attempt.id, participants }, entry, runs_deferred)
  local completed = decider.connection.completed
  local failure = fanout.exchange(pools.host, { leg }, replies)
  -- A deferred check that fails says nothing about our tables.
  if failure and runs_deferred and decider.connection.completed == completed then error(failure, 0) end
  if failure then
    facts_of[decider.connection] = nil
    gate.forget(decider.pool)
    error(decisions.explain(failure, decider.source, facts), 0)
  end
  attempt.identity = decisions.identity(facts, first_row(replies[1])[1])
end

local function end_prepared(fresh, gid, commits)
  return fresh:finish(gid, commits)
end

---Ends the prepared branches, and commits the readers alongside. What cannot be ended is left to recovery.
---@param attempt moonshard.CommitAttempt
---@return boolean ended_any
---@return string[] left the sources whose branches may still be prepared
local function finish(attempt, commits, readers)
  local pools, legs, leg_of = attempt.pools, {}, {}
  for i, branch in ipairs(attempt.others) do
    if attempt.gids[i] and not branch.connection:is_closed() and not branch.commits_last then
      leg_of[i] = leg_ending(branch, attempt.gids[i], commits)
      legs[#legs + 1] = leg_of[i]
    end
  end
  for _, branch in ipairs(readers or {}) do legs[#legs + 1] = leg_for(branch, 0, "COMMIT") end
  fanout.exchange(pools.host, legs, {})
  local ended_any, left = false, {}
  for i, branch in ipairs(attempt.others) do
    -- Its advisory lock must stay until the next holder can see the whole commit.
    local must_wait = commits and branch.commits_last and left[1] ~= nil
    if attempt.gids[i] and not branch.connection:is_closed() and branch.commits_last and not must_wait then
      leg_of[i] = leg_ending(branch, attempt.gids[i], commits)
      fanout.exchange(pools.host, { leg_of[i] }, {})
    end
    local gid, ended = attempt.gids[i], leg_of[i] ~= nil and not leg_of[i].failure
    if gid and not ended then
      local is_gone, was_there = false, false
      if not must_wait then
        is_gone, was_there = pcall(on_fresh_connection, pools, branch, end_prepared, gid, commits)
      end
      ended = is_gone and was_there
      if not is_gone then left[#left + 1] = branch.source end
      -- Even a gid that is not there may come: its PREPARE can outlive the connection.
      if not ended then pools.recovery:hasten() end
    end
    ended_any = ended_any or ended
  end
  return ended_any, left
end

---@param attempt moonshard.CommitAttempt
---@param entry? moonshard.GateEntry the last, if it is still to be entered
---@param runs_deferred? boolean
local function prepare_others(attempt, entry, runs_deferred)
  local legs, replies, gids = {}, {}, attempt.gids
  for i, branch in ipairs(attempt.others) do
    gids[i] = decisions.gid(attempt.id, i, attempt.identity, attempt.decider.source)
    legs[i] = leg_taking_over(branch, i, ("PREPARE TRANSACTION '%s'"):format(gids[i]), nil,
      entry and entry.branch == branch and entry or nil, runs_deferred)
    if branch.connection.source.pgbouncer then pin_server(legs[i]) end
  end
  local failure = fanout.exchange(attempt.pools.host, legs, replies)
  for i, leg in ipairs(legs) do
    if not (replies[i] and replies[i].tag == "PREPARE TRANSACTION") then
      failure = failure or rolled_back(leg.source)
      if not leg.connection:is_closed() then gids[i] = nil end
    end
    -- A cancel ends the wait for a synchronous standby with success, and a failover could then lose that branch.
    local deadline = leg.connection.channel.user_deadline
    failure = failure or deadline and deadline.reason and deadline:failure()
  end
  if not failure then return end
  if entry then gate.forget(entry.branch.pool) end
  finish(attempt, false)
  error(failure, 0)
end

-- The gates are entered in their order. The decider's goes with its decision row, and the last one with its PREPARE.
local function enter_and_prepare(attempt, writers)
  local entries, last = gate.entries(attempt.pools, writers), nil
  for i, entry in ipairs(entries) do
    if entry.branch == attempt.decider then
      insert_decision(attempt, entry)
    elseif entries[i + 1] then
      gate.enter(attempt.pools, entry)
    else
      last = entry
    end
  end
  if not attempt.identity then insert_decision(attempt) end
  prepare_others(attempt, last)
end

-- The same for two writers whose deferred checks have yet to run, in three round trips. Those checks may wait for a
-- user's lock, so none runs while a gate is held on the other source. Which gate comes first decides the steps:
--
--   the other's:     decider: checks, decision row  |  other: checks, gate, PREPARE          |  decider: gate
--   the decider's:   other: checks                  |  decider: checks, gate, decision row   |  other: gate, PREPARE
--
-- Either way the decision row precedes the PREPARE, as recovery needs, and both gates are held before the decider's
-- COMMIT. A crash before that rolls the decider back, and recovery then rolls back the prepared branch.
local function check_and_prepare(attempt, writers)
  local pools, decider, other = attempt.pools, attempt.decider, attempt.others[1]
  local first, second = unpack(gate.entries(pools, writers))
  if first and second and first.branch == other then
    insert_decision(attempt, nil, true)
    prepare_others(attempt, first, true)
    local has_entered, failure = pcall(gate.enter, pools, second)
    if has_entered then return end
    finish(attempt, false)
    error(failure, 0)
  end
  own_statements.queue(other.connection, two_phase.RUN_DEFERRED)
  local _, failure = fanout.exchange_one(other.connection, 0)
  if failure then error(failure, 0) end
  insert_decision(attempt, first and first.branch == decider and first or nil, true)
  prepare_others(attempt, second or first and first.branch == other and first or nil)
end

local function ask_decider(fresh, attempt)
  local facts = decisions.read_facts(fresh)
  if facts.identity ~= attempt.identity then
    errors.raise("wrong_state", 'data source "%s" is now another database', fresh.source.name)
  end
  return decisions.is_committed(fresh, facts, attempt.id)
end

---Returns only if the commit point was passed.
---@param attempt moonshard.CommitAttempt
local function commit_decider(attempt)
  local pools, decider, replies = attempt.pools, attempt.decider, {}
  local failure = fanout.exchange(pools.host, { leg_for(decider, 1, "COMMIT") }, replies)
  if replies[1] and replies[1].tag == "COMMIT" then return end
  if not decider.connection:is_closed() then
    finish(attempt, false)
    error(failure or rolled_back(decider.source), 0)
  end
  local asked, committed = pcall(on_fresh_connection, pools, decider, ask_decider, attempt)
  if asked and committed then return end
  -- The row is also missing once recovery has committed every branch and cleaned up. A branch that was still
  -- prepared rules that out.
  if asked and finish(attempt, false) then error(failure, 0) end
  pools.recovery:hasten()
  errors.raise("outcome_unknown", "%s; the write may or may not have been committed, and recovery will make "
    .. "every data source agree", tostring(failure))
end

---Whether the branches are two that are known to have written, on connections that have committed this way before.
---Then `commit` can run their deferred checks in its own round trips.
---@param branches moonshard.Branch[]
---@return boolean
function two_phase.is_known_pair(branches)
  if #branches ~= 2 then return false end
  for _, branch in ipairs(branches) do
    if not (branch.has_xid and facts_of[branch.connection]) or branch.commits_last then return false end
  end
  return facts_of[branches[1].connection].identity ~= nil
end

---Returns if the transaction is committed and visible everywhere. Any failure but 08007 means that it is not
---committed, and never will be.
---@param pools moonshard.Pools
---@param writers moonshard.Branch[] two or more, with no deferred trigger left to run unless `runs_deferred`
---@param readers moonshard.Branch[]
---@param runs_deferred? boolean only if `is_known_pair`
function two_phase.commit(pools, writers, readers, runs_deferred)
  learn_facts(pools, writers)
  ---@type moonshard.CommitAttempt
  local attempt = {
    id = random.uuid(7, true), started = pools.host.now(), pools = pools,
    decider = writers[1], others = table.move(writers, 2, #writers, 1, {}), gids = {},
  }
  pools.recovery.attempts[attempt.id] = attempt
  if not facts_of[writers[1].connection].identity then create_decisions(pools, writers[1]) end
  if runs_deferred then check_and_prepare(attempt, writers) else enter_and_prepare(attempt, writers) end
  commit_decider(attempt)
  local _, left = finish(attempt, true, readers)
  pools.recovery.attempts[attempt.id] = nil
  -- A point read passes no gate. After a plain success, it could miss a write that its caller knows to be done.
  if left[1] then
    errors.raise("outcome_unknown", 'the transaction is committed, but may not be visible on data source "%s" until '
      .. "recovery has finished it: do not run it again", table.concat(left, '" and "'))
  end
end

return two_phase
