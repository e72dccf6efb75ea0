-- Reads integers, times and uuids from text, and hashes strings as Java does.
local core = require "moonshard.ffi.core"
local ffi = require "ffi"

local key = {}

local integer = ffi.new("int64_t[1]")
local time = ffi.new("ms_key_time") --[[@as table]]
local uuid = ffi.new("char[?]", core.MS_KEY_UUID_LENGTH)

---@param text string
---@return integer? int64
function key.read_integer(text)
  if core.ms_key_read_integer(text, #text, integer) then return integer[0] end
  return nil
end

---@param text string
---@return integer? micros int64: the date and time as written, since 1970
---@return boolean? has_time
---@return integer? offset seconds east of UTC, if the text has one
function key.read_time(text)
  if not core.ms_key_read_time(text, #text, time) then return nil end
  return time.micros, time.has_time, time.has_offset and time.offset or nil
end

---@param text string
---@return string? uuid in lower case, with hyphens
function key.read_uuid(text)
  if core.ms_key_read_uuid(text, #text, uuid) then return ffi.string(uuid, core.MS_KEY_UUID_LENGTH) end
  return nil
end

---@param text string
---@return integer
function key.hash_string(text)
  return core.ms_key_hash_string(text, #text)
end

return key
