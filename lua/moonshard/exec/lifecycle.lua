-- The dispatcher's methods that begin and end its transaction, and that let go of what a session still holds.
local stream = require "moonshard.exec.stream"
local transaction = require "moonshard.txn.transaction"

---@class moonshard.Lifecycle
local Lifecycle = {}

---Frees what others have abandoned, and raises if the transaction or the pinned connection is of no more use.
---@param self moonshard.Dispatcher
function Lifecycle.begin_statement(self)
  if self.pools.abandoned[1] then self.pools:reclaim() end
  if self.pools.streams[1] then stream.reclaim(self.pools, self) end
  if self.transaction then self.transaction:check_usable() end
  if self.pin then self.pin:check_alive() end
end

local function leave_nested(current, ok, ...)
  if ok then return ... end
  current.failed = true
  error((...), 0)
end

---@return any failure of a fetch that was still in flight
local function end_streams(self, current)
  if self.pools.streams[1] then stream.close_all(self, "their transaction has ended", current) end
  local first_failure
  for _, branch in ipairs(current.branches) do
    local reader = branch.connection.reader
    if reader then first_failure = first_failure or select(2, pcall(reader.settle, reader)) end
  end
  return first_failure
end

---@param self moonshard.Dispatcher
---@param modes moonshard.Modes?
---@return moonshard.Transaction
function Lifecycle.begin(self, modes)
  self.transaction = transaction.new(self.pools, self.settings, modes)
  self.latest, self.transaction.deadline = self.transaction, self.deadline
  return self.transaction
end

---@param self moonshard.Dispatcher
function Lifecycle.commit(self)
  local current = assert(self.transaction)
  local failure = current.before_commit and select(2, pcall(current.before_commit, self))
  self.transaction = nil
  failure = end_streams(self, current) or failure
  if not failure then return current:commit() end
  current:rollback()
  error(failure, 0)
end

---@param self moonshard.Dispatcher
function Lifecycle.rollback(self)
  local current = self.transaction
  if not current then return end
  self.transaction = nil
  end_streams(self, current)
  current:rollback()
end

local function leave_outermost(self, current, ok, ...)
  if not ok then
    self:rollback()
    error((...), 0)
  end
  local lookups = self.options.lookups
  if lookups and lookups.is_incomplete then
    self:rollback()
    lookups:check_complete()
  end
  -- It has failed if the session was closed meanwhile.
  if self.transaction then self:commit() else current:check_usable() end
  return ...
end

---Calls `fn` with one transaction on each source that it uses: committed when it returns, rolled back
---when it raises. A nested call joins the outer one, and its failure dooms that too.
---@param self moonshard.Dispatcher
---@param fn function
---@param ... any
---@return any ... what `fn` returns
function Lifecycle.atomically(self, fn, ...)
  local current = self.transaction
  if current then return leave_nested(current, pcall(fn, ...)) end
  return Lifecycle.in_transaction(self, self.settings.modes, fn, ...)
end

---Like `atomically`, outside any transaction and with modes of its own.
---@param self moonshard.Dispatcher
---@param modes moonshard.Modes?
---@param fn function
---@param ... any
---@return any ... what `fn` returns
function Lifecycle.in_transaction(self, modes, fn, ...)
  local current = self:begin(modes)
  return leave_outermost(self, current, pcall(fn, ...))
end

local function leave_read(self, current, ok, answer)
  if ok and self.transaction then stream.take_over(self, current) end
  self:rollback()
  if not ok then error(answer, 0) end
  return answer
end

---Like `atomically`, for a read outside any transaction. A stream that it returns goes on under the same snapshots.
---@param self moonshard.Dispatcher
---@param modes moonshard.Modes
---@param fn function
---@param ... any
---@return any answer the first value that `fn` returns
function Lifecycle.in_read_transaction(self, modes, fn, ...)
  self:begin_statement()
  local current = self:begin(modes)
  current.is_read = true
  return leave_read(self, current, pcall(fn, ...))
end

---Frees the session's advisory locks. No transaction may be open.
---@param self moonshard.Dispatcher
function Lifecycle.unpin(self)
  local pinned = self.pin
  self.pin = nil
  if pinned then pinned:release() end
end

---Ends the streams, rolls back a transaction that is still open, and frees advisory locks.
---@param self moonshard.Dispatcher
function Lifecycle.close(self)
  if self.pools.streams[1] then stream.close_all(self, "their session was closed") end
  self:rollback()
  self:unpin()
end

---Hangs up on an open transaction and a pin without waiting or touching a pool, as a finalizer must.
---@param self moonshard.Dispatcher
function Lifecycle.sever(self)
  local current = self.transaction
  if not (current or self.pin) then return end
  for _, branch in ipairs(current and current.branches or {}) do branch.connection.channel:close() end
  for _, branch in pairs(current and current.reserved or {}) do branch.connection.channel:close() end
  if self.pin then self.pin.connection.channel:close() end
  table.insert(self.pools.abandoned, self)
end

return Lifecycle
