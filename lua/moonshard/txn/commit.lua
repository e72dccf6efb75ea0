-- Commits a transaction's branches: plainly if at most one wrote, else in two phases or, if so ruled, in turn.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local gate = require "moonshard.txn.gate"
local own_statements = require "moonshard.txn.own_statements"
local result = require "moonshard.pg.result"
local two_phase = require "moonshard.txn.two_phase"

local commit = {}

local HAS_WRITTEN = "SELECT pg_catalog.txid_current_if_assigned() IS NOT NULL"

local function mark_unknown(failure)
  failure.sqlstate = errors.sqlstate.outcome_unknown
  failure.message = failure.message .. "; the write may or may not have been committed"
  return failure
end

---A connection that broke after a commit was sent leaves no way to tell whether it happened.
---@param failure any
---@return any failure
function commit.in_doubt(failure)
  local is_lost = errors.is(failure) and (failure.abandoned or failure.sqlstate:sub(1, 2) == "08")
  return is_lost and mark_unknown(failure) or failure
end

-- `others` end in the same round trip, and their failures do not count.
local function commit_plainly(pools, branch, wrote, others)
  local failure
  if others then
    failure = select(2, fanout.run_on(pools.host, { branch, unpack(others) }, "COMMIT", true))[1].failure
  else
    branch.connection:queue("COMMIT")
    failure = select(2, fanout.exchange_one(branch.connection, 0))
  end
  if not failure then return end
  error(wrote and branch.connection:is_closed() and errors.is(failure) and mark_unknown(failure) or failure, 0)
end

-- Runs the deferred checks, as the user and while all can still roll back. Then the servers say who wrote:
-- an UPDATE may have matched nothing, and a SELECT may have called a function that writes.
local function check_and_sort(pools, branches)
  local legs, replies, writers, readers = {}, {}, {}, {}
  for i, branch in ipairs(branches) do
    own_statements.queue(branch.connection, two_phase.RUN_DEFERRED)
    own_statements.queue(branch.connection, HAS_WRITTEN)
    legs[i] = { source = branch.source, connection = branch.connection, places = { 0, i } }
  end
  local failure = fanout.exchange(pools.host, legs, replies)
  if failure then error(failure, 0) end
  for i, branch in ipairs(branches) do
    local has_written = result.first_column(cursor.buffered(replies[i]))[1] == "t"
    -- A shell table that misses its commit is repaired when it is next needed.
    table.insert(has_written and (branch.wrote or not branch.changed_shells) and writers or readers, branch)
  end
  return writers, readers
end

-- One writer goes alone, so that its failure still undoes everything.
local function commit_in_turn(pools, writers, readers)
  local first = table.remove(writers, 1)
  if first then commit_plainly(pools, first, true) end
  local count = #writers
  local last = writers[count] and writers[count].commits_last and table.remove(writers)
  local _, legs = fanout.run_on(pools.host, table.move(readers, 1, #readers, #writers + 1, writers), "COMMIT")
  if last then legs[count] = select(2, fanout.run_on(pools.host, { last }, "COMMIT"))[1] end
  local committed, failures = { first and first.source }, {}
  for i = 1, count do
    local leg = legs[i]
    if leg.failure then
      failures[#failures + 1] = ("%s (%s)"):format(leg.source, tostring(leg.failure))
    else
      committed[#committed + 1] = leg.source
    end
  end
  if failures[1] then
    errors.raise("outcome_unknown", "the transaction committed on %s, but its commit failed on %s",
      table.concat(committed, ", "), table.concat(failures, ", "))
  end
end

-- The next holder of an advisory lock must see all that the last one wrote, so the branch that has it ends last.
-- As the last of the writers it is not the decider. If it only read, it is taken off that list and returned.
local function put_lock_last(writers, readers)
  for i, branch in ipairs(writers) do
    if branch.commits_last then return table.insert(writers, (table.remove(writers, i))) end
  end
  for i, branch in ipairs(readers) do
    if branch.commits_last then return table.remove(readers, i) end
  end
end

---Raises unless every write is committed. Either way the caller then rolls back the connections that are
---still in a transaction, and releases them all: some may be closed.
---@param pools moonshard.Pools
---@param branches moonshard.Branch[] each with nothing queued or unread
function commit.run(pools, branches)
  if not branches[1] then return end
  if not branches[2] then return commit_plainly(pools, branches[1], branches[1].wrote) end
  if not pools.best_effort and two_phase.is_known_pair(branches) then
    return two_phase.commit(pools, branches, {}, true)
  end
  -- A unique value stays locked on its row's own branch, so the other locks on it need not outlast that.
  local used, lock_holders = {}, {}
  for _, branch in ipairs(branches) do table.insert(branch.only_locks and lock_holders or used, branch) end
  if #used == 1 then return commit_plainly(pools, used[1], used[1].wrote, lock_holders) end
  local writers, readers = check_and_sort(pools, branches)
  local last_reader = put_lock_last(writers, readers)
  if writers[2] and not pools.best_effort then
    -- A prepared transaction keeps its advisory locks, even if this host dies before the others have committed.
    writers[#writers + 1], last_reader = last_reader, nil
    two_phase.commit(pools, writers, readers)
  else
    for _, entry in ipairs(writers[2] and gate.entries(pools, writers) or {}) do gate.enter(pools, entry) end
    commit_in_turn(pools, writers, readers)
  end
  if last_reader then fanout.run_on(pools.host, { last_reader }, "COMMIT") end
end

return commit
