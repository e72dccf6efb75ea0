-- One transaction on each data source that a piece of work touches, ended together.
local errors = require "moonshard.errors"
local fanout = require "moonshard.exec.fanout"

local transaction = {}

---@class moonshard.Branch
---@field source string
---@field connection moonshard.Connection
---@field wrote boolean

---@class moonshard.Transaction
---@field pools moonshard.Pools
---@field branches moonshard.Branch[] in order of joining
---@field branch_on table<string, moonshard.Branch>
---@field failed boolean only a rollback can follow
local Transaction = {}
Transaction.__index = Transaction

---@param pools moonshard.Pools
---@return moonshard.Transaction
function transaction.new(pools)
  return setmetatable({ pools = pools, branches = {}, branch_on = {}, failed = false }, Transaction)
end

function Transaction:check_usable()
  if self.failed then
    errors.raise("aborted_transaction",
      "current transaction is aborted, commands ignored until end of transaction block")
  end
end

---Gives a leg its source's connection. On first use BEGIN goes ahead of it, in the same round trip.
---@param leg moonshard.Leg
---@param writes boolean
function Transaction:enlist(leg, writes)
  local branch = self.branch_on[leg.source]
  if not branch then
    branch = { source = leg.source, connection = self.pools:of(leg.source):acquire(), wrote = false }
    self.branch_on[leg.source] = branch
    table.insert(self.branches, branch)
    branch.connection:queue("BEGIN")
    table.insert(leg.places, 1, 0)
  end
  branch.wrote = branch.wrote or writes
  leg.connection = branch.connection
end

---@return any failure
---@return moonshard.Leg[] legs
local function run_on(self, branches, sql)
  local legs = {}
  for i, branch in ipairs(branches) do
    branch.connection:queue(sql)
    legs[i] = { source = branch.source, connection = branch.connection, places = { 0 } }
  end
  return fanout.exchange(self.pools.host, legs, {}), legs
end

---Rolls back what is still open and returns the connections. Never raises: closing also rolls back.
function Transaction:rollback()
  local branches, open = self.branches, {}
  self.branches, self.branch_on, self.failed = {}, {}, true
  for _, branch in ipairs(branches) do
    local connection = branch.connection
    connection:discard()
    if not connection:is_closed() and (connection.status == "open" or connection.status == "failed") then
      open[#open + 1] = branch
    end
  end
  run_on(self, open, "ROLLBACK")
  for _, branch in ipairs(branches) do self.pools:of(branch.source):release(branch.connection) end
end

---A connection that broke after a commit was sent leaves no way to tell whether it happened.
---@param failure any
---@return any failure
function transaction.in_doubt(failure)
  if errors.is(failure) and failure.sqlstate:sub(1, 2) == "08" then
    failure.sqlstate = errors.sqlstate.outcome_unknown
    failure.message = failure.message .. "; the write may or may not have been committed"
  end
  return failure
end

local function commit_rest(self, first, rest)
  local _, legs = run_on(self, rest, "COMMIT")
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

local function commit_branches(self)
  self:check_usable()
  local branches = self.branches
  if not branches[1] then return end
  if branches[2] then
    -- What COMMIT would check is checked everywhere while all can still roll back.
    local failure = run_on(self, branches, "SET CONSTRAINTS ALL IMMEDIATE")
    if failure then error(failure, 0) end
  end
  -- One writer goes alone, so that its failure still undoes everything.
  local rest, first = { unpack(branches) }, 1
  for i = #rest, 1, -1 do
    if rest[i].wrote then first = i end
  end
  local leader = table.remove(rest, first)
  local failure = run_on(self, { leader }, "COMMIT")
  if failure then error(leader.wrote and transaction.in_doubt(failure) or failure, 0) end
  commit_rest(self, leader, rest)
end

---Returns the connections, and raises unless every write is committed.
function Transaction:commit()
  local ok, failure = pcall(commit_branches, self)
  self:rollback()
  if not ok then error(failure, 0) end
end

return transaction
