-- Writes the rows of a query as COPY TO does.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local copy_out = {}

---@type any
local format = ffi.new "ms_copy_out_format"
local out = buffer.new()

---@class moonshard.LineFormat
---@field is_csv boolean
---@field delimiter string one byte, like the next two
---@field quote string
---@field escape string
---@field null string

local function written(size)
  if size == 0 then errors.raise("protocol_violation", "a row does not have the columns of its result") end
  return (out:commit(tonumber(size) --[[@as integer]]):get())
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
