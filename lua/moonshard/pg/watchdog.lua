-- Tells a stuck server from a slow query, and keeps a stuck one from holding up the others.
--
-- When a wait grows long, a timer probes the server on a new connection. While the probe is unanswered the source is
-- *suspect*: new statements wait for it before they take any connection, those already waiting give up their slots in
-- other pools, and work that has a choice goes elsewhere. If no answer comes it is *stuck*, and its waiters fail.
local errors = require "moonshard.util.errors"
local failover = require "moonshard.pg.failover"
local health = require "moonshard.pg.health"
local probe = require "moonshard.pg.probe"

local watchdog = {}

-- All in seconds. How long a wait that may be holding up others lasts before its source is probed.
local PROBE_AFTER = 0.2
-- How long a probe is unanswered before the source is suspect, and before its waiters may be failed to free a pool.
local SUSPECT_AFTER, EVICT_AFTER = 0.4, 1
-- A source is stuck after its connection timeout, kept within these bounds.
local LEAST_PATIENCE, MOST_PATIENCE = 2, 10
-- The least time from a probe's answer to the next probe.
local PROBE_INTERVAL = 1
local TICK = 0.05
-- nginx can drop a timer, and the standalone host runs timers only while it waits for a socket.
local PRESUMED_LOST_AFTER = 15

---@class moonshard.Watchdog
---@field host moonshard.Host
---@field pools moonshard.Pool[]
---@field probes table<moonshard.Pool, { since: number, alive_at: number, wanted_at: number }> those under way
---@field probed_at table<moonshard.Pool, number> when the last was answered
---@field review_at? number when the timer that looks for long waits is due
local Watchdog = {}
Watchdog.__index = Watchdog

---@param host moonshard.Host
---@return moonshard.Watchdog
function watchdog.new(host)
  return setmetatable({ host = host, pools = {}, probes = {}, probed_at = {} }, Watchdog)
end

-- For how long the source has answered neither its probe nor any statement.
local function silence_of(self, pool)
  local current = self.probes[pool]
  return current and self.host.now() - math.max(current.since, pool.answered_at) or 0
end

local function contested_leases(pool)
  return pool.leases[1] and pool.slots:waiting() > 0 and pool.leases or {}
end

local function users_of(pool)
  local users = {}
  for user in pairs(pool.queued) do users[user] = true end
  for _, lease in ipairs(pool.leases) do
    local is_waiting = not lease.connection or lease.connection.status == "busy"
    if lease.deadline and is_waiting then users[lease.deadline] = true end
  end
  return users
end

---@return moonshard.Pool? blocked a pool that has a queue, and a slot that these users could not give up
local function give_up_slots(self, suspect, users)
  local blocked
  for _, pool in ipairs(self.pools) do
    for _, lease in ipairs(pool ~= suspect and contested_leases(pool) or {}) do
      if users[lease.deadline] and not pool:exempt(lease) then blocked = pool end
    end
  end
  return blocked
end

local function tick(self, pool, current)
  if self.probes[pool] ~= current then return end
  if silence_of(self, pool) >= SUSPECT_AFTER then
    health.note_suspicion(pool.source, self.host.now())
    give_up_slots(self, pool, users_of(pool))
  end
  self.host.after(TICK, function() tick(self, pool, current) end)
end

local function probe_until_answered(self, pool, current)
  local host, source, misses = self.host, pool.source, 0
  local patience = math.max(LEAST_PATIENCE, math.min(source.pool.connect_timeout, MOST_PATIENCE))
  tick(self, pool, current)
  while self.probes[pool] == current and not pool.retired do
    local started = host.now()
    current.alive_at = started
    if probe.run(pool, started + patience / 2) or pool.answered_at > started then
      self.probed_at[pool] = host.now()
      return health.note_answer(source)
    end
    host.sleep(math.max(0, started + patience / 2 - host.now()))
    misses = misses + 1
    -- One miss may only mean that this process was not running.
    if misses >= 2 then
      health.note_stuck(source, host.now())
      pool:close_idle()
      -- A timer that went on for ever would keep an nginx worker from exiting.
      if current.wanted_at < started then return end
    end
  end
end

