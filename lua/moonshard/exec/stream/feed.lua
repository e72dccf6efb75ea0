-- One connection's share of a stream: fetches its units' rows a little ahead of their reader.
-- A lone unit outside a transaction is read straight from the socket. Otherwise each unit is a named portal,
-- and one round of row-limited Executes is in flight at a time.
local errors = require "moonshard.util.errors"
local step_snapshot = require "moonshard.exec.step_snapshot"

local feed = {}

-- The width of a row is unknown until some have come.
local FIRST_FETCH_ROWS = 256
local ROUND_BYTES, LEAST_FETCH_BYTES = 512 * 1024, 16 * 1024
local SOCKET_READ_BYTES = 64 * 1024
-- A stream that is stopped early drains up to this much, for this long. That is cheaper than a new connection.
local GRACE_SECONDS, GRACE_BYTES = 0.05, 1024 * 1024

---A unit's progress, and the queue of its batches.
---@class moonshard.Portal
---@field feed moonshard.Feed
---@field name? string
---@field head? moonshard.Reply the first reply, for its columns
---@field batches moonshard.Batch[]
---@field bytes integer in `batches`
---@field rows integer received so far
---@field fetch_rows integer
---@field tag? string
---@field finished boolean nothing more is wanted from the server

---@class moonshard.Feed
---@field stream moonshard.Stream
---@field pool moonshard.Pool
---@field connection moonshard.Connection
---@field transaction? moonshard.Transaction owns the connection, if there is one
---@field portals moonshard.Portal[]
---@field unfinished integer
---@field fetch_bytes integer
---@field direct boolean read from the socket
---@field asked (moonshard.Portal|false)[] whose replies are due; false for BEGIN and COMMIT
---@field released boolean
---@field is_stopping? boolean
local Feed = {}
Feed.__index = Feed

