-- Finds and ends the deadlocks that no one server can see. docs/transactions.md describes what users get.
--
-- An engine has one detector. It sleeps until a session that has several connections has waited for a second, or a
-- pool has stalled. It then runs on a timer, with one connection to each source however many sessions wait. In each
-- pass it marks this engine's waiting sessions (lock_waits.lua), joins all sources' waits into a graph
-- (wait_graph.lua), and acts on its own sessions only. Other hosts do the same for theirs.
local control_connection = require "moonshard.pg.control_connection"
local health = require "moonshard.pg.health"
local lock_waits = require "moonshard.txn.lock_waits"
local random = require "moonshard.ffi.random"
local wait_graph = require "moonshard.txn.wait_graph"

local deadlocks = {}

-- Between passes. The short one follows a pass that saw a cycle or relieved a pool.
local PAUSE_SECONDS, SHORT_PAUSE_SECONDS = 0.25, 0.02
-- Waiters call `wake` at least once a second.
local AWAKE_SECONDS = 1.5
-- How long a source may take to answer, and how long it is left out once it has failed.
local ANSWER_SECONDS, SKIP_SECONDS = 1, 3
-- nginx drops a timer when too many are running.
local PRESUMED_LOST_AFTER = 5
-- Short waits of one transaction for another count as a long one once they have recurred for this long.
local RECURRING_SECONDS = 2

---A session of this engine that waits while it holds a connection elsewhere.
---@class moonshard.WaitingSession
---@field tag integer random, and odd while it waits for a pool
---@field round integer|false its Deadline's, when the pass began
---@field leases table<moonshard.Lease, string> the backend of each

---@class moonshard.DeadlockDetector
---@field pools moonshard.Pools
---@field sources moonshard.Source[]
---@field host moonshard.Host
---@field tag_of table<moonshard.Deadline, integer> a session is known by its Deadline
---@field controls table<string, moonshard.ControlConnection> the running timer's
---@field skipped_until table<string, number>
---@field awake_until number
---@field running_until number when the timer is presumed lost, unless it has begun another pass
---@field has_new_stall? boolean
---@field stopped? boolean
local Detector = {}
Detector.__index = Detector

---Opens nothing and starts no timer.
---@param pools moonshard.Pools
---@param sources moonshard.Source[]
---@return moonshard.DeadlockDetector
function deadlocks.new(pools, sources)
  return setmetatable({
    pools = pools, sources = sources, host = pools.host, tag_of = setmetatable({}, { __mode = "k" }), controls = {},
    skipped_until = {}, awake_until = 0, running_until = 0,
  }, Detector)
end

local function awaits_pool(vertex)
  return type(vertex) == "number" and vertex % 2 == 1
end

local function is_waiting(lease)
  local user = lease.deadline
  return user and (user.awaited or user.connections > 1 and lease.connection and lease.connection.status == "busy")
end

---@return table<moonshard.Deadline, moonshard.WaitingSession>
local function waiting_sessions(self)
  local sessions = {}
  for _, pool in pairs(self.pools.named) do
    for _, lease in ipairs(pool.leases) do
      local user = lease.deadline
      if user and not sessions[user] and is_waiting(lease) then
        self.tag_of[user] = self.tag_of[user] or (2 * (tonumber(random.uuid(4, false):sub(1, 8), 16) % 2 ^ 30))
        sessions[user] = { tag = self.tag_of[user] + (user.awaited and 1 or 0), round = user.round, leases = {} }
      end
    end
  end
  return sessions
end

---@return table<integer, integer> marks
local function marks_on(self, source, sessions)
  local marks = {}
  for _, lease in ipairs(self.pools.named[source].leases) do
    local session, pid = sessions[lease.deadline], lease.connection and lease.connection:pid()
    if session and pid then marks[pid], session.leases[lease] = session.tag, lock_waits.backend(source, pid) end
  end
  for id, attempt in pairs(self.pools.recovery.attempts) do
    local lease = attempt.decider.connection.lease
    local is_running = lease.transaction and lease.transaction.branch_on[attempt.decider.source] == attempt.decider
    local session = is_running and sessions[lease.deadline]
    if session then marks[lock_waits.prepared_pid(id)] = session.tag end
  end
  return marks
end

local function ask(self, controls, source, sessions)
  controls[source.name] = controls[source.name] or control_connection.open(source, self.host, ANSWER_SECONDS)
  local control = controls[source.name]
  control.deadline = self.host.now() + ANSWER_SECONDS
  return lock_waits.exchange(control, marks_on(self, source.name, sessions))
end

local function skip(self, controls, source, failure)
  if controls[source] then controls[source]:close() end
  controls[source], self.skipped_until[source] = nil, self.host.now() + SKIP_SECONDS
  if self.stopped or health.is_down(failure) then return end
  self.host.warn(('moonshard: cannot look for deadlocks on data source "%s": %s'):format(source, tostring(failure)))
end

