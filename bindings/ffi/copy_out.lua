-- Writes the rows of a query as COPY TO does.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local copy_out = {}

---@type any
local format = ffi.new "ms_copy_out_format"
local out = buffer.new()

local MAX_COLUMNS, NULL_TEXT = core.MS_WIRE_MAX_COLUMNS, "\\N"
---@type any
local lengths = ffi.new("int32_t[?]", MAX_COLUMNS)
---@type any
local plain_text = ffi.new "ms_copy_out_format"
plain_text.longest, plain_text.delimiter = lengths, ("\t"):byte()

---@class moonshard.LineFormat
---@field is_csv boolean
---@field delimiter string one byte, like the next two
---@field quote string
---@field escape string
---@field null string

local function checked(size)
  if size == 0 then errors.raise("protocol_violation", "a row does not have the columns of its result") end
  return tonumber(size) --[[@as integer]]
end

local function written(size)
  return (out:commit(checked(size)):get())
end

---@param options moonshard.LineFormat
---@param forced string a byte for each column: 1 if CSV always quotes it, else 0
---@param batch moonshard.Batch
---@return string lines
function copy_out.lines(options, forced, batch)
  if batch.count == 0 then return "" end
  format.null_text, format.null_size, format.forced, format.width = options.null, #options.null, forced, #forced
  format.is_csv, format.delimiter = options.is_csv, options.delimiter:byte()
  format.quote, format.escape = options.quote:byte(), options.escape:byte()
  local room = out:reserve(2 * #batch.bytes + batch.count * #forced * #options.null)
  return written(core.ms_copy_out_lines(format, batch.bytes, #batch.bytes, room))
end

---Writes rows in the text format with its default options.
---@param lines string.buffer gets a line for each row
---@param bytes string consecutive DataRow messages, at least one
---@param width integer
---@param longest integer[] raised to the length of each column's longest field
function copy_out.append_text(lines, bytes, width, longest)
  assert(width <= MAX_COLUMNS)
  for i = 1, width do lengths[i - 1] = longest[i] or 0 end
  plain_text.null_text, plain_text.null_size, plain_text.width = NULL_TEXT, #NULL_TEXT, width
  -- A NULL takes four bytes in a row, so its text needs no room of its own.
  lines:commit(checked(core.ms_copy_out_lines(plain_text, bytes, #bytes, (lines:reserve(2 * #bytes)))))
  for i = 1, width do longest[i] = lengths[i - 1] end
end

---@param hex string as `encode(..., 'hex')` gives it
---@return string bytes
function copy_out.unhex(hex)
  local size = math.floor(#hex / 2)
  core.ms_copy_out_unhex(hex, #hex, (out:reserve(size)))
  return (out:commit(size):get())
end

---@param records string one or more results of `record_send`
---@return string tuples in COPY's binary format
function copy_out.tuples(records)
  return written(core.ms_copy_out_tuples(records, #records, (out:reserve(#records))))
end

return copy_out
