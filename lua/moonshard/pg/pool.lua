-- The connections to one data source: at most `size`, with a queue of those who wait for one.
local connections = require "moonshard.pg.connection"
local errors = require "moonshard.util.errors"
local orphans = require "moonshard.pg.orphans"
local slots = require "moonshard.pg.slots"
local watchdog = require "moonshard.pg.watchdog"

local pool = {}

local FIRST_PAUSE = 0.05

---A slot in use. nginx can stop its user at any wait without running any more of it, so the pool keeps
---all that it needs to take the slot back.
---@class moonshard.Lease
---@field place? integer in `leases`; nil once it has ended
---@field socket? moonshard.Socket
---@field connection? moonshard.Connection
---@field thread? thread the only one that can release it
---@field deadline? moonshard.Deadline its user's
---@field for_stream? boolean
---@field transaction? table holds it
---@field is_exempt? boolean it has given its slot back early

---@class moonshard.PoolEvents
---@field reclaim fun() releases the connections of abandoned streams and sessions
---@field interrupted fun() a transaction's user was stopped, perhaps in its commit
---@field connect? fun(source: moonshard.Source, lease: moonshard.Lease): moonshard.Connection opens a connection
---@field opened? fun(connection: moonshard.Connection) sees a new connection before its first use, and may raise
---@field slow? fun(connection: moonshard.Connection) its server has said nothing for another second. It must not wait.
---@field stalled? fun(is_new: boolean) a session waits for a pool whose users may all be waiting for its locks
---@field watchdog? moonshard.Watchdog made by the first of the pools that share these events

---@class moonshard.Pool
---@field source moonshard.Source
---@field host moonshard.Host
---@field slots moonshard.Slots one for each connection that may be in use
---@field idle moonshard.Connection[] the most recently used last
---@field leases moonshard.Lease[]
---@field orphans moonshard.Orphans
---@field streaming integer the connections that streams hold
---@field transacting integer the connections that transactions hold
---@field lent integer those of users' transactions
---@field streams_waiting integer
---@field events moonshard.PoolEvents
---@field inspect? fun(connection: moonshard.Connection) while set, sees each connection that is taken, and may raise
---@field closed boolean
---@field retired? boolean it keeps no idle connection
---@field in_use integer
---@field collections integer how often its waiters have run the garbage collector
---@field exempted integer the leases that have given their slots back early
---@field queued table<moonshard.Deadline, true> the users who wait for a slot
---@field answered_at number when a connection was last released in working order
---@field watchdog moonshard.Watchdog
local Pool = {}
Pool.__index = Pool

---@param source moonshard.Source
---@param host moonshard.Host
---@param events moonshard.PoolEvents
---@return moonshard.Pool
function pool.new(source, host, events)
  local self = setmetatable({
    source = source, host = host, idle = {}, leases = {}, collections = 0,
    orphans = orphans.new(host),
    in_use = 0, streaming = 0, transacting = 0, lent = 0, streams_waiting = 0, events = events, closed = false,
    exempted = 0, queued = setmetatable({}, { __mode = "k" }), answered_at = -math.huge,
  }, Pool)
  events.watchdog = events.watchdog or watchdog.new(host)
  self.watchdog = events.watchdog
  table.insert(self.watchdog.pools, self)
  self.slots = slots.new(self)
  return self
end

local function count(self, lease, change)
  self.in_use = self.in_use + change
  if lease.deadline then lease.deadline.connections = lease.deadline.connections + change end
  if lease.for_stream then self.streaming = self.streaming + change end
  if lease.transaction then self.transacting = self.transacting + change end
end