---@return moonshard.LockWait[]
local function read_waits(self, controls, sessions)
  local host, tasks, waits = self.host, {}, {}
  for _, source in ipairs(self.sources) do
    -- PgBouncer hides which backend serves a connection. Transactions have a lock timeout there instead.
    if not source.pgbouncer and host.now() >= (self.skipped_until[source.name] or 0) then
      tasks[source.name] = host.spawn(ask, self, controls, source, sessions)
    end
  end
  for source, task in pairs(tasks) do
    local ok, answer = host.wait(task)
    if ok then table.move(answer, 1, #answer, #waits + 1, waits) else skip(self, controls, source, answer) end
  end
  return waits
end

local function describe(cycle)
  local backends = {}
  for _, vertex in ipairs(cycle) do
    if type(vertex) == "string" then backends[#backends + 1] = vertex end
  end
  return ("Each of these waits for the transaction of the next, and the last for that of the first: %s.")
    :format(table.concat(backends, ", "))
end

-- All parts of the victim's statement are cancelled, since it ends only when each has answered. Its streams go on.
local function cancel(self, session, cycle)
  local host, tasks = self.host, {}
  for lease, backend in pairs(session.leases) do
    local connection = lease.connection
    if lease.place and connection.status == "busy" and not connection.channel.shielded
      and not connection.cancelling_until and (backend == cycle[2] or not lease.for_stream) then
      connection.channel.deadlock, connection.cancelling_until = describe(cycle), host.now() + ANSWER_SECONDS
      tasks[#tasks + 1] = host.spawn(connection.interrupt, connection)
    end
  end
  for _, task in ipairs(tasks) do host.wait(task) end
end

-- Example: T holds a row on ds_0 and waits for a connection to ds_1. All of those belong to sessions that wait for
-- T's row. One server would let T go on, so T gets a connection above the limit.
---@return boolean relieved_any
local function relieve_pools(graph, sessions)
  local function is_blocked(lease, pool)
    local session, pid = sessions[lease.deadline], lease.connection and lease.connection:pid()
    local vertex = session and session.tag or pid and lock_waits.backend(pool.source.name, pid)
    return vertex ~= nil and graph:find_path(vertex, awaits_pool) ~= nil
  end
  local relieved = {}
  for user, session in pairs(sessions) do
    local pool = user.awaited
    if pool and not relieved[pool] and graph.is_in_the_way[session.tag] and pool.slots:is_stalled(is_blocked) then
      user.may_overflow, relieved[pool] = true, true
    end
  end
  return next(relieved) ~= nil
end

-- Work that gives up and tries again is in a real deadlock if it keeps the lock that the other side wants, as
-- ALTER TABLE does under a session's advisory lock.
---@param history table<string, { first: number, last: number }> when each wait was seen
---@param waits moonshard.LockWait[]
local function mark_recurring(history, waits, now)
  for id, times in pairs(history) do
    if now - times.last > RECURRING_SECONDS then history[id] = nil end
  end
  for _, wait in ipairs(waits) do
    local first = history[wait.id] and history[wait.id].first or now
    history[wait.id], wait.is_long = { first = first, last = now }, wait.is_long or now - first > RECURRING_SECONDS
  end
end

-- The sources are not read at one instant, so only waits that two passes in a row have seen can prove a deadlock.
---@param seen_before table<string, boolean>
---@return table<string, boolean> seen
---@return boolean is_urgent
local function run_pass(self, controls, seen_before, history)
  local sessions, seen, long, lasting = waiting_sessions(self), {}, {}, {}
  local waits = read_waits(self, controls, sessions)
  mark_recurring(history, waits, self.host.now())
  for _, wait in ipairs(waits) do
    seen[wait.id] = true
    if wait.is_long then long[#long + 1] = wait end
    if wait.is_long and seen_before[wait.id] then lasting[#lasting + 1] = wait end
  end
  local graph = wait_graph.new(waits)
  local suspected, confirmed, is_urgent = wait_graph.new(long):victims(), wait_graph.new(lasting):victims(), false
  for user, session in pairs(sessions) do
    local cycle = suspected[session.tag] and confirmed[session.tag]
    if cycle and user.round == session.round then cancel(self, session, cycle) end
    is_urgent = is_urgent or suspected[session.tag] ~= nil and not cycle
  end
  return seen, relieve_pools(graph, sessions) or is_urgent
end

local function close_all(controls)
  for _, control in pairs(controls) do control:close() end
end

-- A stalled pool holds up everybody, so a stall that has just begun cuts the pause short.
local function pause(self, seconds)
  local ends_at = self.host.now() + seconds
  repeat self.host.sleep(SHORT_PAUSE_SECONDS) until self.has_new_stall or self.host.now() >= ends_at
end

local function run_passes(self, controls)
  local seen, history = {}, {}
  while self.controls == controls and not self.stopped and self.host.now() < self.awake_until do
    local is_urgent
    self.running_until, self.has_new_stall = self.host.now() + PRESUMED_LOST_AFTER, false
    seen, is_urgent = run_pass(self, controls, seen, history)
    pause(self, is_urgent and SHORT_PAUSE_SECONDS or PAUSE_SECONDS)
  end
end

local function run(self, controls)
  local ok, failure = pcall(run_passes, self, controls)
  if self.controls == controls then self.running_until = 0 end
  close_all(controls)
  if not ok then self.host.warn("moonshard: the deadlock detector failed: " .. tostring(failure)) end
end

---Has the detector run for the next second at least. It never waits.
---@param has_new_stall? boolean a session has just found its pool stalled
function Detector:wake(has_new_stall)
  local now, controls = self.host.now(), {}
  self.awake_until, self.has_new_stall = now + AWAKE_SECONDS, self.has_new_stall or has_new_stall
  if now < self.running_until or self.stopped then return end
  if self.host.after(0, function() run(self, controls) end) then
    self.controls, self.running_until = controls, now + PRESUMED_LOST_AFTER
  end
end

function Detector:stop()
  self.stopped = true
  close_all(self.controls)
end

return deadlocks
