-- The connections to one data source: at most `size`, with a queue of those who wait for one.
local connections = require "moonshard.pg.connection"
local errors = require "moonshard.errors"

local pool = {}

local FIRST_PAUSE = 0.05

---@class moonshard.Pool
---@field source moonshard.Source
---@field host moonshard.Host
---@field slots moonshard.Semaphore one for each connection that may be in use
---@field idle moonshard.Connection[] the most recently used last
---@field streaming integer the connections that streams hold or wait for
---@field lent integer the connections that users' transactions hold
---@field reclaim? fun() releases those of abandoned streams and sessions
---@field closed boolean
---@field retired? boolean it keeps no idle connection
---@field in_use integer
local Pool = {}
Pool.__index = Pool

---@param source moonshard.Source
---@param host moonshard.Host
---@param reclaim? fun()
---@return moonshard.Pool
function pool.new(source, host, reclaim)
  local slots = host.semaphore(source.pool.size)
  return setmetatable({
    source = source, host = host, slots = slots, idle = {}, streaming = 0, lent = 0, reclaim = reclaim, closed = false,
    in_use = 0,
  }, Pool)
end

-- A limit of 0 is none.
local function has_expired(limits, connection, now)
  return limits.idle_timeout > 0 and now - connection.parked_at >= limits.idle_timeout
    or limits.lifetime > 0 and now - connection.opened_at >= limits.lifetime
end

local function close_parked(connection)
  connection:resume()
  connection:close()
end

local function reuse_or_open(self)
  if self.closed then errors.raise("wrong_state", 'data source "%s": the engine is closed', self.source.name) end
  local idle, limits, now = self.idle, self.source.pool, self.host.now()
  -- Only the top of the stack is reused, so the bottom must be expired from here.
  while idle[1] and has_expired(limits, idle[1], now) do close_parked(table.remove(idle, 1)) end
  while idle[1] do
    local connection = table.remove(idle)
    if connection:resume() and not has_expired(limits, connection, now) then return connection end
    connection:close()
  end
  return connections.open(self.source, self.host)
end

-- An abandoned stream or session releases nothing by itself, so a waiter looks for those, ever less often.
local function wait_for_slot(self, patience, own_claim)
  local pause = 0
  while self.streaming + self.lent > own_claim and pause < patience do
    if self.slots:wait(pause) then return true end
    if pause > 0 then collectgarbage() end
    self.reclaim()
    patience, pause = patience - pause, math.max(FIRST_PAUSE, 2 * pause)
  end
  return self.slots:wait(patience)
end

---Waits for up to `connect_timeout`. Every connection taken must be released.
---@param for_stream? boolean
---@return moonshard.Connection
function Pool:acquire(for_stream)
  local limits, claim = self.source.pool, for_stream and 1 or 0
  self.streaming = self.streaming + claim
  if not wait_for_slot(self, limits.connect_timeout, claim) then
    self.streaming = self.streaming - claim
    errors.raise("pool_exhausted", 'data source "%s": all %d connections are in use', self.source.name, limits.size)
  end
  local ok, outcome = pcall(reuse_or_open, self)
  if ok then
    self.in_use = self.in_use + 1
    return outcome
  end
  self.streaming = self.streaming - claim
  self.slots:post()
  error(outcome, 0)
end

---Keeps the connection if it is idle, and closes it otherwise.
---@param connection moonshard.Connection
---@param from_stream? boolean
function Pool:release(connection, from_stream)
  if from_stream then self.streaming = self.streaming - 1 end
  self.in_use = self.in_use - 1
  if not (self.closed or self.retired) and connection:park() then
    connection.parked_at = self.host.now()
    self.idle[#self.idle + 1] = connection
  else
    connection:close()
  end
  self.slots:post()
end

---Closes the idle connections now, and the others when they are released.
function Pool:retire()
  self.retired = true
  while self.idle[1] do close_parked(table.remove(self.idle)) end
end

---Like `retire`, and nothing more can be acquired.
function Pool:close()
  self.closed = true
  self:retire()
end

return pool