local function end_lease(self, lease)
  local leases, place = self.leases, lease.place
  if not place then return end
  local last = leases[#leases]
  leases[place], last.place = last, place
  leases[#leases], lease.place = nil, nil
  count(self, lease, -1)
  -- An idle connection keeps its lease, but must not keep these alive.
  lease.thread, lease.transaction = nil, nil
  if lease.is_exempt then self.exempted = self.exempted - 1 else self.slots:post() end
end

---Lets another have the slot of a user who is waiting for a stuck source. The user keeps the connection, so this is
---done for at most `size` at a time.
---@param lease moonshard.Lease
---@return boolean is_exempt
function Pool:exempt(lease)
  if not lease.is_exempt and self.exempted < self.source.pool.size then
    lease.is_exempt, self.exempted = true, self.exempted + 1
    self.slots:post()
  end
  return lease.is_exempt == true
end

-- The connection is never used again, so its user, even if it lives, cannot reach another's.
local function revoke(self, lease)
  local connection = lease.connection
  if connection and not connection:is_closed() then
    connection.channel:close()
    if lease.transaction and connection.status ~= "open" then self.events.interrupted() end
  end
  if connection then self.orphans:adopt(connection) end
  lease.socket:close()
  end_lease(self, lease)
end

---Takes back what a transaction in an unknown state holds. Releasing that afterwards does no harm.
---@param transaction? table
function Pool:revoke(transaction)
  for place = #self.leases, 1, -1 do
    local lease = self.leases[place]
    if transaction and lease.transaction == transaction then revoke(self, lease) end
  end
end

---@param test "is_abandoned"|"was_killed"
local function revoke_where(self, test)
  for place = #self.leases, 1, -1 do
    local lease = self.leases[place]
    local socket = lease.socket
    if socket and socket[test](socket, lease.thread) then revoke(self, lease) end
  end
end

---Takes back the slots whose users the host has stopped, and stops the work that they left. It never waits.
---@return boolean unfinished
function Pool:sweep()
  revoke_where(self, "is_abandoned")
  return self.orphans:pursue() or self.leases[1] ~= nil
end

---@return number seconds how much longer the connection may stay idle
local function time_left(limits, connection, now)
  -- A limit of 0 is none.
  return math.min(limits.idle_timeout > 0 and connection.parked_at + limits.idle_timeout - now or math.huge,
    limits.lifetime > 0 and connection.opened_at + limits.lifetime - now or math.huge)
end

local function close_parked(connection)
  connection:resume()
  connection:close()
end

local function reuse(self, now)
  local idle, limits = self.idle, self.source.pool
  -- Only the top of the stack is reused, so the bottom must be expired from here.
  while idle[1] and time_left(limits, idle[1], now) <= 0 do close_parked(table.remove(idle, 1)) end
  while idle[1] do
    local connection = table.remove(idle)
    if connection:resume() and time_left(limits, connection, now) > 0 then return connection end
    connection:close()
  end
end

local function is_queue_full(self)
  local limit = self.source.pool.queue
  return limit ~= nil and self.slots:waiting() >= limit
end

local function queue_for_slot(self, patience, user)
  self.watchdog:review_soon()
  if user then self.queued[user] = true end
  local granted = self.slots:wait(patience, user)
  if user then self.queued[user] = nil end
  return granted
end

-- Where no request ends, only the collector finds an abandoned stream or session. A waiter runs it, ever less often.
local function wait_collecting(self, patience, user, for_stream)
  if self.slots:wait(0) then return true end
  if is_queue_full(self) then patience = 0 end
  local pause, claim, granted = 0, for_stream and 1 or 0, false
  self.streams_waiting = self.streams_waiting + claim
  while self.streaming + self.lent + self.streams_waiting > claim and pause < patience do
    local posts, collections = self.slots.posts, self.collections
    granted = queue_for_slot(self, pause, user)
    if granted then break end
    -- It takes long, so not while the queue moves, and not once for each waiter.
    if pause > 0 and self.slots.posts == posts and self.collections == collections then
      self.collections = collections + 1
      collectgarbage()
    end
    self.events.reclaim()
    patience, pause = patience - pause, math.max(FIRST_PAUSE, 2 * pause)
  end
  granted = granted or queue_for_slot(self, patience, user)
  self.streams_waiting = self.streams_waiting - claim
  return granted
end

local function wait_watched(self, patience, user)
  local obstacle = self.host.obstacle()
  if obstacle then errors.raise("wrong_state", "%s", obstacle) end
  -- The caller's statement might otherwise wait for the locks of a thread that its own request has killed.
  if self.transacting > 0 then revoke_where(self, "was_killed") end
  if self.slots:wait(0) then return true end
  revoke_where(self, "was_killed")
  self.events.reclaim()
  self.host.watch(self, self.host.now())
  return queue_for_slot(self, is_queue_full(self) and 0 or patience, user)
end

local function inspected(connection, lease, inspect)
  lease.connection, lease.socket = connection, connection.channel.socket
  connection.channel.user_deadline = lease.deadline
  local ok, failure = pcall(inspect, connection)
  if ok then return connection end
  connection:close()
  error(failure, 0)
end

local function on_slow(self, connection, seconds)
  self.watchdog:on_silence(self, connection, seconds)
  if self.events.slow then self.events.slow(connection) end
end

local function open(self, lease)
  if self.closed then errors.raise("wrong_state", 'data source "%s": the engine is closed', self.source.name) end
  local connect = self.events.connect
  local connection = connect and connect(self.source, lease) or connections.open(self.source, self.host, lease)
  function connection.channel.on_slow(seconds) on_slow(self, connection, seconds) end
  return self.events.opened and inspected(connection, lease, self.events.opened) or connection
end

local function open_or_inspect(self, lease, reused)
  local connection = reused or open(self, lease)
  return self.inspect and inspected(connection, lease, self.inspect) or connection
end

---Waits for up to `connect_timeout`. Every connection taken must be released.
---@param for_stream? boolean
---@param transaction? { thread: thread? } will hold it
---@param deadline? moonshard.Deadline limits this wait and all that the connection does until it is released
---@return moonshard.Connection
function Pool:acquire(for_stream, transaction, deadline)
  local host, limits = self.host, self.source.pool
  self.watchdog:admit(self, deadline)
  local left = deadline and deadline.deadline and math.max(0, deadline.deadline - host.now()) or math.huge
  local wait = host.watch and wait_watched or wait_collecting
  if not wait(self, math.min(limits.connect_timeout, left), deadline, for_stream) then
    if left < limits.connect_timeout then
      errors.raise("timeout", 'canceling statement due to statement timeout (data source "%s": all %d connections '
        .. "are in use)", self.source.name, limits.size)
    end
    errors.raise("pool_exhausted", 'data source "%s": all %d connections are in use', self.source.name, limits.size)
  end
  local now, place = host.now(), #self.leases + 1
  local lease = {
    place = place, socket = nil, connection = nil, thread = coroutine.running(),
    for_stream = for_stream, transaction = transaction, deadline = deadline,
  }
  self.leases[place] = lease
  count(self, lease, 1)
  if host.watch then host.watch(self, now) end
  local connection = reuse(self, now)
  if not connection or self.inspect then
    local ok, outcome = pcall(open_or_inspect, self, lease, connection)
    if not ok then
      end_lease(self, lease)
      error(outcome, 0)
    end
    connection = outcome
  end
  if transaction then lease.thread = transaction.thread end
  connection.lease, lease.connection, lease.socket = lease, connection, connection.channel.socket
  connection.channel.user_deadline = deadline
  return connection
end

-- A connection above the limit is kept while the queue lasts, since the next deadlock would open it again.
local function is_surplus(self, lease)
  if lease.is_exempt then return true end
  return self.in_use - self.exempted + #self.idle > self.source.pool.size and self.slots:waiting() == 0
end

---Keeps the connection if it is idle, and closes it otherwise.
---@param connection moonshard.Connection
function Pool:release(connection)
  local lease, now = connection.lease, self.host.now()
  connection.parked_at = now
  local seconds = time_left(self.source.pool, connection, now)
  if not connection.channel.closed then self.answered_at = now end
  if lease.place and not self.retired and not is_surplus(self, lease) and seconds > 0 and connection:park(seconds) then
    self.idle[#self.idle + 1] = connection
  else
    connection:close()
    if lease.place and self.host.watch then self.orphans:adopt(connection) end
  end
  end_lease(self, lease)
end

function Pool:close_idle()
  while self.idle[1] do close_parked(table.remove(self.idle)) end
end

---Closes the idle connections now, and the others when they are released.
function Pool:retire()
  self.retired = true
  self:close_idle()
end

---Like `retire`, and nothing more can be acquired.
function Pool:close()
  self.closed = true
  self:retire()
end

return pool
