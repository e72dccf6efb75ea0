-- One transaction on each data source that a piece of work touches, ended together.
local commit = require "moonshard.txn.commit"
local errors = require "moonshard.util.errors"
local fanout = require "moonshard.pg.fanout"
local isolation = require "moonshard.txn.isolation"
local replay_log = require "moonshard.txn.replay_log"
local reservation = require "moonshard.txn.reservation"

local transaction = {}

---@class moonshard.Branch
---@field source string
---@field pool moonshard.Pool
---@field connection moonshard.Connection
---@field wrote boolean
---@field changed_shells? boolean without two-phase commit at hand; unless it also `wrote`, it commits like a reader
---@field commits_last? boolean it may hold an advisory lock
---@field only_locks? boolean it has only locked and looked for unique values, so it has nothing to commit
---@field has_xid? boolean it is known to have changed a row, so the server need not be asked
---@field is_plain? boolean it has run only the points of session/point_in_block.lua, which call no code of the user's
---@field joined_at integer the length of the replay log when it joined
---@field done integer how much of the replay log it is known to have run
---@field queued integer how much more was queued, when its connection had completed `mark` statements
---@field mark integer
---@field limited? boolean it has been given a lock_timeout

---@class moonshard.Transaction
---@field pools moonshard.Pools
---@field branches moonshard.Branch[] in order of joining
---@field branch_on table<string, moonshard.Branch>
---@field failed boolean only a rollback can follow
---@field commands string[] the replay log
---@field modes? moonshard.Modes
---@field deadline? moonshard.Deadline
---@field is_users? boolean the user began it, so it lasts from one call to the next
---@field thread? thread the only one that can end it
---@field data_source? string the first on which it has used the user's tables
---@field reserved? table<string, moonshard.Branch> by source: begun for their snapshots, and not used yet
---@field before_query? fun() takes the snapshots, which LOCK TABLE has put off
---@field is_read? boolean it gives one read its snapshots, and nothing is lost if that starts again
---@field before_commit? fun(dispatcher: moonshard.Dispatcher) runs the checks that the engine has deferred
---@field deferred_keys? moonshard.KeyBatch[] what those check
---@field value_locks? integer how many values of unique keys it has locked
---@field time? string what `now()` gives
local Transaction = {}
Transaction.__index = Transaction

---@param pools moonshard.Pools
---@param settings moonshard.Settings
---@param modes moonshard.Modes?
---@return moonshard.Transaction
function transaction.new(pools, settings, modes)
  -- The nil fields are those that most transactions get. Naming them here saves the table from growing.
  return setmetatable({
    pools = pools, branches = { nil, nil }, branch_on = {}, failed = false, modes = modes,
    commands = replay_log.new(settings, modes), thread = coroutine.running(), deadline = nil, is_users = nil,
    data_source = nil,
  }, Transaction)
end

function Transaction:check_usable()
  if self.failed then
    errors.raise("aborted_transaction",
      "current transaction is aborted, commands ignored until end of transaction block")
  end
end

---@return boolean
function Transaction:keeps_snapshot()
  local level = isolation.level(self.pools, self.modes)
  return level == "repeatable read" or level == "serializable"
end

---@param source string
---@param pool moonshard.Pool
---@return moonshard.Branch branch with a connection, but not yet one of `branches`
function Transaction:open_branch(source, pool)
  -- A read's connections may pass to its stream, so they are taken as a stream's.
  local connection = pool:acquire(self.is_read, not self.is_read and self or nil, self.deadline)
  if self.is_users then pool.lent = pool.lent + 1 end
  return {
    source = source, pool = pool, connection = connection, wrote = false, done = 0, queued = 0, mark = 0, joined_at = 0,
    is_plain = nil,
  }
end

---@param self moonshard.Transaction
---@param source string one that has no branch yet
---@param pool moonshard.Pool
---@return moonshard.Branch branch to which nothing has been sent
local function join(self, source, pool)
  local branch = self.reserved and self.reserved[source]
  if branch then
    self.reserved[source] = nil
  elseif self.reserved and not self.is_read then
    errors.raise("serialization_failure", 'data source "%s" was not available when this transaction took its '
      .. "snapshot; run the transaction again", source)
  else
    branch = self:open_branch(source, pool)
  end
  self.branch_on[source], branch.joined_at = branch, #self.commands
  table.insert(self.branches, branch)
  return branch --[[@as moonshard.Branch]]
end

---@return integer queued
local function catch_up(self, branch, has_company, own_timeout, prepares)
  local connection = branch.connection
  if connection.reader then connection.reader:settle() end
  local queued, timeout = replay_log.catch_up(branch, self.commands, prepares), self.pools.lock_timeout
  if timeout == 0 or branch.limited or own_timeout or not (has_company or self.branches[2]) then return queued end
  replay_log.limit_waits(connection, timeout, self:keeps_snapshot())
  branch.limited = true
  return queued + 1
end

---Gives a leg its source's connection, and queues there what must come first, such as BEGIN.
---@param leg moonshard.Leg
---@param writes boolean
---@param own_timeout? string the user's `lock_timeout`
---@return integer queued
function Transaction:enlist(leg, writes, own_timeout)
  local branch = self.branch_on[leg.branch or leg.source] or join(self, leg.source, leg.pool)
  branch.wrote, branch.is_plain, leg.connection = branch.wrote or writes, nil, branch.connection
  if branch.only_locks then branch.only_locks = nil end
  return catch_up(self, branch, leg.has_company, own_timeout)
