-- Protocol messages over one socket. Whatever fails here closes it.
local buffer = require "string.buffer"
local errors = require "moonshard.util.errors"
local fixed_layout = require "moonshard.util.fixed_layout"
local value = require "moonshard.util.value"
local wire = require "moonshard.ffi.wire"

local channel = {}

-- The lexer and every quoted value assume these.
channel.REQUIRED_SETTINGS = { client_encoding = "UTF8", standard_conforming_strings = "on" }

local INVALID_TEXT, IDLE_TOO_LONG = "22P02", "25P03"
local SORTS_AS_UTF8 = { UTF8 = true, SQL_ASCII = true, LATIN1 = true }

-- A buffer that grew past this is freed after use, so that idle connections stay small.
local KEPT_BUFFER_SIZE = 256 * 1024
-- Above the most that a gather may hold.
local MAX_RESULT_BYTES = 512 * 2 ^ 20
local READY, READY_SIZE = { ["Z\0\0\0\5I"] = "idle", ["Z\0\0\0\5T"] = "open" }, 6
-- An answer that came while another server was being waited for takes no longer than this to read.
local LAST_CALL_SECONDS = 0.05
-- The kernel's buffers take this much even if the server reads nothing.
local UNBLOCKED_SIZE = 16 * 1024
-- How often `on_slow` is called.
local SLOW_SECONDS = 1
local POLL_SECONDS = 0.001

---@class moonshard.Channel
---@field socket moonshard.Socket
---@field source string the data source's name
---@field output string.buffer messages not yet sent
---@field input string.buffer
---@field settings table<string, string> as the server last reported them
---@field first_settings? table<string, string> what those that changed were at first
---@field exact_text? boolean as for a cursor
---@field transcoded? boolean as for a cursor
---@field deadline? number for all sending and receiving
---@field user_deadline? moonshard.Deadline its user's; it applies when there is no `deadline`
---@field shielded? boolean the round trip must not be cancelled
---@field patience? number|false the round trip's last deadline, in place of its user's
---@field unanswered? boolean it has served before, and said nothing since the last send
---@field waiting? boolean
---@field deadlock? string|false the cycle for which the round trip is being cancelled; false once the server has obeyed
---@field on_slow? fun(seconds: number) is called by the waiting coroutine after each second in which nothing arrived,
---with the length of that silence; and with 0 while a send is blocked. It must not wait. It may
---end the round trip with `fail`.
---@field holds_gate? fun(): boolean the idle timeout in force is that of a commit gate, and not the user's
---@field secured? boolean
---@field server? moonshard.FoundServer if its source has several hosts, or a target
---@field must_stay_standby? boolean it serves as a replica
---@field received integer bytes since the last send, or since a part of a reply was handed on
---@field max_received? integer
---@field closed boolean
local Channel = {}
Channel.__index = Channel

local new_channel = fixed_layout([[
  socket source output input settings first_settings exact_text transcoded deadline user_deadline shielded patience
  unanswered waiting deadlock on_slow holds_gate secured server must_stay_standby received max_received closed
]], Channel)

---@param socket moonshard.Socket
---@param source string
---@return moonshard.Channel
function channel.new(socket, source)
  return new_channel {
    socket = socket, source = source, output = buffer.new(), input = buffer.new(), settings = {}, closed = false,
    received = 0,
  }
end

function Channel:close()
  if self.closed then return end
  self.closed = true
  self.socket:close()
end

---Closes the channel and raises an error that names the data source.
---@param name string a key of `errors.sqlstate`
---@param format string
---@param ... any
function Channel:fail(name, format, ...)
  self:close()
  local failure = errors.new(errors.sqlstate[name], ('data source "%s": %s'):format(self.source, format:format(...)))
  failure.source = self.source
  error(failure, 0)
end

---@param type string
function Channel:unexpected(type)
  self:fail("protocol_violation", "the server sent an unexpected or malformed message of type %s", type)
end

