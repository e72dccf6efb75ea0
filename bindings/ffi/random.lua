-- UUIDs from the kernel's random source.
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"
local system_error = require "moonshard.ffi.system_error"

local random = {}

local text = ffi.new("char[?]", core.MS_UUID_MAX_LENGTH)

---@param version 4|7
---@param dashes boolean
---@return string
function random.uuid(version, dashes)
  local length = core.ms_random_uuid(text, version, dashes)
  if length == 0 then errors.raise("system", "cannot get random bytes: %s", system_error()) end
  return ffi.string(text, length)
end

return random
