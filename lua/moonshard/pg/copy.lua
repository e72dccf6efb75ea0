-- COPY FROM STDIN and COPY TO STDOUT on one connection. When a call raises, the copy is over, and the connection is
-- closed or ready for more.
--
-- The statement goes as a simple Query. In the extended protocol, a server ignores a Sync or answers it depending on
-- how early the copy fails, so a client cannot tell how many answers are due.
local copy_data = require "moonshard.ffi.copy"
local errors = require "moonshard.util.errors"
local wire = require "moonshard.ffi.wire"

local copy = {}

local NO_SYNC = ""
-- A server reports a bad row at once, and then discards the rest. Looking for that costs a millisecond.
local BYTES_BETWEEN_LOOKS = 8 * 2 ^ 20
local CHUNK_BYTES = 64 * 1024

---@class moonshard.Copy
---@field connection moonshard.Connection
---@field count? integer how many rows were copied, once it has ended well
---@field is_over boolean

---@class moonshard.CopyIn: moonshard.Copy
---@field unchecked integer bytes sent since the last look for an error
---@field has_all_data? boolean
local CopyIn = {}
CopyIn.__index = CopyIn

---@class moonshard.CopyOut: moonshard.Copy
local CopyOut = {}
CopyOut.__index = CopyOut

-- Reads from the message that ends the statement up to ReadyForQuery.
---@return moonshard.Error? failure
local function conclude(self, type, body)
  local connection, failure, count = self.connection, nil, nil
  self.is_over = true
  if type == "E" then
    failure = connection.channel:server_error(body)
  elseif type == "C" then
    count = wire.tag_count(body:sub(1, -2))
  else
    connection.channel:unexpected(type)
  end
  local late_failure = connection:finish()
  if failure or late_failure then return failure or late_failure end
  self.count, connection.completed = count, connection.completed + 1
  return nil
end

local function conclude_or_raise(self, type, body)
  local failure = conclude(self, type, body)
  if failure then error(failure, 0) end
end

local function start(connection, sql, response, class)
  assert(connection.asked == 0 and connection.status ~= "busy", "COPY cannot share a pipeline")
  if sql:find("\0", 1, true) then errors.raise("bad_encoding", 'invalid byte sequence for encoding "UTF8": 0x00') end
  local self, channel = setmetatable({ connection = connection, is_over = false }, class), connection.channel
  wire.frame(channel.output, "Q", sql .. "\0")
  connection:flush(false, NO_SYNC)
  local type, body
  -- Portals and statements may have been closed ahead of it.
  repeat type, body = channel:receive(-1) until type ~= "3"
  if type == "E" then conclude_or_raise(self, type, body) end
  if type ~= response then channel:unexpected(type) end
  return self
end

---Begins a copy to the server. Until it is over, the connection can do nothing else.
---@param connection moonshard.Connection with no request queued
---@param sql string one COPY ... FROM STDIN
---@return moonshard.CopyIn
function copy.from_stdin(connection, sql)
  local self = start(connection, sql, "G", CopyIn)
  self.unchecked = 0
  return self
end

---Gives up: the server stores none of the rows, and an open transaction fails. Never raises.
---@param reason string for the server's log
function CopyIn:abort(reason)
  if self.is_over then return end
  self.is_over = true
  local channel = self.connection.channel
  local ok = pcall(function()
    wire.frame(channel.output, "f", reason:gsub("%z", " ") .. "\0")
    self.connection:flush(true, NO_SYNC)
    conclude(self, channel:receive(-1))
  end)
  if not ok then channel:close() end
end

local function check_time(self)
  assert(not self.is_over, "the copy is over")
  local deadline = self.connection.channel.user_deadline
  local failure = deadline and deadline:failure()
  if not failure then return end
  self:abort(failure.message)
  error(failure, 0)
end

---Waits for as long as the server is behind. It may raise the server's error for earlier data.
---@param data string need not end where a row does
function CopyIn:send(data)
  check_time(self)
  local channel = self.connection.channel
  wire.frame(channel.output, "d", data)
  channel:flush(true)
  self.unchecked = self.unchecked + #data
  if self.unchecked < BYTES_BETWEEN_LOOKS then return end
  self.unchecked = 0
  local type, body = channel:poll()
  if type == "E" then conclude_or_raise(self, type, body) elseif type then channel:unexpected(type) end
end

---Tells the server that no more data follows, without waiting for it. Only `finish` may follow.
function CopyIn:end_data()
  check_time(self)
  self.connection.channel:send("c", "")
  self.has_all_data = true
end

---Ends the data, and raises the server's error if it has one. Outside a transaction block this commits.
---@return integer count
function CopyIn:finish()
  if not self.has_all_data then self:end_data() end
  conclude_or_raise(self, self.connection.channel:receive(-1))
  return self.count or 0
end

---Begins a copy from the server. Until it is over, the connection can do nothing else.
---@param connection moonshard.Connection with no request queued
---@param sql string one COPY ... TO STDOUT
---@return moonshard.CopyOut
function copy.to_stdout(connection, sql)
  return start(connection, sql, "H", CopyOut)
end

---@return string? chunk one or more whole rows; nil after the last
function CopyOut:next()
  if self.is_over then return nil end
  local channel = self.connection.channel
  channel.received = 0
  local type, body = channel:receive(-1)
  if type == "d" then return body .. copy_data.take_data(channel.input, CHUNK_BYTES) end
  if type == "c" then type, body = channel:receive(-1) end
  conclude_or_raise(self, type, body)
  return nil
end

---Stops early. The protocol has no message for that, so it costs the connection.
function CopyOut:close()
  if self.is_over then return end
  self.is_over = true
  self.connection:cancel()
end

return copy
