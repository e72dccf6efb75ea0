-- Reads and writes batches: strings of consecutive DataRow messages.
local bit = require "bit"
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"
local null = require "moonshard.util.null"

local rows = {}

local MAX_COLUMNS = core.MS_WIRE_MAX_COLUMNS
local fields = ffi.new("ms_rows_field[?]", MAX_COLUMNS) --[[@as any]]
local characters = ffi.typeof("const char *")
local output = buffer.new()
local KEPT_BUFFER_SIZE = 256 * 1024

local function malformed(width)
  errors.raise("protocol_violation", "a row does not have the %d columns of its result", width)
end

---Finds the fields of one row, for `rows.text`. They last until the next call: do not yield in between.
---@param bytes string
---@param offset integer 0 for the first row
---@param width integer the number of columns
---@return integer next_offset
function rows.locate(bytes, offset, width)
  local stop = width <= MAX_COLUMNS and core.ms_rows_fields(bytes, #bytes, offset, width, fields) or 0
  if stop == 0 then malformed(width) end
  return stop
end

---@param bytes string
---@param column integer from 1, in the row located last
---@return string? text nil for NULL
function rows.text(bytes, column)
  local field = fields[column - 1]
  if field.length < 0 then return nil end
  -- Not a tail call: the JIT gives up on a trace with many of those.
  return (bytes:sub(field.start + 1, field.start + field.length))
end

---Hands a field to `read` without making a string of it.
---@param bytes string
---@param column integer from 1, in the row located last
---@param read fun(text: ffi.cdata*, size: integer): any
---@return any value NULL for NULL
function rows.read_with(bytes, column, read)
  local field = fields[column - 1]
  if field.length < 0 then return null end
  return (read(ffi.cast(characters, bytes) + field.start, field.length))
end

---@param bytes string
---@param column integer from 1, in the row located last
---@return integer? value nil unless it is an integer of at most 14 digits
function rows.short_integer(bytes, column)
  local value = core.ms_rows_short_integer(bytes, fields, column - 1)
  return value == value and value or nil
end

---@param bytes string at least one row
---@param width integer the number of columns
---@param kept integer
---@return string bytes the same rows with only their first `kept` columns
function rows.project(bytes, width, kept)
  local size = core.ms_rows_project(bytes, #bytes, width, kept, (output:reserve(#bytes)))
  if size == 0 then malformed(width) end
  local projected = output:commit(size):get()
  if #bytes > KEPT_BUFFER_SIZE then output:free() end
  return projected
end

local function int16(n)
  return string.char(bit.band(bit.rshift(n, 8), 255), bit.band(n, 255))
end

local function int32(n)
  return int16(bit.rshift(n, 16)) .. int16(n)
end

---@param row (string|lightuserdata)[]
---@param width integer
---@return string message
function rows.encode(row, width)
  local parts = { int16(width) }
  for i = 1, width do
    local text = row[i]
    parts[i + 1] = (text == nil or text == null) and int32(-1) or int32(#text) .. text
  end
  local body = table.concat(parts)
  return "D" .. int32(#body + 4) .. body
end

return rows
