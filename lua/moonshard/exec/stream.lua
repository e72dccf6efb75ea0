-- The cursors of one streamed statement, which fail together. It also frees the connections of abandoned streams.
local errors = require "moonshard.util.errors"
local feed = require "moonshard.exec.stream.feed"
local snapshot = require "moonshard.txn.snapshot"

local stream = {}

-- How much a stream may read into memory, so as to free a connection or a lock that its own session needs.
local BUFFER_LIMIT = 64 * 1024 * 1024

---@class moonshard.Stream
---@field dispatcher moonshard.Dispatcher
---@field transaction? moonshard.Transaction
---@field feeds moonshard.Feed[]
---@field loop? moonshard.Loop the `for` loop that reads it
---@field failure? any raised by every later read
---@field working boolean a call is under way, perhaps in another coroutine
---@field collected boolean its cursors have been garbage collected
local Stream = {}
Stream.__index = Stream

---@param dispatcher moonshard.Dispatcher
---@return moonshard.Stream
function stream.new(dispatcher)
  local self = { dispatcher = dispatcher, transaction = dispatcher.transaction, feeds = {}, working = false,
    collected = false }
  return setmetatable(self, Stream)
end

local function unlist(self)
  local open = self.dispatcher.pools.streams
  for i = 1, #open do
    if open[i] == self then return table.remove(open, i) end
  end
end

function Stream:note_release()
  for _, each in ipairs(self.feeds) do
    if not each.released then return end
  end
  unlist(self)
end

---Gives the stream to a loop. Its connections no longer belong to the thread that opened it, which may end first.
---@param loop moonshard.Loop
function Stream:hand_over(loop)
  self.loop = loop
  for _, each in ipairs(self.transaction and {} or self.feeds) do
    if not each.released then each.connection.lease.thread = nil end
  end
end

---Lets a stream outlive the read's own transaction that it was opened in, by taking over the branches that it needs.
---@param dispatcher moonshard.Dispatcher
---@param transaction moonshard.Transaction
function stream.take_over(dispatcher, transaction)
  for _, each in ipairs(dispatcher.pools.streams) do
    if each.transaction == transaction then
      each.transaction = nil
      for _, part in ipairs(each.feeds) do
        if not part.released then
          part.transaction = nil
          transaction:disown(part.connection)
        end
      end
    end
  end
end

---@param failure any
function Stream:abort(failure)
  self.failure = self.failure or failure
  unlist(self)
  for _, each in ipairs(self.feeds) do each:stop() end
end

---@param why string
function Stream:close(why)
  self:abort(errors.new(errors.sqlstate.wrong_state, "the rest of the rows cannot be read: " .. why))
end

---Calls `fn`; if it raises, so does this, once every connection is given up.
---@param fn function
---@param ... any
---@return any result
function Stream:attempt(fn, ...)
  self.working = true
  local ok, outcome = pcall(fn, ...)
  self.working = false
  if ok then return outcome end
  if self.transaction then self.transaction.failed = true end
  outcome = snapshot.explain(outcome)
  self:abort(outcome)
  error(outcome, 0)
end

local Cursor = {}
Cursor.__index = Cursor

function Cursor:next()
  local portal = self.portal
  if not portal then return nil end
  local owner = portal.feed.stream
  if owner.failure then error(owner.failure, 0) end
  local batch = owner:attempt(portal.feed.take, portal.feed, portal)
  if not batch then
    -- A portal's tag counts only its last fetch.
    local tag, counts = portal.tag:gsub("%d+$", ("%d"):format(portal.rows))
    self.portal, self.tag, self.count = nil, tag, counts > 0 and portal.rows or nil
  end
  return batch
end

function Cursor:close()
  local portal = self.portal
  if not portal then return end
  portal.feed.stream:attempt(portal.feed.drop, portal.feed, portal)
  self.portal = nil
end

-- Only the cursors refer to this, so it is collected with the last of them.
local function new_sentinel(self)
  local sentinel = newproxy(true)
  getmetatable(sentinel).__gc = function()
    self.collected = true
    if self.working then return end
    for _, each in ipairs(self.feeds) do each:sever() end
  end
  return sentinel
