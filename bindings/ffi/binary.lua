-- Converts values of the common built-in types between PostgreSQL's text and binary formats.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local binary = {}

local KEPT_BUFFER_SIZE, LARGEST_OUTPUT = 256 * 1024, 2 ^ 30
local output = buffer.new()
local row_types = ffi.new("uint32_t[?]", core.MS_WIRE_MAX_COLUMNS) --[[@as any]]
local declined_column = ffi.new("int32_t[1]") --[[@as any]]

local function convert(write, first, bytes)
  local room = 2 * #bytes + 64
  local size = write(first, bytes, #bytes, output:reserve(room), room)
  while size == core.MS_BINARY_NO_ROOM do
    if room >= LARGEST_OUTPUT then errors.raise("limit_exceeded", "a converted value would be larger than 1 GB") end
    room = math.min(4 * room, LARGEST_OUTPUT)
    size = write(first, bytes, #bytes, output:reserve(room), room)
  end
  local converted = size >= 0 and output:commit(size):get() or nil
  if room > KEPT_BUFFER_SIZE then output:free() end
  return converted
end

---@param oid integer
---@return boolean
function binary.knows(oid)
  return core.ms_binary_knows(oid)
end

---@param oid integer
---@param bytes string
---@return string? text nil if it takes a server to convert the value, or to say what is wrong with it
function binary.to_text(oid, bytes)
  return convert(core.ms_binary_to_text, oid, bytes)
end

---@param oid integer
---@param text string as a server prints it
---@return string? bytes nil if it takes a server
function binary.from_text(oid, text)
  return convert(core.ms_binary_from_text, oid, text)
end

local function write_rows(width, bytes, size, space, room)
  return core.ms_binary_rows(bytes, size, width, row_types, space, room, declined_column)
end

---@param bytes string consecutive DataRow messages
---@param types integer[] by column; 0 leaves it as it is
---@return string? bytes nil if a value takes a server
---@return integer? column that value's
function binary.rows(bytes, types)
  assert(#types <= core.MS_WIRE_MAX_COLUMNS)
  for i = 1, #types do row_types[i - 1] = types[i] end
  local converted = convert(write_rows, #types, bytes)
  if converted then return converted end
  if declined_column[0] < 0 then
    errors.raise("protocol_violation", "a row does not have the %d columns of its result", #types)
  end
  return nil, declined_column[0] + 1
end

return binary