---Takes over the leg's connection, which must be given up with `stop` unless every row is read.
---@param stream moonshard.Stream
---@param leg moonshard.Leg
---@return moonshard.Feed
function feed.new(stream, leg)
  local pool, transaction = leg.pool, stream.transaction
  local is_alone = #leg.places == 1 + (leg.opening or 0)
  return setmetatable({
    stream = stream, pool = pool, connection = leg.connection, transaction = transaction,
    portals = {}, unfinished = 0, asked = {}, released = false, direct = not transaction and is_alone,
    fetch_bytes = math.max(LEAST_FETCH_BYTES, ROUND_BYTES / #leg.places),
  }, Feed)
end

local function queue_command(self, sql)
  self.connection:queue(sql)
  table.insert(self.asked, false)
end

---@param leg moonshard.Leg
---@param units moonshard.SourceSql[]
---@param portals moonshard.Portal[] filled by place
function Feed:queue(leg, units, portals)
  if not (self.direct or self.transaction or leg.opening) then queue_command(self, "BEGIN") end
  local row_limit = not self.direct and FIRST_FETCH_ROWS or nil
  for _, place in ipairs(leg.places) do
    local unit = units[place]
    local portal = unit and { feed = self, batches = {}, bytes = 0, rows = 0, finished = false } or false
    if portal then
      portal.name = unit.snapshot and unit.snapshot:queue(self.connection, unit, row_limit)
        or self.connection:queue(unit.sql, unit.params, unit.types, row_limit)
      portals[place], self.unfinished = portal, self.unfinished + 1
      table.insert(self.portals, portal)
    end
    table.insert(self.asked, portal)
  end
  if leg.opening or self.transaction and self.transaction.is_read then
    for _ = 1, step_snapshot.queue_ending(leg, units, self.direct) do table.insert(self.asked, false) end
  end
end

---@param shielded? boolean a timeout or a cancel must not interrupt it
function Feed:send(shielded)
  self.connection:flush(shielded)
  self.connection.reader = self
end

local function release(self)
  if self.released then return end
  self.released = true
  if not self.transaction then
    self.connection.reader = nil
    self.connection:discard()
    self.pool:release(self.connection)
  end
  self.stream:note_release()
end

local function finish(self, portal)
  if portal.finished then return end
  portal.finished, self.unfinished = true, self.unfinished - 1
  if portal.name and not self.released then self.connection:queue_close(portal.name) end
end

local function store(self, portal, reply)
  if portal.finished then return end
  local rows, bytes = 0, 0
  for i, batch in ipairs(reply) do
    rows, bytes, reply[i] = rows + batch.count, bytes + #batch.bytes, nil
    table.insert(portal.batches, batch)
  end
  portal.rows, portal.bytes = portal.rows + rows, portal.bytes + bytes
  if reply.unfinished then
    -- Growing by steps bounds the harm when later rows are much wider.
    portal.fetch_rows = math.min(4 * rows, math.ceil(self.fetch_bytes * rows / bytes))
  else
    portal.tag = reply.tag
    finish(self, portal)
  end
end

local function read_round(self, byte_limit)
  local connection, failure = self.connection, nil
  for i, portal in ipairs(self.asked) do
    local reply
    reply, failure = connection:read(portal and portal.head and portal.head.columns or nil, self.direct and byte_limit)
    if not reply then break end
    if portal then
      portal.head = portal.head or reply
      store(self, portal, reply)
    end
    if self.direct and reply.unfinished then
      self.asked = table.move(self.asked, i, #self.asked, 1, {})
      return
    end
  end
  self.asked, connection.reader = {}, nil
  local late_failure = connection:finish()
  if failure or late_failure then error(failure or late_failure, 0) end
end

-- COMMIT is sent here but its reply is read later, so that the last rows reach the caller without waiting for it.
local function end_if_finished(self)
  if self.unfinished > 0 then return end
  if self.transaction or self.connection.status == "idle" then return release(self) end
  queue_command(self, "COMMIT")
  self:send(true)
end

---Reads what is in flight, or for a direct feed the next part of it.
function Feed:receive()
  read_round(self, SOCKET_READ_BYTES)
  if self.transaction and self.connection.status ~= "open" then
    errors.raise("wrong_state", 'data source "%s": a statement ended the transaction that it ran in',
      self.pool.source.name)
  end
  end_if_finished(self)
end

---Frees a transaction's connection for another statement. Raises if the round in flight failed.
function Feed:settle()
  self.stream:attempt(self.receive, self)
end

local function ask(self, below)
  local connection = self.connection
  if connection.reader then connection.reader:settle() end
  if self.transaction then self.transaction:check_usable() end
  for _, portal in ipairs(self.portals) do
    if not portal.finished and portal.bytes < below then
      connection:queue_fetch(portal.name, portal.fetch_rows)
      table.insert(self.asked, portal)
    end
  end
  self:send()
end

local function advance(self, below)
  if self.connection.reader ~= self then ask(self, below) end
  self:receive()
end

---@param portal moonshard.Portal
---@return moonshard.Batch?
function Feed:take(portal)
  while not portal.batches[1] and not portal.finished do advance(self, self.fetch_bytes) end
  local batch = table.remove(portal.batches, 1)
  if batch then
    portal.bytes = portal.bytes - #batch.bytes
    if not portal.finished and not self.connection.reader and portal.bytes < self.fetch_bytes then
      ask(self, self.fetch_bytes)
    end
  else
    self:confirm_end()
  end
  return batch
end

---Waits for the COMMIT, if that is all that keeps the connection.
function Feed:confirm_end()
  if self.unfinished == 0 and not self.released then self:receive() end
end

---Reads the remaining rows into memory, so as to release the connection. Gives up beyond `byte_limit`.
---@param byte_limit integer
function Feed:buffer(byte_limit)
  while not self.released do
    local bytes = 0
    for _, portal in ipairs(self.portals) do bytes = bytes + portal.bytes end
    if bytes > byte_limit then return end
    advance(self, math.huge)
  end
end

local function wind_down(self, wanted_more)
  local connection = self.connection
  if connection.reader then
    connection.channel.deadline = wanted_more and self.pool.host.now() + GRACE_SECONDS or nil
    pcall(read_round, self, GRACE_BYTES)
    connection.channel.deadline = nil
  end
  connection:discard()
  if connection.status == "busy" then return connection:cancel() end
  if connection.status == "idle" then return end
  self.asked = {}
  queue_command(self, "COMMIT")
  self:send(true)
  read_round(self)
end

---Fetches no more, and gives up the connection, idle or closed. Never raises.
---A round in flight on a transaction's connection is left for whoever uses that next.
function Feed:stop()
  -- Two coroutines may both find a stream abandoned. The second would go on reading a connection that the first has
  -- given back to the pool.
  if self.released or self.is_stopping then return end
  self.is_stopping = true
  local wanted_more = self.unfinished > 0
  for _, portal in ipairs(self.portals) do finish(self, portal) end
  if not self.transaction and not self.connection:is_closed() then pcall(wind_down, self, wanted_more) end
  release(self)
end

---Forgets one unit, and stops if the server has nothing left to send.
---@param portal moonshard.Portal
function Feed:drop(portal)
  portal.batches, portal.bytes = {}, 0
  if self.unfinished == (portal.finished and 0 or 1) then return self:stop() end
  finish(self, portal)
end

---Hangs up without waiting or touching the pool, as a finalizer must. `stop` is still due.
function Feed:sever()
  if not self.released and not self.transaction then self.connection.channel:close() end
end

return feed
