-- Commits a transaction's branches.
local errors = require "moonshard.errors"
local fanout = require "moonshard.exec.fanout"

local commit = {}

---A connection that broke after a commit was sent leaves no way to tell whether it happened.
---@param failure any
---@return any failure
function commit.in_doubt(failure)
  if errors.is(failure) and failure.sqlstate:sub(1, 2) == "08" then
    failure.sqlstate = errors.sqlstate.outcome_unknown
    failure.message = failure.message .. "; the write may or may not have been committed"
  end
  return failure
end

local function commit_rest(pools, first, rest)
  local _, legs = fanout.run_on(pools.host, rest, "COMMIT")
  local committed, failures = { first.source }, {}
  for i, leg in ipairs(legs) do
    if rest[i].wrote and leg.failure then
      failures[#failures + 1] = ("%s (%s)"):format(leg.source, tostring(leg.failure))
    elseif rest[i].wrote then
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
  if branches[2] then
    -- What COMMIT would check is checked everywhere while all can still roll back.
    local failure = fanout.run_on(pools.host, branches, "SET CONSTRAINTS ALL IMMEDIATE")
    if failure then error(failure, 0) end
  end
  -- One writer goes alone, so that its failure still undoes everything.
  local rest, first = { unpack(branches) }, 1
  for i = #rest, 1, -1 do
    if rest[i].wrote then first = i end
  end
  local leader = table.remove(rest, first)
  local failure = fanout.run_on(pools.host, { leader }, "COMMIT")
  if failure then error(leader.wrote and commit.in_doubt(failure) or failure, 0) end
  commit_rest(pools, leader, rest)
end

return commit
