-- One client's connection: checked messages in, buffered bytes out.
local buffer = require "string.buffer"
local frontend = require "moonshard.ffi.frontend"
local wire = require "moonshard.ffi.wire"

local clients = {}

-- A buffer keeps the size of the most that it has held. An idle client gives up those that have passed this.
local IDLE_BUFFER_BYTES = 8192

---@class moonshard.Client
---@field input string.buffer not empty if more messages are on their way
---@field output string.buffer
---@field parameters table<string, string> from the start-up packet, with `user` and `database`
---@field session moonshard.Session once it has logged in
---@field stream moonshard.standalone.Stream
---@field max_message integer bytes
---@field deadline? number for reads and writes, while it logs in
---@field process_id? integer with `secret`, what a request to cancel must name
---@field secret? string
---@field is_cancelled? boolean a request to cancel has come since the statement began
---@field is_gone boolean nothing more is read or sent
---@field must_leave boolean the server is shutting down
---@field private is_synced boolean the last message was one that ReadyForQuery answers
---@field private has_grown boolean
local Client = {}
Client.__index = Client

---@param stream moonshard.standalone.Stream
---@param deadline number for logging in
---@return moonshard.Client
function clients.new(stream, deadline)
  return setmetatable({
    stream = stream, input = buffer.new(), output = buffer.new(), parameters = {}, max_message = frontend.MAX_SMALL,
    deadline = deadline, is_gone = false, must_leave = false, is_synced = true, has_grown = false,
  }, Client)
end

---Sends all of `output`, and waits for as long as the client takes to read it.
---@return boolean sent false if the client is gone
function Client:flush()
  local output = self.output
  if #output > IDLE_BUFFER_BYTES then self.has_grown = true end
  if not self.is_gone and (#output == 0 or self.stream:send(output, self.deadline)) then return true end
  self.is_gone = true
  output:reset()
  return false
end

---Tells the client why its connection ends. It does not wait for one that has stopped reading.
---@param sqlstate string
---@param message string
function Client:fatal(sqlstate, message)
  wire.frame(self.output, "E", "SFATAL\0VFATAL\0C" .. sqlstate .. "\0M" .. message:gsub("%z", "") .. "\0\0")
  self.deadline = 0
  self:flush()
  self.is_gone = true
end

function Client:receive()
  local input, session = self.input, self.session
  if self.is_synced and #input == 0 and session and not session.busy then
    if self.must_leave and not session.block then
      return self:fatal("57P01", "terminating connection due to administrator command")
    end
    if self.has_grown and #self.output == 0 then
      self.has_grown = false
      input:free()
      self.output:free()
    end
  end
  if not self.stream:receive(input, self.deadline) then self.is_gone = true end
  if #input > IDLE_BUFFER_BYTES then self.has_grown = true end
end

---Waits for the next message, whose layout the core has checked.
---@return string? type its letter; nil if the client has left, or has been told of its fault
---@return string body
function Client:read()
  while not self.is_gone do
    local kind, body = frontend.take(self.input, self.max_message)
    if kind == nil then
      self:receive()
    elseif not kind then
      self:fatal("08P01", body)
    elseif kind == "X" then
      self.is_gone = true
    elseif kind == "p" and self.session then
      self:fatal("08P01", "invalid frontend message type 112")
    else
      -- The end of a COPY belongs to the Query or the Execute that began it.
      if kind ~= "d" and kind ~= "c" and kind ~= "f" then self.is_synced = kind == "S" or kind == "Q" or kind == "p" end
      return kind, body
    end
  end
  return nil, ""
end

---Waits for a packet that opens a connection.
---@return integer? code the protocol version, or the kind of request; nil as for `read`
---@return string body
function Client:read_startup()
  while not self.is_gone do
    local code, body = frontend.take_startup(self.input)
    if code then return code, body end
    if code == nil then self:receive() else self:fatal("08P01", body) end
  end
  return nil, ""
end

return clients
