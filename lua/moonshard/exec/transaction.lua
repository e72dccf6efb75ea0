-- One transaction on each data source that a piece of work touches, ended together.
local commit = require "moonshard.exec.commit"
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
  fanout.run_on(self.pools.host, open, "ROLLBACK")
  for _, branch in ipairs(branches) do self.pools:of(branch.source):release(branch.connection) end
end

transaction.in_doubt = commit.in_doubt

local function commit_branches(self)
  self:check_usable()
  commit.run(self.pools, self.branches)
end

---Returns the connections, and raises unless every write is committed.
function Transaction:commit()
  local ok, failure = pcall(commit_branches, self)
  self:rollback()
  if not ok then error(failure, 0) end
end

return transaction
