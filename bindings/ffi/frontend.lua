-- Takes a client's messages from a string buffer, once the core has checked them.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"

local frontend = {}

local COMPLETE, PARTIAL = core.MS_FRONTEND_COMPLETE, core.MS_FRONTEND_PARTIAL
local HEADER, STARTUP_HEADER = 5, 8

local message = ffi.new("ms_frontend_message") --[[@as any]]

frontend.MAX_SMALL = core.MS_FRONTEND_MAX_SMALL

local function describe(status, limit)
  if status == core.MS_FRONTEND_BAD_TYPE then return ("invalid frontend message type %d"):format(message.type) end
  if status == core.MS_FRONTEND_BAD_LENGTH then return "invalid message length" end
  if status == core.MS_FRONTEND_BAD_BODY then return "invalid message format" end
  return ("a message of %d bytes exceeds the limit of %d: send less at a time, or raise --max-message-size")
    :format(message.size, limit)
end

---@param input string.buffer
---@param limit integer the most bytes in a body
---@return string|false|nil type its letter; nil until a whole message is there; false if it is faulty
---@return string body or what is wrong
function frontend.take(input, limit)
  local status = core.ms_frontend_next(input, #input, limit, message)
  if status == COMPLETE then return string.char(message.type), input:skip(HEADER):get(message.size) end
  if status == PARTIAL then return nil, "" end
  return false, describe(status, limit)
end

---@param input string.buffer
---@return integer|false|nil code the protocol version, or the kind of request; nil and false as for `take`
---@return string body or what is wrong
function frontend.take_startup(input)
  local status = core.ms_frontend_startup(input, #input, message)
  if status == COMPLETE then return message.type, input:skip(STARTUP_HEADER):get(message.size) end
  if status == PARTIAL then return nil, "" end
  return false, status == core.MS_FRONTEND_BAD_BODY and "invalid startup packet layout"
    or "invalid length of startup packet"
end

return frontend
