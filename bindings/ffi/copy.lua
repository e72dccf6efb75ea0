-- Takes the data of COPY out of its messages.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local ffi = require "ffi"

local copy = {}

---@type any
local run = ffi.new "ms_copy_run"
local joined = buffer.new()

---Takes the whole CopyData messages that come first, if there are any.
---@param input string.buffer
---@param limit integer bytes
---@return string data
function copy.take_data(input, limit)
  local data, size = input:ref()
  core.ms_copy_unframe(data, size, joined:reserve(limit), limit, run)
  input:skip(run.taken)
  return joined:commit(run.written):get()
end

return copy
