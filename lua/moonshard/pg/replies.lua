-- A connection's methods that read the replies to its pipeline.
local FIRST_USER_OID = require("moonshard.catalog").FIRST_USER_OID
local wire = require "moonshard.ffi.wire"

---@class moonshard.Replies
local Replies = {}

local NO_COLUMNS = {}
local NO_SUCH_STATEMENT = "26000"
-- A wait that was cut short, or a lack of resources: no fault of a prepared statement's age.
local NOT_STALE = { ["40"] = true, ["53"] = true, ["55"] = true, ["57"] = true }

-- A statement's replies describe the same columns every time, so they share one read-only list.
local columns_described_by = setmetatable({}, { __mode = "v" })

---@class moonshard.Batch
---@field bytes string consecutive DataRow messages
---@field count integer

---@class moonshard.Reply
---@field columns moonshard.ResultColumn[] shared: do not change
---@field tag? string
---@field count? integer
---@field param_types? integer[] only for a description
---@field exact_text? boolean as for a cursor
---@field transcoded? boolean as for a cursor
---@field unfinished? boolean more rows follow
---@field [integer] moonshard.Batch

-- The OID of a user's type means something else on each source, so such columns say where they are from.
local function read_columns(self, body)
  local columns = columns_described_by[body]
  if columns then return columns end
  local source = self.source.name
  local own_key = source .. "\0" .. body
  columns = columns_described_by[own_key] or wire.columns(body) or self.channel:unexpected("T")
  for _, column in ipairs(columns) do
    if column.type >= FIRST_USER_OID then column.source, body = source, own_key end
  end
  columns_described_by[body] = columns
  return columns
end

-- It has room for all its fields and a cursor's, since growing a table costs several times as much as making it.
local function new_reply(self, columns, tag, count, batch)
  local channel = self.channel
  return {
    batch, columns = columns, tag = tag or "", count = count, position = 0,
    exact_text = channel.exact_text == true and not self.inexact, transcoded = channel.transcoded,
  }
end

---Reads as far as BindComplete. Up to there, a prepared statement has done nothing.
---@return moonshard.Error? failure
local function read_binding(self, entry)
  local channel = self.channel
  local type, body
  repeat type, body = channel:receive(-1) until type ~= "t" and type ~= "T" and type ~= "1" and type ~= "3"
  if type == "2" then return nil end
  if type ~= "E" then channel:unexpected(type) end
  local failure = channel:server_error(body)
  if not NOT_STALE[failure.sqlstate:sub(1, 2)] then
    failure.can_retry = true
    if failure.sqlstate == NO_SUCH_STATEMENT then self.prepared:note_loss(entry) end
  end
  if failure.can_retry or entry.must_succeed then self.prepared:drop(entry) end
  return failure
end

-- The commonest reply, without a loop or a message's worth of garbage.
local function read_at_once(self, columns)
  local tag, bytes, count = self.channel:receive_reply(#columns)
  if not tag then return nil end
  self.completed = self.completed + 1
  return (new_reply(self, columns, tag, wire.tag_count(tag), count > 0 and { bytes = bytes, count = count } or nil))
end

---@return moonshard.Error? failure
local function skip_unread(self)
  local unread = self.unread
  self.unread = nil
  while unread[self.answered + 1] do
    unread[self.answered + 1] = nil
    local reply, failure = self:read()
    if not reply then return failure end
  end
  self.unread = next(unread) and unread
end

---Reads the reply to the next queued request. A failure ends the pipeline; `finish` is still due.
---Raises only if the connection is lost.
---@param self moonshard.Connection
---@param known_columns? moonshard.ResultColumn[] to go on with an unfinished reply
---@param byte_limit? integer|false returns an unfinished reply once it holds this much
---@return moonshard.Reply? reply
---@return moonshard.Error? failure
function Replies.read(self, known_columns, byte_limit)
  local channel = self.channel
  local reply, width, param_types, entry = nil, -1, nil, nil
  if channel.user_deadline and self.round ~= channel.user_deadline.round then channel.user_deadline:enlist(self) end
  if known_columns then
    reply, width = { columns = known_columns }, #known_columns
  else
    local earlier_failure = self.unread and skip_unread(self)
    if earlier_failure then return nil, earlier_failure end
    self.answered = self.answered + 1
    entry, self.due[self.answered] = self.due[self.answered], nil
    local validated = self.validated[self.answered]
    if validated then
      self.validated[self.answered] = nil
      local failure = read_binding(self, validated)
      if failure then return nil, failure end
      validated.columns = NO_COLUMNS
    end
  end
  if entry then
    local whole = entry.columns and read_at_once(self, entry.columns)
    if whole then return whole end
    local failure = read_binding(self, entry)
    if failure then return nil, failure end
    if entry.columns then reply, width = new_reply(self, entry.columns), #entry.columns end
  end
  while true do
    local type, body, rows = channel:receive(width)
    if type == "D" and reply then
      reply[#reply + 1] = { bytes = body, count = rows }
      byte_limit = byte_limit and byte_limit - #body
      if byte_limit and byte_limit <= 0 then break end
    elseif type == "s" and reply then
      break
    elseif (type == "T" or type == "n") and not reply then
      local columns = NO_COLUMNS
      if type == "T" then
        columns = read_columns(self, body)
        width = #columns
      end
      if param_types then return { columns = columns, param_types = param_types } end
      if entry then entry.columns = columns end
      reply = new_reply(self, columns)
    elseif type == "C" and reply and body:byte(-1) == 0 then
      reply.tag = body:sub(1, -2)
      reply.count, self.completed = wire.tag_count(reply.tag), self.completed + 1
      return reply
    elseif type == "I" and reply then
      return reply
    elseif type == "E" then
      if entry and entry.must_succeed then self.prepared:drop(entry) end
      return nil, channel:server_error(body)
    elseif type == "t" and not reply then
      param_types = wire.param_types(body) or channel:unexpected(type)
    elseif type == "G" or type == "H" or type == "W" then
      channel:fail("refused", "COPY to or from the client is not supported")
    elseif type ~= "3" and (reply or (type ~= "1" and type ~= "2")) then
      channel:unexpected(type)
    end
  end
  reply.unfinished, channel.received = true, 0
  return reply
end

---Drops the replies to the next requests in one step. If any needs a closer look, it drops none, and `read` is due.
---@param self moonshard.Connection
---@param count integer
---@return boolean dropped
function Replies.skip(self, count)
  local channel, due, first, last = self.channel, self.due, self.answered + 1, self.answered + count
  local validated = self.validated
  if self.unread then return false end
  for i = first, last do
    if due[i] and not due[i].columns or validated[i] and not validated[i].columns then return false end
  end
  if channel.user_deadline and self.round ~= channel.user_deadline.round then channel.user_deadline:enlist(self) end
  if not channel:skip_replies(count) then return false end
  for i = first, last do due[i], validated[i] = nil, nil end
  self.answered, self.completed = last, self.completed + count
  return true
end

return Replies
