-- Control connections to several sources for one piece of work, outside the caller's transaction and settings.
-- They are borrowed from the pools where that cannot deadlock, and opened otherwise.
local control_connection = require "moonshard.pg.control_connection"
local deadlines = require "moonshard.pg.deadline"
local errors = require "moonshard.util.errors"

local control_pool = {}

local BRIEF_SECONDS = 3

---@class moonshard.ControlPool
---@field pools moonshard.Pools
---@field deadline? moonshard.Deadline the statement's
---@field private own? table<string, moonshard.ControlConnection> nil if it borrows from the pools
---@field private borrows_spare? boolean it borrows even so from a pool that has room
---@field private given table<string, moonshard.Connection>
local ControlPool = {}
ControlPool.__index = ControlPool

---@param pools moonshard.Pools
---@param deadline? moonshard.Deadline
---@param given? table<string, moonshard.Connection> connections to use, by source. Give it, even empty, if the caller
---holds any of the pools' connections: waiting for another could then be a deadlock, so new ones are opened instead.
---@return moonshard.ControlPool
function control_pool.new(pools, deadline, given)
  return setmetatable({ pools = pools, deadline = deadline, given = given or {}, own = given and {} }, ControlPool)
end

---For a caller that holds some of the pools' connections. It borrows where that needs no wait, and else opens one.
---@param pools moonshard.Pools
---@param deadline? moonshard.Deadline
---@return moonshard.ControlPool
function control_pool.for_holder(pools, deadline)
  return setmetatable({ pools = pools, deadline = deadline, given = {}, own = {}, borrows_spare = true }, ControlPool)
end

local function has_room(pool)
  return pool.in_use < pool.source.pool.size and pool.slots:waiting() == 0
end

local function released(pool, connection, ok, ...)
  connection:discard()
  connection.completed = connection.completed + 1
  pool:release(connection)
  if not ok then error((...), 0) end
  return ...
end

local function call(self, seconds, source, fn, ...)
  local pool, deadline = self.pools.named[source], deadlines.new(self.pools.host)
  deadline:set(seconds)
  if self.given[source] then return control_connection.borrow(self.given[source], self.deadline, fn, ...) end
  if self.own and (self.own[source] or not (self.borrows_spare and has_room(pool))) then
    self.own[source] = self.own[source] or control_connection.open(pool.source, pool.host, seconds)
    return control_connection.borrow(self.own[source].connection, deadline, fn, ...)
  end
  deadline.has_choice = seconds ~= nil
  local connection = pool:acquire(false, nil, deadline)
  return released(pool, connection, pcall(control_connection.borrow, connection, deadline, fn, ...))
end

---@param source string
---@param fn fun(control: moonshard.ControlConnection, ...: any): any
---@param ... any
---@return any
function ControlPool:on_source(source, fn, ...)
  return call(self, nil, source, fn, ...)
end

-- The caller has set no statement timeout, so it must not be told of one.
local function unless_silent(source, ok, ...)
  if ok then return ... end
  local failure = ...
  if errors.is(failure) and failure.sqlstate == errors.sqlstate.timeout and not failure.source then
    failure = errors.new(errors.sqlstate.connection_lost,
      ('data source "%s": the server did not answer within %d seconds'):format(source, BRIEF_SECONDS))
    failure.source = source
  end
  error(failure, 0)
end

---Like `on_source`, for a source that may be silent and that the statement may not need. It takes at most half of the
---statement's remaining time.
---@param source string
---@param fn fun(control: moonshard.ControlConnection, ...: any): any
---@param ... any
---@return any
function ControlPool:on_source_briefly(source, fn, ...)
  local now, limit = self.pools.host.now(), self.deadline and self.deadline.deadline
  if not (limit or self.given[source]) then
    return unless_silent(source, pcall(call, self, BRIEF_SECONDS, source, fn, ...))
  end
  return call(self, limit and math.min(math.max((limit - now) / 2, 0), BRIEF_SECONDS), source, fn, ...)
end

---@param source string
---@return boolean
function ControlPool:was_given(source)
  return self.given[source] ~= nil
end

local function closed(self, ok, ...)
  for _, each in pairs(self.own or {}) do each:close() end
  if not ok then error((...), 0) end
  return ...
end

---Calls a function, and then closes the connections that were opened for it.
---@param fn function
---@param ... any
---@return any
function ControlPool:run(fn, ...)
  return closed(self, pcall(fn, ...))
end

return control_pool