end

local function start(self, legs, units, connect)
  local portals = {}
  for i, leg in ipairs(legs) do
    connect(self.dispatcher, leg, units, false, true)
    self.feeds[i] = feed.new(self, leg)
    self.feeds[i]:queue(leg, units, portals)
  end
  table.insert(self.dispatcher.pools.streams, self)
  for _, each in ipairs(self.feeds) do each:send() end
  for _, each in ipairs(self.feeds) do each:receive() end
  return portals
end

---@param legs moonshard.Leg[] at least one
---@param units moonshard.SourceSql[]
---@param connect function the dispatcher's, which gives a leg its connection
---@return moonshard.Cursor[]
function Stream:open(legs, units, connect)
  local cursors, sentinel = {}, nil
  for place, portal in ipairs(self:attempt(start, self, legs, units, connect)) do
    if not portal.feed.released then sentinel = sentinel or new_sentinel(self) end
    local head = portal.head
    cursors[place] = setmetatable({
      columns = head.columns, exact_text = head.exact_text, transcoded = head.transcoded, portal = portal,
    }, Cursor)
  end
  for _, cursor in ipairs(cursors) do cursor.sentinel = sentinel end
  return cursors
end

-- A copy, since ending a stream changes the list and may yield.
local function each_open(pools)
  return ipairs(table.move(pools.streams, 1, #pools.streams, 1, {}))
end

local function is_abandoned(self, dispatcher)
  local own, loop = self.dispatcher == dispatcher, self.loop
  if self.working or self.transaction and not own then return false end
  -- Another request's sockets and threads are out of reach.
  local request, host = self.dispatcher.request, self.dispatcher.pools.host
  if request and (request ~= host.request() or host.obstacle()) then return false end
  return self.collected or loop and (own or not dispatcher or loop:is_in_this_coroutine()) and loop:was_left()
end

local function holds_nothing(self)
  for _, each in ipairs(self.feeds) do
    if not each.released and not each.connection:is_closed() then return false end
  end
  return true
end

---Ends the streams that nobody will read again.
---@param pools moonshard.Pools
---@param dispatcher? moonshard.Dispatcher about to run a statement: other coroutines' loops are then not looked at
function stream.reclaim(pools, dispatcher)
  for _, each in each_open(pools) do
    if pools.host.watch and each.dispatcher ~= dispatcher and holds_nothing(each) then
      -- nginx has closed its sockets, probably with its request. The pools take back such slots by themselves.
      unlist(each)
    elseif is_abandoned(each, dispatcher) then
      each:close("their loop was left")
    elseif each.dispatcher == dispatcher and not each.working then
      -- A failure here is kept for the stream's reader.
      for _, part in ipairs(each.feeds) do pcall(each.attempt, each, part.confirm_end, part) end
    end
  end
end

local function holds_connections(dispatcher)
  for _, each in ipairs(dispatcher.pools.streams) do
    if each.dispatcher == dispatcher and not each.transaction then return true end
  end
  return false
end

---Makes a session's streams give up their own connections, and so their locks, by reading them into memory.
---@param dispatcher moonshard.Dispatcher
---@return boolean done false if there are too many rows
function stream.buffer(dispatcher)
  if not holds_connections(dispatcher) then return true end
  -- A full collection would hold up all of an nginx worker's requests.
  if not dispatcher.pools.host.watch then collectgarbage() end
  stream.reclaim(dispatcher.pools, dispatcher)
  for _, each in each_open(dispatcher.pools) do
    if each.dispatcher == dispatcher and not each.transaction then
      for _, part in ipairs(each.feeds) do pcall(each.attempt, each, part.buffer, part, BUFFER_LIMIT / #each.feeds) end
    end
  end
  return not holds_connections(dispatcher)
end

---@param dispatcher moonshard.Dispatcher
---@param why string
---@param transaction? moonshard.Transaction spares the streams outside this one
function stream.close_all(dispatcher, why, transaction)
  for _, each in each_open(dispatcher.pools) do
    if each.dispatcher == dispatcher and (not transaction or each.transaction == transaction) then each:close(why) end
  end
end

return stream
