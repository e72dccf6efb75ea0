-- A pool's limit on connections in use, and the queue for them.
--
-- A transaction takes its sources in whatever order its statements come. So all the connections to ds_0 can belong to
-- sessions that wait for ds_1, and all those to ds_1 to sessions that wait for ds_0. Two rules deal with that:
-- - A holder, which is a session that already has a connection, mostly goes ahead of a newcomer.
-- - When no connection can come free until a holder is served, that holder gets one above the limit. The next
--   connection that is released pays it back.
local slots = {}

-- How often a waiting holder looks for a deadlock.
local CHECK_SECONDS = 0.02
-- A stream may have been abandoned, and the pool needs this long to find that out.
local STREAM_GRACE_SECONDS = 0.1
-- After this many holders in a row a newcomer is served, so that it cannot starve.
local HOLDERS_IN_A_ROW = 4

---@class moonshard.Slots
---@field pool moonshard.Pool
---@field shared moonshard.Semaphore has the free slots, and newcomers wait on it
---@field for_holders? moonshard.Semaphore made when a holder first waits
---@field overflow integer how many slots are in use above the limit
---@field posts integer how many slots have been given back
---@field holders_served integer since the last newcomer
local Slots = {}
Slots.__index = Slots

---@param pool moonshard.Pool
---@return moonshard.Slots
function slots.new(pool)
  local shared = pool.host.semaphore(pool.source.pool.size)
  return setmetatable({ pool = pool, shared = shared, overflow = 0, posts = 0, holders_served = 0 }, Slots)
end

local function is_stalled(pool, is_blocked, seen)
  if seen[pool] then return true end
  seen[pool] = true
  if pool.in_use - pool.exempted < pool.source.pool.size + pool.slots.overflow then return false end
  for _, lease in ipairs(pool.leases) do
    local awaited = lease.deadline and lease.deadline.awaited
    if awaited then
      if not is_stalled(awaited, is_blocked, seen) then return false end
    elseif not (is_blocked and is_blocked(lease, pool)) then
      return false
    end
  end
  return true
end

---Whether the pool is full, and each of its users is blocked or waits for another pool of which that is true.
---@param is_blocked? fun(lease: moonshard.Lease, pool: moonshard.Pool): boolean for a user that waits for no pool
---@return boolean
function Slots:is_stalled(is_blocked)
  return is_stalled(self.pool, is_blocked, {})
end

local function may_wait_for_lock(lease)
  return lease.connection ~= nil and (lease.connection.status == "busy"
    or lease.deadline ~= nil and lease.deadline.connections > 1)
end

-- A slot stays in the holders' semaphore if its waiter gave up, or was killed, just as it was posted.
local function recover_unclaimed(self)
  while self.for_holders:wait(0) do self.shared:post() end
end

local function wait_as_holder(self, timeout, user)
  local pool, host = self.pool, self.pool.host
  local started, was_stalled = host.now(), false
  while true do
    local waited = host.now() - started
    if user.may_overflow or (pool.streaming == 0 or waited >= STREAM_GRACE_SECONDS) and self:is_stalled() then
      self.overflow = self.overflow + 1
      return true
    end
    if waited >= timeout then return false end
    local posts, pause = self.posts, math.min(CHECK_SECONDS, timeout - waited)
    if self.for_holders:wait(pause) or self.shared:wait(0) then return true end
    -- The standalone host does not wait when nothing else could run.
    if host.now() - started < waited + pause / 2 and not host.watch then return false end
    -- Only the servers know whether the pool's users wait for this session's locks.
    local seems_stalled = self.posts == posts and self:is_stalled(may_wait_for_lock)
    if seems_stalled and pool.events.stalled then pool.events.stalled(not was_stalled) end
    was_stalled = seems_stalled
  end
end

---@param timeout number
---@param user? moonshard.Deadline that of the session which asks
---@return boolean granted
function Slots:wait(timeout, user)
  if self.shared:wait(0) then return true end
  if self.for_holders and self.for_holders:wait(0) then return true end
  if timeout == 0 then return false end
  if not (user and user.connections > 0) then return self.shared:wait(timeout) end
  self.for_holders = self.for_holders or self.pool.host.semaphore(0)
  user.awaited, user.may_overflow = self.pool, nil
  local granted = wait_as_holder(self, timeout, user)
  user.awaited = nil
  return granted
end

function Slots:post()
  self.posts = self.posts + 1
  if self.overflow > 0 then
    self.overflow = self.overflow - 1
    return
  end
  local for_holders = self.for_holders
  if for_holders then
    recover_unclaimed(self)
    if for_holders:waiting() > 0 and (self.holders_served < HOLDERS_IN_A_ROW or self.shared:waiting() == 0) then
      self.holders_served = self.holders_served + 1
      return for_holders:post()
    end
    self.holders_served = 0
  end
  self.shared:post()
end

---@return integer
function Slots:waiting()
  return self.shared:waiting() + (self.for_holders and self.for_holders:waiting() or 0)
end

return slots