---Decodes an ErrorResponse. If it ends the connection, it is raised instead of returned.
---@param body string
---@return moonshard.Error
function Channel:server_error(body)
  local fields = {}
  for code, text in body:gmatch("(%Z)(%Z*)%z") do fields[code] = text end
  if not (fields.M and fields.C and fields.C:find("^%w%w%w%w%w$")) then self:unexpected("E") end
  local failure = errors.new(fields.C, fields.M)
  failure.source, failure.detail, failure.hint = self.source, fields.D, fields.H
  failure.position, failure.reported = tonumber(fields.P), fields
  if fields.C == INVALID_TEXT and value.is_inexact_rejected(fields.M) then
    failure.message = ("%s; %s"):format(failure.message, value.INEXACT)
  end
  if fields.C == errors.sqlstate.timeout and self.deadlock then
    failure = errors.new(errors.sqlstate.deadlock, "deadlock detected")
    failure.source, failure.detail, self.deadlock = self.source, self.deadlock --[[@as string]], false
  elseif fields.C == errors.sqlstate.timeout then
    failure.message = self.user_deadline and self.user_deadline.reason or fields.M
  end
  if (fields.V or fields.S) == "ERROR" then return failure end
  self:close()
  if fields.C == IDLE_TOO_LONG and self.holds_gate and self.holds_gate() then
    failure = errors.new(errors.sqlstate.serialization_failure, "taking a consistent snapshot took too long; try again")
    failure.source, failure.lost_snapshot = self.source, true
  end
  failure.message = ('data source "%s": %s'):format(self.source, failure.message)
  failure.unanswered = self.unanswered and failure.sqlstate:find "^57P" ~= nil
  error(failure, 0)
end

local function deadline_of(self)
  return self.deadline or self.patience or self.user_deadline and self.user_deadline.deadline or nil
end

local function is_cancellable(self)
  return self.user_deadline and not self.shielded and not self.deadline
end

local function lose(self, what, why, was_sent)
  local reason = is_cancellable(self) and self.user_deadline.reason
  self:close()
  local failure = errors.new(reason and errors.sqlstate.timeout or errors.sqlstate.connection_lost,
    ('data source "%s": %s: %s'):format(self.source, reason or what, reason and "the server did not answer" or why))
  failure.source, failure.abandoned = self.source, reason and was_sent
  failure.unanswered = self.unanswered and not reason and why ~= "timeout"
  error(failure, 0)
end

---@return fun(): string? gives_up for a socket's `send`
local function while_blocked(self)
  return function()
    local ok, failure = pcall(self.on_slow, 0)
    return not ok and (tostring(failure):gsub('^data source ".-": ', "")) or nil
  end
end

---@param is_one_way? boolean the server will not answer, as with the data of COPY
function Channel:flush(is_one_way)
  self.received = 0
  local output, socket, size = self.output, self.socket, #self.output
  -- LuaJIT hashes only some bytes of a long string, so pipelines that differ in one value are slow to make strings of.
  if socket.send_at_once and size <= KEPT_BUFFER_SIZE and socket:send_at_once(output) then return end
  local bytes = output:get()
  if size > KEPT_BUFFER_SIZE then output:free() end
  local gives_up = size > UNBLOCKED_SIZE and self.on_slow and while_blocked(self) or nil
  local sent, why = self.socket:send(bytes, deadline_of(self), gives_up, is_one_way)
  if sent then return end
  if why == "timeout" and is_cancellable(self) then self.user_deadline:ring() end
  lose(self, "the connection was lost while sending", why, false)
end

local function overflow(self, limit)
  self:close()
  self.input:free()
  local failure = errors.new(errors.sqlstate.limit_exceeded, ('data source "%s": the result is over %d bytes: '
    .. "narrow it, stream it with session:rows, or raise max-result-bytes"):format(self.source, limit))
  failure.source, failure.abandoned = self.source, true
  error(failure, 0)
end

local function receive_bytes(self)
  local on_slow, silence = self.on_slow, 0
  while true do
    local bytes, why = self.socket:receive(deadline_of(self), on_slow and SLOW_SECONDS, true)
    if why ~= "quiet" or not on_slow then return bytes, why end
    silence = silence + SLOW_SECONDS
    on_slow(silence)
  end
end

