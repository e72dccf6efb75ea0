-- The time limit of a session's statement, over all its steps and connections, and its cancellation.
-- A cancelled server normally answers with an error, which keeps the connection and tells the outcome.
local errors = require "moonshard.util.errors"

local deadlines = {}

local TIMEOUT, REQUEST = "canceling statement due to statement timeout", "canceling statement due to user request"
-- How long the servers have to obey. A server ignores a request that falls between two statements, so it is repeated.
local GRACE_SECONDS, REPEAT_SECONDS, POLL_SECONDS = 1, 0.25, 0.01
-- What ends a transaction is never cancelled, and has at least this long.
local LEAST_PATIENCE = 5

local rounds = 0

---@class moonshard.Deadline
---@field host moonshard.Host
---@field round integer|false names the call that is under way
---@field seconds? number the latest statement's limit
---@field deadline? number when to ring next
---@field reason? string why it has rung
---@field has_choice? boolean the work can do without a source that seems stuck, and so does not wait for one
---@field gives_up_at? number
---@field connections integer how many the session has from the pools
---@field awaited? moonshard.Pool the one that it waits for while it has some
---@field may_overflow? boolean that wait is part of a deadlock, which a connection above the pool's limit ends
---@field notices? moonshard.NoticeInbox takes each NoticeResponse that the session's connections receive
---@field [integer] moonshard.Connection those that the call has used
local Deadline = {}
Deadline.__index = Deadline

---@param host moonshard.Host
---@return moonshard.Deadline
function deadlines.new(host)
  return setmetatable({ nil, host = host, round = false, connections = 0 }, Deadline)
end

function Deadline:begin_call()
  rounds = rounds + 1
  self.round = rounds
end

---Notes that the call under way uses a connection, so that `ring` can cancel its work.
---@param connection moonshard.Connection
function Deadline:enlist(connection)
  connection.round, connection.channel.patience = self.round, false
  if self.round then self[#self + 1] = connection end
end

---@param seconds? number from now
function Deadline:set(seconds)
  if self.reason or not (seconds or self.seconds) then return end
  self.seconds, self.deadline = seconds, seconds and self.host.now() + seconds
end

function Deadline:end_call()
  self.round, self.awaited = false, nil
  for i = #self, 1, -1 do self[i] = nil end
  if self.deadline or self.reason then self.deadline, self.reason, self.gives_up_at = nil, nil, nil end
end

---@return moonshard.Error? failure if no more work may start
function Deadline:failure()
  local reason = self.reason or self.deadline and self.host.now() >= self.deadline and TIMEOUT
  return reason and errors.new(errors.sqlstate.timeout, reason) or nil
end

---@return number? deadline for a round trip that must not be cancelled
function Deadline:patience()
  return (self.seconds or self.reason) and self.host.now() + math.max(self.seconds or 0, LEAST_PATIENCE) or nil
end

local function is_cancellable(self, connection)
  local channel = connection.channel
  return connection.status == "busy" and channel.user_deadline == self and not channel.shielded
end

---Cancels the work on every server at once, and sets the next deadline.
---@param reason? string
---@return boolean worth_waiting
function Deadline:ring(reason)
  local host, round, tasks = self.host, self.round, {}
  self.reason, self.gives_up_at = self.reason or reason or TIMEOUT, self.gives_up_at or host.now() + GRACE_SECONDS
  local gives_up_at = self.gives_up_at
  if host.now() >= gives_up_at then return false end
  for _, connection in ipairs(self) do
    if is_cancellable(self, connection) and not connection.cancelling_until then
      -- A request that is not confirmed costs its connection, so the last one has as long as the first.
      connection.cancelling_until = host.now() + GRACE_SECONDS
      tasks[#tasks + 1] = host.spawn(connection.interrupt, connection)
    end
  end
  for _, task in ipairs(tasks) do host.wait(task) end
  if self.round == round then self.deadline = math.min(host.now() + REPEAT_SECONDS, gives_up_at) end
  return true
end

---For another coroutine than the one in the call. Returns once that has ended, or the servers' time is up.
---@return boolean found false if no call was under way
function Deadline:cancel()
  local host, round = self.host, self.round
  if not round then return false end
  while self.round == round and self:ring(REQUEST) do
    while self.round == round and host.now() < self.deadline do host.sleep(POLL_SECONDS) end
  end
  if self.round ~= round then return true end
  for _, connection in ipairs(self) do
    local socket = connection.channel.socket
    if is_cancellable(self, connection) and connection.channel.waiting and socket.wake then socket:wake() end
  end
  return true
end

return deadlines
