-- One PostgreSQL session on the extended protocol: queue statements (pg/requests.lua), flush them, and read their
-- replies (pg/replies.lua).
local errors = require "moonshard.util.errors"
local failover = require "moonshard.pg.failover"
local fixed_layout = require "moonshard.util.fixed_layout"
local new_table = require "table.new"
local prepared = require "moonshard.pg.prepared"
local replies = require "moonshard.pg.replies"
local requests = require "moonshard.pg.requests"
local startup = require "moonshard.pg.startup"
local wire = require "moonshard.ffi.wire"

local connection = {}

local TRANSACTION_STATUS = { I = "idle", T = "open", E = "failed" }
local CANCEL_PAUSE = 0.001
-- In requests.
local USUAL_PIPELINE = 16

---@class moonshard.Connection: moonshard.Requests, moonshard.Replies
---@field channel moonshard.Channel
---@field status "idle"|"open"|"failed"|"busy" of the transaction; busy until ReadyForQuery
---@field source moonshard.Source
---@field host moonshard.Host
---@field cancel_key? string
---@field cancelling_until? number a request to cancel is on its way
---@field may_be_cancelled? boolean one was sent and not confirmed, so it could still strike
---@field round? integer|false the deadline's, when it was last listed there
---@field portals? integer how many have been named
---@field reader? moonshard.Feed must take its replies before anything else is sent
---@field completed integer how many statements have succeeded
---@field inexact? boolean its user's settings spoil text in ways that the server has not reported
---@field default_isolation? string the server's when it was opened; read with the common settings, if there are any
---@field is_direct? boolean it is known to reach one server process, with no pooler in between
---@field needs_reset? boolean it ran code that may have left something on it
---@field prepared? moonshard.PreparedCache
---@field due table<integer, moonshard.Prepared?> by their place in the pipeline
---@field validated table<integer, moonshard.Prepared?> by the place of the request that follows them
---@field unread? table<integer, true?> the places of the requests whose replies `read` skips
---@field asked integer requests in the pipeline
---@field answered integer
---@field opened_at number
---@field parked_at number
---@field lease moonshard.Lease its latest, if it is a pool's
local Connection = {}
Connection.__index = Connection
for name, method in pairs(requests) do Connection[name] = method end
for name, method in pairs(replies) do Connection[name] = method end

local new_connection = fixed_layout([[
  channel status source host cancel_key cancelling_until may_be_cancelled round portals reader completed inexact
  default_isolation is_direct needs_reset prepared due validated unread asked answered opened_at parked_at lease
]], Connection)

-- An empty table would keep its places in the array part or the hash part, as its first pipeline decided.
local function by_place()
  return new_table(USUAL_PIPELINE, 0)
end

---@param source moonshard.Source
---@param host moonshard.Host
---@param lease? moonshard.Lease
---@param settings? table<string, string> more for the session to start with
---@return moonshard.Connection
function connection.open(source, host, lease, settings)
  if source.driver then
    errors.refuse('data source "%s" is for %s; only PostgreSQL is supported', source.name, source.driver)
  end
  local channel, cancel_key = startup.connect(source, host, lease, settings)
  local now = host.now()
  return new_connection {
    channel = channel, status = "idle", cancel_key = cancel_key, opened_at = now, parked_at = now, completed = 0,
    prepared = prepared.new(source), due = by_place(), validated = by_place(), asked = 0, answered = 0,
    source = source, host = host,
  }
end

local function end_pipeline(self)
  if self.answered < self.asked then self.due, self.validated, self.unread = by_place(), by_place(), nil end
  self.asked, self.answered = 0, 0
  if self.prepared then self.prepared:settle() end
end

---Forgets what is queued and not yet sent.
function Connection:discard()
  self.channel.output:reset()
  if self.asked > 0 then end_pipeline(self) end
end

-- These go first, where no failure can make the server skip them.
local function close_unwanted(output, cache)
  local rest = output:get()
  for _, name in ipairs(cache.unwanted) do wire.frame(output, "C", "S" .. name .. "\0") end
  output:put(rest)
  cache.unwanted = {}
end

local function heed_deadline(self, deadline, shielded)
  while self.cancelling_until and self.channel.deadlock ~= false and self.host.now() < self.cancelling_until do
    self.host.sleep(CANCEL_PAUSE)
  end
  self.channel.deadlock = nil
  local failure = not shielded and deadline:failure()
  if failure then
    self:discard()
    error(failure, 0)
  end
  if self.round ~= deadline.round then deadline:enlist(self) end
  self.channel.patience = shielded and deadline:patience()