-- May return with nothing new.
local function await_bytes(self)
  self.waiting = true
  local bytes, why = receive_bytes(self)
  self.waiting = false
  if bytes then
    self.input:put(bytes)
    self.received = self.received + #bytes
    local limit = self.max_received or MAX_RESULT_BYTES
    if self.received > limit then overflow(self, limit) end
  elseif why ~= "timeout" or self.patience or not is_cancellable(self) then
    lose(self, "the connection was lost", why, true)
  elseif not self.user_deadline:ring() then
    self.patience = self.user_deadline.host.now() + LAST_CALL_SECONDS
  end
end

---@param type string
---@param body string
function Channel:send(type, body)
  wire.frame(self.output, type, body)
  self:flush()
end

local function note_setting(self, body)
  local name, setting = body:match("^(%Z+)%z(%Z*)%z$")
  if not name then self:unexpected("S") end
  local required = channel.REQUIRED_SETTINGS[name]
  if required and setting ~= required then self:fail("refused", "%s must be %s, not %s", name, required, setting) end
  if self.must_stay_standby and name == "in_hot_standby" and setting == "off" then
    self:fail("connection_lost", "the replica has been promoted")
  end
  if self.settings[name] then
    self.first_settings = self.first_settings or {}
    self.first_settings[name] = self.first_settings[name] or self.settings[name]
  end
  self.settings[name] = setting
  if name == "DateStyle" then self.exact_text = setting:sub(1, 3) == "ISO" end
  if name == "server_encoding" then self.transcoded = not SORTS_AS_UTF8[setting] or nil end
end

---@return boolean unchanged every setting that the server reports is as it was at first
function Channel:has_first_settings()
  if not self.first_settings then return true end
  for name, setting in pairs(self.first_settings) do
    if self.settings[name] ~= setting then return false end
  end
  self.first_settings = nil
  return true
end

---Waits if nothing is unread, and then answers as `wire.take_reply`. Without a tag, nothing was taken.
---@param columns integer
---@return string? tag
---@return string rows
---@return integer count
function Channel:receive_reply(columns)
  local input = self.input
  if #input == 0 then await_bytes(self) end
  if #input > KEPT_BUFFER_SIZE then return nil, "", 0 end
  local tag, rows, count = wire.take_reply(input, columns)
  if tag then self.unanswered = false end
  return tag, rows, count
end

---Waits for some bytes, then tries `wire.skip_replies`.
---@param count integer
---@return boolean dropped
function Channel:skip_replies(count)
  if #self.input == 0 then await_bytes(self) end
  if #self.input > KEPT_BUFFER_SIZE or not wire.skip_replies(self.input, count) then return false end
  self.unanswered = false
  return true
end

---Takes a ReadyForQuery, if nothing else is left and its transaction has not failed.
---@return "idle"|"open"|nil status
function Channel:take_ready()
  local input = self.input
  local status = #input == READY_SIZE and READY[input:tostring()] or nil
  if status then input:reset() end
  return status
end

---Waits for the next message that is not a notice, a notification or a setting.
---@param columns integer the fields that a row must have; -1 when no row is due
---@param is_polling? boolean the type is "" if no whole message has arrived
---@return string type
---@return string body
---@return integer rows
function Channel:receive(columns, is_polling)
  local input = self.input
  while true do
    local type, body, rows = wire.take(input, columns)
    if type == nil then
      if is_polling then return "", "", 0 end
      await_bytes(self)
    elseif not type then
      self:fail("protocol_violation", "the server sent a malformed message")
    elseif type == "S" then
      note_setting(self, body)
    elseif type == "N" then
      local inbox = self.user_deadline and self.user_deadline.notices
      if inbox then inbox:add(body, self.source) end
    elseif type ~= "A" then
      if #body > KEPT_BUFFER_SIZE then input:set(input:get()) end
      if type ~= "E" then self.unanswered = false end
      return type, body, rows
    end
  end
end

---Like `receive`, but waits only for a moment. A lost connection is left for the next send to find.
---@return string? type
---@return string body
function Channel:poll()
  self.input:put(self.socket:receive(deadline_of(self), POLL_SECONDS) or "")
  local type, body = self:receive(-1, true)
  return type ~= "" and type or nil, body
end

return channel