local function start_probe(self, pool)
  local now, running = self.host.now(), self.probes[pool]
  if running then running.wanted_at = now end
  if running and now < running.alive_at + PRESUMED_LOST_AFTER then return end
  if now < (self.probed_at[pool] or -math.huge) + PROBE_INTERVAL then return end
  local current = { since = now, alive_at = now, wanted_at = now }
  self.probes[pool] = self.host.after(0, function()
    local ok, failure = pcall(probe_until_answered, self, pool, current)
    if self.probes[pool] == current then self.probes[pool] = nil end
    if not ok then error(failure, 0) end
  end) and current or nil
end

-- Probes the quiet sources that keep a user waiting who has a choice, or who has a slot that others are queuing for.
local function review(self)
  self.review_at = nil
  local now, in_demand, is_needed = self.host.now(), {}, false
  for _, pool in ipairs(self.pools) do
    for _, lease in ipairs(contested_leases(pool)) do
      if lease.deadline then
        in_demand[lease.deadline] = in_demand[lease.deadline] and "several" or pool
      end
    end
  end
  for _, pool in ipairs(self.pools) do
    for user in pairs(users_of(pool)) do
      if user.has_choice or in_demand[user] and in_demand[user] ~= pool then
        is_needed = true
        if now - pool.answered_at >= PROBE_AFTER then start_probe(self, pool) end
      end
    end
  end
  if is_needed then self:review_soon() end
end

---Call when a pool is full, or its user has a choice of sources. It never waits.
function Watchdog:review_soon()
  local now = self.host.now()
  if not self.pools[2] or self.review_at and now < self.review_at + PROBE_INTERVAL then return end
  self.review_at = self.host.after(PROBE_AFTER, function() review(self) end) and now + PROBE_AFTER or nil
end

local function refuse(source, why)
  source = failover.at(source, failover.current(source))
  local failure = errors.new(errors.sqlstate.cannot_connect,
    ('data source "%s": cannot connect to %s:%d: %s'):format(source.name, source.host, source.port, why))
  failure.source = source.name
  error(failure, 0)
end

---Waits while the source is suspect, and raises if the caller should not use it. Call it before taking a slot.
---@param pool moonshard.Pool
---@param user? moonshard.Deadline
function Watchdog:admit(pool, user)
  local host, source = self.host, pool.source
  local has_choice, is_silent = user and user.has_choice, health.is_silent(source)
  if has_choice then self:review_soon() end
  if not (is_silent or self.probes[pool]) or host.obstacle and host.obstacle() then return end
  start_probe(self, pool)
  if is_silent and has_choice then refuse(source, "the server does not answer") end
  local gives_up_at = host.now() + source.pool.connect_timeout
  while health.is_suspect(source, host.now()) do
    if has_choice then refuse(source, "the server does not answer") end
    if health.is_silent(source) then
      local refusal = health.refusal(source, host.now())
      return refusal and refuse(source, refusal)
    end
    local stopped = user and user:failure()
    if stopped then
      errors.raise("timeout", '%s (data source "%s": the server does not answer)', stopped.message, source.name)
    end
    if host.now() >= gives_up_at then refuse(source, "timeout") end
    local blocked = user and give_up_slots(self, pool, { [user] = true })
    if blocked and silence_of(self, pool) >= EVICT_AFTER then
      refuse(source, ('the server does not answer, and others need this session\'s connection to "%s"')
        :format(blocked.source.name))
    end
    host.sleep(TICK)
  end
end

---Call after each second in which a connection has had no answer. Raises if none is to be expected.
---@param pool moonshard.Pool
---@param connection moonshard.Connection
---@param seconds number the length of the silence
function Watchdog:on_silence(pool, connection, seconds)
  local channel, now = connection.channel, self.host.now()
  local has_choice = channel.user_deadline and channel.user_deadline.has_choice
  connection:check_server()
  if health.is_stuck(pool.source) or has_choice and health.is_suspect(pool.source, now) then
    channel:fail("connection_lost", "the server has stopped answering")
  end
  if probe.is_cut_off(connection, now, seconds) then
    channel:fail("connection_lost", "the connection was lost: the server is not running its statement")
  end
  start_probe(self, pool)
end

return watchdog
