-- Lends connections for reading and writing records, apart from the caller's transaction and settings.
local control_connection = require "moonshard.pg.control_connection"
local deadlines = require "moonshard.pg.deadline"

local visitor = {}

local CONTACT_SECONDS = 3

---@class moonshard.Visitor
---@field pools moonshard.Pools
---@field alarm? moonshard.Deadline the statement's
---@field private own? table<string, moonshard.ControlConnection> nil if it borrows from the pools
---@field private held table<string, moonshard.Connection>
local Visitor = {}
Visitor.__index = Visitor

---@param pools moonshard.Pools
---@param alarm? moonshard.Deadline
---@param held? table<string, moonshard.Connection> connections to use, by source. Give it, even empty, if the caller
---holds any of the pools' connections: waiting for another could then be a deadlock, so new ones are opened instead.
---@return moonshard.Visitor
function visitor.new(pools, alarm, held)
  return setmetatable({ pools = pools, alarm = alarm, held = held or {}, own = held and {} }, Visitor)
end

local function released(pool, connection, ok, ...)
  connection:discard()
  connection.completed = connection.completed + 1
  pool:release(connection)
  if not ok then error((...), 0) end
  return ...
end

local function visit(self, seconds, source, fn, ...)
  local pool, alarm = self.pools.named[source], deadlines.new(self.pools.host)
  alarm:set(seconds)
  if self.held[source] then return control_connection.borrow(self.held[source], self.alarm, fn, ...) end
  if self.own then
    self.own[source] = self.own[source] or control_connection.open(pool.source, pool.host, seconds)
    return control_connection.borrow(self.own[source].connection, alarm, fn, ...)
  end
  local connection = pool:acquire(false, nil, alarm)
  return released(pool, connection, pcall(control_connection.borrow, connection, alarm, fn, ...))
end

---@param source string
---@param fn fun(control: moonshard.ControlConnection, ...: any): any
---@param ... any
---@return any
function Visitor:visit(source, fn, ...)
  return visit(self, nil, source, fn, ...)
end

---Like `visit`, for a source that may be silent and that the statement may not need. It takes at most half of the
---statement's remaining time.
---@param source string
---@param fn fun(control: moonshard.ControlConnection, ...: any): any
---@param ... any
---@return any
function Visitor:contact(source, fn, ...)
  local now, limit = self.pools.host.now(), self.alarm and self.alarm.deadline
  local seconds = limit and math.max((limit - now) / 2, 0) or CONTACT_SECONDS
  return visit(self, math.min(seconds, CONTACT_SECONDS), source, fn, ...)
end

---@param source string
---@return boolean
function Visitor:holds(source)
  return self.held[source] ~= nil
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
function Visitor:run(fn, ...)
  return closed(self, pcall(fn, ...))
end

return visitor