end

Transaction.join = join

---Like `enlist`, for a point on a branch that has joined.
---@param branch moonshard.Branch
---@param writes boolean
---@param own_timeout? string
---@return integer queued
function Transaction:enlist_point(branch, writes, own_timeout)
  branch.wrote = branch.wrote or writes
  if branch.only_locks then branch.only_locks = nil end
  return catch_up(self, branch, false, own_timeout, true)
end

---Logs a command that every branch has just run, such as SET LOCAL, so that branches which join later replay it.
---@param command string
function Transaction:record(command)
  table.insert(self.commands, command)
  for _, branch in ipairs(self.branches) do
    branch.done, branch.queued, branch.limited = #self.commands, 0, nil
  end
end

---@return integer position names the savepoint
function Transaction:savepoint()
  local position = #self.commands + 1
  self.commands[position] = replay_log.savepoint(position)
  return position
end

---@param position integer
function Transaction:release(position)
  self.commands[#self.commands + 1] = replay_log.release(position)
end

---Takes back the release of a savepoint, if that is the last command and has gone to no source yet.
---@param position integer
---@return boolean is_open
function Transaction:reopen(position)
  local last = #self.commands
  if self.commands[last] ~= replay_log.release(position) then return false end
  for _, branch in ipairs(self.branches) do
    if branch.done + branch.queued >= last then return false end
  end
  self.commands[last] = nil
  return true
end

local function give_back(self, branches)
  local open
  for _, branch in ipairs(branches) do
    local connection = branch.connection
    connection:discard()
    if not connection:is_closed() and (connection.status == "open" or connection.status == "failed") then
      open = open or {}
      open[#open + 1] = branch
    end
  end
  if open then fanout.run_on(self.pools.host, open, "ROLLBACK") end
  for _, branch in ipairs(branches) do
    local pool = branch.pool
    if self.is_users then pool.lent = pool.lent - 1 end
    pool:release(branch.connection)
  end
end

function Transaction:drop_reserved()
  local branches = {}
  for _, branch in pairs(self.reserved or {}) do branches[#branches + 1] = branch end
  self.reserved = nil
  if branches[1] then give_back(self, branches) end
end

---Takes the snapshots of a REPEATABLE READ transaction. After that no other source can join it.
---@param wanted moonshard.Wanted[]
function Transaction:reserve(wanted)
  self.failed, self.before_query = true, nil
  reservation.take(self, wanted)
  self.failed = false
end

---Call, while `before_query` is set, with SQL that is about to run.
---@param sql string
function Transaction:expect(sql)
  if sql:find "^%s*SELECT" or sql:find "^%s*WITH" then self.before_query() end
end

---Lets go of branches that have changed nothing. They replay the log when they join again.
function Transaction:restart()
  local branches = self.branches
  self.branches, self.branch_on = {}, {}
  give_back(self, branches)
end

---Undoes a failure of the first statement on a source, by rolling that branch back. It may then join again.
---@param source string
function Transaction:undo_branch(source)
  local branch = self.branch_on[source]
  if branch then
    self:disown(branch.connection)
    give_back(self, { branch })
  end
  self.failed = false
end

---Leaves a branch's connection, with its transaction open, to someone else.
---@param connection moonshard.Connection
function Transaction:disown(connection)
  for i, branch in ipairs(self.branches) do
    if branch.connection == connection then
      self.branch_on[branch.source] = nil
      table.remove(self.branches, i)
      return
    end
  end
end

---Undoes what followed a savepoint, a failure included.
---@param position integer
function Transaction:rollback_to(position)
  local kept, dropped, undone = {}, {}, {}
  for _, branch in ipairs(self.branches) do
    local connection = branch.connection
    if connection.reader then pcall(connection.reader.settle, connection.reader) end
    connection:discard()
    local has_savepoint = replay_log.progress(branch) >= position
    if not connection:is_closed() and (has_savepoint or connection.status == "open") then
      table.insert(kept, branch)
      if has_savepoint then table.insert(undone, branch) end
    elseif branch.joined_at >= position then
      table.insert(dropped, branch)
    else
      errors.raise("connection_lost", 'data source "%s": its part of the transaction is lost', branch.source)
    end
  end
  self.branches = kept
  for _, branch in ipairs(dropped) do self.branch_on[branch.source] = nil end
  give_back(self, dropped)
  local failure = fanout.run_on(self.pools.host, undone, "ROLLBACK TO moonshard_" .. position)
  if failure then error(failure, 0) end
  for _, branch in ipairs(kept) do
    branch.done, branch.joined_at = math.min(branch.done, position), math.min(branch.joined_at, position)
    branch.limited = nil
  end
  for i = #self.commands, position + 1, -1 do self.commands[i] = nil end
  self.failed = false
end

---Rolls back what is still open and returns the connections. Never raises: closing also rolls back.
function Transaction:rollback()
  local branches = self.branches
  if self.reserved then
    for _, branch in pairs(self.reserved) do branches[#branches + 1] = branch end
    self.reserved = nil
  end
  self.branches, self.branch_on, self.failed = {}, {}, true
  give_back(self, branches)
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
