-- Protocol messages over one socket. Whatever fails here closes it.
local buffer = require "string.buffer"
local errors = require "moonshard.errors"
local wire = require "moonshard.ffi.wire"

local channel = {}

-- The lexer and every quoted value assume these.
channel.REQUIRED_SETTINGS = { client_encoding = "UTF8", standard_conforming_strings = "on" }

local SORTS_AS_UTF8 = { UTF8 = true, SQL_ASCII = true, LATIN1 = true }

-- A buffer that grew past this is freed after use, so that idle connections stay small.
local KEPT_BUFFER_SIZE = 256 * 1024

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
---@field closed boolean
local Channel = {}
Channel.__index = Channel

---@param socket moonshard.Socket
---@param source string
---@return moonshard.Channel
function channel.new(socket, source)
  return setmetatable({
    socket = socket, source = source, output = buffer.new(), input = buffer.new(), settings = {}, closed = false,
  }, Channel)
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
  failure.position = tonumber(fields.P)
  if (fields.V or fields.S) == "ERROR" then return failure end
  self:close()
  failure.message = ('data source "%s": %s'):format(self.source, failure.message)
  error(failure, 0)
end

function Channel:flush()
  local output = self.output
  local bytes = output:get()
  if #bytes > KEPT_BUFFER_SIZE then output:free() end
  local sent, why = self.socket:send(bytes, self.deadline)
  if not sent then self:fail("connection_lost", "the connection was lost while sending: %s", why) end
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

---Waits for the next message that is not a notice, a notification or a setting.
---@param columns integer the fields that a row must have; -1 when no row is due
---@return string type
---@return string body
---@return integer rows
function Channel:receive(columns)
  local input = self.input
  while true do
    local type, body, rows = wire.take(input, columns)
    if type == nil then
      local bytes, why = self.socket:receive(self.deadline)
      if not bytes then self:fail("connection_lost", "the connection was lost: %s", why) end
      input:put(bytes --[[@as string]])
    elseif not type then
      self:fail("protocol_violation", "the server sent a malformed message")
    elseif type == "S" then
      note_setting(self, body)
    elseif type ~= "N" and type ~= "A" then
      if #body > KEPT_BUFFER_SIZE then input:set(input:get()) end
      return type, body, rows
    end
  end
end

return channel
