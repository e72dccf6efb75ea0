-- Keeps one connection for one session, from one statement to the next. It stands in for the connection's pool, so the
-- session's statements and transactions take the connection and give it back as they would any other.
local errors = require "moonshard.util.errors"

local pin = {}

---@class moonshard.Pin
---@field pool moonshard.Pool
---@field stand_in moonshard.Pool
---@field connection moonshard.Connection
---@field in_use boolean a statement or a transaction has the connection
---@field may_have_changed? boolean its locks must be counted again
---@field holds_locks? boolean it did when they were last counted
local Pin = {}
Pin.__index = Pin

local function stand_in(self)
  local pool, methods = self.pool, {}
  function methods.acquire(_, for_stream, transaction, deadline)
    -- A stream would keep the connection from the statements in its loop.
    if for_stream or self.in_use then return pool:acquire(for_stream, transaction, deadline) end
    self:check_alive()
    local lease = self.connection.lease
    self.in_use, lease.transaction = true, transaction or lease.transaction
    return self.connection
  end
  function methods.release(_, connection)
    if connection ~= self.connection then return pool:release(connection) end
    self.in_use = false
    if connection.status ~= "idle" then connection:close() end
  end
  return setmetatable(methods, { __index = pool, __newindex = pool })
end

---@param pool moonshard.Pool
---@param thread? thread the only one that can close the session
---@param deadline moonshard.Deadline the session's
---@param branch? moonshard.Branch the open transaction's on that source, whose connection is then the one to keep
---@return moonshard.Pin
function pin.new(pool, thread, deadline, branch)
  local connection = branch and branch.connection or pool:acquire(false, { thread = thread, branches = {} }, deadline)
  local self = setmetatable({ pool = pool, connection = connection, in_use = branch ~= nil }, Pin)
  self.stand_in, pool.lent = stand_in(self), pool.lent + 1
  if branch then branch.pool = self.stand_in end
  return self
end

function Pin:check_alive()
  if not self.connection:is_closed() then return end
  errors.raise("connection_lost", 'data source "%s": the connection that held the session\'s advisory locks is lost, '
    .. "and so are they: close the session", self.pool.source.name)
end

---Gives the connection back to its pool, which resets it and so frees any locks. No transaction may have it.
function Pin:release()
  self.pool.lent = self.pool.lent - 1
  self.connection.needs_reset = self.connection.needs_reset or self.holds_locks or self.may_have_changed
  self.pool:release(self.connection)
end

return pin
