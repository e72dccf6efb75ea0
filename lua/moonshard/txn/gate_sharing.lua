-- Lets the readers of one process share a pass through the commit gates.
--
-- A server admits readers and writers in the order in which they came. With commits at full speed, each read would wait
-- for a whole commit. So only one reader, the leader, queues on the servers, and later ones wait for it here. If any
-- do, it keeps the gates for about as long as it waited. The versions cannot move meanwhile, so the others read without
-- locks, again and again. Only speed depends on this: they still assert the versions (txn/snapshot.lua).
local gate_sharing = {}

local KEEP_PER_WAIT, SHORTEST_KEEP_SECONDS, LONGEST_KEEP_SECONDS = 1.25, 0.001, 0.015
-- For the reads that were sent last to reach their servers before a writer does.
local GRACE_SECONDS = 0.001
-- A leader may be stuck at a source that the others do not need, or nginx may have ended its request.
local PATIENCE_SECONDS = 0.05
local SUSPENSION_SECONDS = 0.05

---@type table<moonshard.Pools, number>
local suspended_until = setmetatable({}, { __mode = "k" })

---@class moonshard.GatePass
---@field followers moonshard.Semaphore
---@field awaited_until number
---@field kept_until? number
---@field released_at? number

---@param known moonshard.Gate
---@param now number
---@return boolean is_kept a leader holds the gate for the others
function gate_sharing.is_kept(known, now)
  return now < (known.pass and known.pass.kept_until or -math.huge)
end

---Waits for a leader that is on its way through all these gates, if there is one.
---@param host moonshard.Host
---@param gates table<any, moonshard.Gate>
---@return boolean waited
function gate_sharing.follow(host, gates)
  local pass ---@type moonshard.GatePass?
  for _, known in pairs(gates) do
    if not known.pass or pass and known.pass ~= pass then return false end
    pass = known.pass
  end
  local seconds = pass and pass.awaited_until - host.now() or 0
  if not pass or seconds <= 0 then return false end
  pass.followers:wait(seconds)
  return true
end

---Has every reader lock for itself for a while, so that one whose assertion has failed does not fail again.
---@param pools moonshard.Pools
function gate_sharing.suspend(pools)
  suspended_until[pools] = pools.host.now() + SUSPENSION_SECONDS
end

---Calls `hold` as the leader, and then keeps the gates for a moment if it has followers.
---@param pools moonshard.Pools
---@param gates table<any, moonshard.Gate>
---@param hold fun() locks the gates and notes their versions
function gate_sharing.lead(pools, gates, hold)
  local host = pools.host
  local started, previous = host.now(), nil
  if started < (suspended_until[pools] or started) then return hold() end
  ---@type moonshard.GatePass
  local pass = { followers = host.semaphore(0), awaited_until = started + PATIENCE_SECONDS }
  for _, known in pairs(gates) do previous, known.pass = known.pass, pass end
  local ok, failure = pcall(hold)
  local now, followers = host.now(), pass.followers:waiting()
  -- Time spent behind the previous leader was not the writers'.
  local waited = now - math.max(started, previous and previous.released_at or started)
  local seconds = math.max(SHORTEST_KEEP_SECONDS, math.min(KEEP_PER_WAIT * waited, LONGEST_KEEP_SECONDS))
  pass.awaited_until, pass.kept_until = now, ok and followers > 0 and now + seconds or nil
  for _ = 1, followers do pass.followers:post() end
  if not ok then error(failure, 0) end
  if not pass.kept_until then return end
  host.sleep(seconds + GRACE_SECONDS)
  pass.kept_until, pass.released_at = nil, host.now()
end

return gate_sharing
