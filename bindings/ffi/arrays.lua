-- Builds one text[] literal for each column from batches of rows.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local arrays = {}

local MAX_COLUMNS = core.MS_WIRE_MAX_COLUMNS
local columns = ffi.new("ms_arrays_column[?]", MAX_COLUMNS) --[[@as any]]

---@param width integer
---@return string.buffer[] builders
function arrays.begin(width)
  local builders = {}
  for i = 1, width do builders[i] = buffer.new() end
  return builders
end

---@param builders string.buffer[]
---@param bytes string consecutive DataRow messages
---@param longest integer[] raised to the length of each column's longest field
function arrays.append(builders, bytes, longest)
  local width = #builders
  if width > MAX_COLUMNS or not core.ms_arrays_measure(bytes, #bytes, width, columns) then
    errors.raise("protocol_violation", "a row does not have the %d columns of its result", width)
  end
  for i = 1, width do columns[i - 1].data = builders[i]:reserve(tonumber(columns[i - 1].size) --[[@as integer]]) end
  core.ms_arrays_write(bytes, #bytes, width, columns)
  for i = 1, width do
    builders[i]:commit(tonumber(columns[i - 1].size) --[[@as integer]])
    longest[i] = math.max(longest[i] or 0, columns[i - 1].longest)
  end
end

---Frees the builder.
---@param builder string.buffer
---@return string literal
function arrays.finish(builder)
  if #builder == 0 then return "{}" end
  -- Every item follows a comma, and the first one's becomes the brace.
  builder:put("}"):ref()[0] = ("{"):byte()
  local literal = builder:tostring()
  builder:free()
  return literal
end

return arrays
