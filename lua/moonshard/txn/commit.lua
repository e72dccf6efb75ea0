-- Commits a transaction's branches: plainly if at most one wrote, else in two phases or, if so ruled, in turn.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local result = require "moonshard.pg.result"
local two_phase = require "moonshard.txn.two_phase"

local commit = {}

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

local function commit_plainly(pools, branch, wrote)
  local failure = fanout.run_on(pools.host, { branch }, "COMMIT", true)
  if not failure then return end
  error(wrote and branch.connection:is_closed() and errors.is(failure) and mark_unknown(failure) or failure, 0)
end

-- Runs the deferred checks, as the user and while all can still roll back. Then the servers say who wrote:
-- an UPDATE may have matched nothing, and a SELECT may have called a function that writes.
local function check_and_sort(pools, branches)
  local legs, replies, writers, readers = {}, {}, {}, {}
  for i, branch in ipairs(branches) do
    branch.connection:queue("SET CONSTRAINTS ALL IMMEDIATE")
    branch.connection:queue("SELECT pg_catalog.txid_current_if_assigned() IS NOT NULL")
    legs[i] = { source = branch.source, connection = branch.connection, places = { 0, i } }
  end
  local failure = fanout.exchange(pools.host, legs, replies)
  if failure then error(failure, 0) end
  for i, branch in ipairs(branches) do
    table.insert(result.raw(cursor.buffered(replies[i])).rows[1][1] == "t" and writers or readers, branch)
  end
  return writers, readers
end

-- One writer goes alone, so that its failure still undoes everything.
local function commit_in_turn(pools, writers, readers)
  local first = table.remove(writers, 1)
  if first then commit_plainly(pools, first, true) end
  local count = #writers
  local _, legs = fanout.run_on(pools.host, table.move(readers, 1, #readers, count + 1, writers), "COMMIT")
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

---Raises unless every write is committed. Either way the caller then rolls back the connections that are
---still in a transaction, and releases them all: some may be closed.
---@param pools moonshard.Pools
---@param branches moonshard.Branch[] each with nothing queued or unread
function commit.run(pools, branches)
  if not branches[1] then return end
  if not branches[2] then return commit_plainly(pools, branches[1], branches[1].wrote) end
  local writers, readers = check_and_sort(pools, branches)
  if writers[2] and not pools.best_effort then return two_phase.commit(pools, writers, readers) end
  commit_in_turn(pools, writers, readers)
end

return commit