end

---Raises if its source has moved to another server. A commit on the old one would be lost.
function Connection:check_server()
  local server = self.channel.server
  if server and server.is_replaced then
    self.channel:fail("connection_lost", "the connection was lost: another server has taken over from %s:%d",
      server.host, server.port)
  end
end

---Sends the pipeline, in one write if it fits. The server skips whatever follows a statement that fails.
---If its user's time is up, this raises and sends nothing.
---@param shielded? boolean the pipeline is sent even so, and is never cancelled
---@param ending? string in place of the Sync message
function Connection:flush(shielded, ending)
  if self.channel.user_deadline then heed_deadline(self, self.channel.user_deadline, shielded) end
  self.status, self.channel.unanswered, self.channel.shielded = "busy", self.completed > 0, shielded
  if self.channel.server then self:check_server() end
  if self.prepared and self.prepared.unwanted[1] then close_unwanted(self.channel.output, self.prepared) end
  self.channel.output:put(ending or wire.SYNC)
  self.channel:flush()
end

local function note_ready(self, type, body)
  local status = type == "Z" and TRANSACTION_STATUS[body]
  if not status then self.channel:unexpected(type) end
  self.status = status
end

local function read_ending(self)
  local channel, first_failure = self.channel, nil
  local type, body = channel:receive(-1)
  while type == "E" do
    local failure = channel:server_error(body)
    first_failure = first_failure or failure
    type, body = channel:receive(-1)
  end
  note_ready(self, type, body)
  return first_failure
end

---Reads the end of the pipeline. Outside a transaction block the commit happens here, and may fail.
---@return moonshard.Error? failure
function Connection:finish()
  local status, ended, failure = self.channel:take_ready(), true, nil
  if status then self.status = status else ended, failure = pcall(read_ending, self) end
  if not ended then
    -- Even a FATAL error may have come after the commit.
    if errors.is(failure) then (failure --[[@as moonshard.Error]]).abandoned = true end
    error(failure, 0)
  end
  end_pipeline(self)
  return failure
end

---@return integer? pid of the server's process; PgBouncer makes one up
function Connection:pid()
  local a, b, c, d = (self.cancel_key or ""):byte(1, 4)
  return d and ((a * 256 + b) * 256 + c) * 256 + d
end

---A pooler makes up the process id that it gives its clients.
---@param pid string what `pg_backend_pid()` gave
function Connection:note_backend(pid)
  self.is_direct = tonumber(pid) == self:pid()
end

---@return boolean
function Connection:is_closed()
  return self.channel.closed
end

local function reset(self)
  self:queue("DISCARD ALL")
  self:flush(true)
  local reply = self:read()
  if not self:finish() and reply then self.needs_reset = nil end
  if self.prepared then self.prepared:clear() end
end

---Readies the connection for a pool. False unless the next user would find it as if new.
---@param seconds number after which the host may close it
---@return boolean
function Connection:park(seconds)
  local channel = self.channel
  if self.status ~= "idle" or channel.closed or #channel.output > 0 then return false end
  if self.cancelling_until or self.may_be_cancelled then return false end
  if self.needs_reset then pcall(reset, self) end
  -- A primary that is being retired is often made read-only first.
  if channel.server and channel.first_settings and channel.first_settings.default_transaction_read_only then
    channel.server.doubted_at = self.host.now()
  end
  self.inexact, channel.user_deadline, channel.patience = nil, nil, false
  return not self.needs_reset and #channel.input == 0 and channel:has_first_settings()
    and channel.socket:park(seconds)
end

---@return boolean alive
function Connection:resume()
  local server = self.channel.server
  return self.channel.socket:resume() and (not server or failover.may_reuse(server, self.opened_at, self.host.now()))
end

---Hangs up, and asks the server to stop work, since it notices a hang-up only when it next writes.
function Connection:cancel()
  self.channel:close()
  if self.cancel_key then startup.cancel(self.source, self.host, self.cancel_key, self.channel) end
end

---Asks the server to stop work, and keeps the connection. The caller has set `cancelling_until`.
function Connection:interrupt()
  local key, channel = self.cancel_key, self.channel
  if key and not startup.cancel(self.source, self.host, key, channel, self.cancelling_until) then
    self.may_be_cancelled = true
  end
  self.cancelling_until = nil
end

function Connection:close()
  local channel = self.channel
  -- Saying goodbye keeps the server's log quiet. The deadline has passed, so this never waits.
  if not channel.closed and self.status ~= "busy" then channel.socket:send(wire.TERMINATE, 0) end
  channel:close()
end

return connection
