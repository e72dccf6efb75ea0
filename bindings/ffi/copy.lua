-- The data of COPY: writes rows in its text format, and takes it out of its messages.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local copy = {}

local MAX_COLUMNS = core.MS_WIRE_MAX_COLUMNS
---@type any, any
local lengths, run = ffi.new("int32_t[?]", MAX_COLUMNS), ffi.new("ms_copy_run")
local joined = buffer.new()

---@param out string.buffer gets a line for each row
---@param bytes string consecutive DataRow messages, at least one
---@param width integer
---@param longest integer[] raised to the length of each column's longest field
function copy.append_text(out, bytes, width, longest)
  assert(width <= MAX_COLUMNS)
  for i = 1, width do lengths[i - 1] = longest[i] or 0 end
  local size = tonumber(core.ms_copy_text(bytes, #bytes, width, lengths, (out:reserve(2 * #bytes)))) --[[@as integer]]
  if size == 0 then errors.raise("protocol_violation", "a row does not have the %d columns of its result", width) end
  out:commit(size)
  for i = 1, width do longest[i] = lengths[i - 1] end
end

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
