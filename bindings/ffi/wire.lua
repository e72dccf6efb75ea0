-- PostgreSQL's protocol over string buffers: appends requests to one, takes replies from another.
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local wire = {}

local MAX_PARAMS, MAX_COLUMNS = core.MS_WIRE_MAX_PARAMS, core.MS_WIRE_MAX_COLUMNS
local MAX_MESSAGE = core.MS_WIRE_MAX_MESSAGE
local COMPLETE, PARTIAL = core.MS_WIRE_COMPLETE, core.MS_WIRE_PARTIAL
local HEADER = 5
-- More than any message's header, terminators and counts.
local OVERHEAD = 16

---@type any, any, any, any
local oids, values, described, message =
  ffi.new("uint32_t[?]", MAX_PARAMS), ffi.new("ms_wire_value[?]", MAX_PARAMS),
  ffi.new("ms_wire_column[?]", MAX_COLUMNS), ffi.new("ms_wire_message")
local plain = ffi.new("ms_wire_reply") --[[@as any]]

wire.MAX_PARAMS = MAX_PARAMS
wire.SYNC = "S\0\0\0\4"
wire.TERMINATE = "X\0\0\0\4"

local function reserve(out, size)
  if size + OVERHEAD > MAX_MESSAGE then errors.raise("limit_exceeded", "a statement or its parameters exceed 1 GB") end
  return out:reserve(size + OVERHEAD)
end

local function commit(out, size)
  assert(size ~= 0, "the message cannot be encoded")
  out:commit(tonumber(size))
end

---@param out string.buffer
---@param type string one letter; empty for the start-up message
---@param body string
function wire.frame(out, type, body)
  local space, capacity = reserve(out, #body)
  commit(out, core.ms_wire_frame(space, capacity, type:byte() or 0, body, #body))
end

---@param out string.buffer
---@param statement string
---@param sql string
---@param types? table<integer, integer> oids; the server infers the others
---@param type_count integer at most `MAX_PARAMS`
function wire.parse(out, statement, sql, types, type_count)
  assert(type_count <= MAX_PARAMS)
  for i = 1, type_count do oids[i - 1] = types and types[i] or 0 end
  local space, capacity = reserve(out, #statement + #sql + 4 * type_count)
  local size = core.ms_wire_parse(space, capacity, statement, sql, #sql, oids, type_count)
  if size == 0 then errors.raise("bad_encoding", 'invalid byte sequence for encoding "UTF8": 0x00') end
  commit(out, size)
end

---@param out string.buffer
---@param portal string
---@param statement string
---@param texts table<integer, string?> nil is NULL
---@param count integer at most `MAX_PARAMS`
function wire.bind(out, portal, statement, texts, count)
  assert(count <= MAX_PARAMS)
  local size = #portal + #statement + 4 * count
  for i = 1, count do
    local text, value = texts[i], values[i - 1]
    if text then
      value.text, value.length = text, #text
      size = size + #text
    else
      value.length = -1
    end
  end
  local space, capacity = reserve(out, size)
  commit(out, core.ms_wire_bind(space, capacity, portal, statement, values, count))
end

local function int16(number)
  return string.char(bit.band(bit.rshift(number, 8), 255), bit.band(number, 255))
end

---`bind` of the unnamed statement to values in their binary form. The result is still text.
---@param out string.buffer
---@param portal string
---@param list (string|false)[] false for NULL
function wire.bind_binary(out, portal, list)
  assert(#list <= MAX_PARAMS)
  local parts = { portal .. "\0\0" .. int16(1) .. int16(1) .. int16(#list) }
  for i, bytes in ipairs(list) do
    local length = bytes and #bytes or -1
    parts[i + 1] = int16(bit.rshift(length, 16)) .. int16(length) .. (bytes or "")
  end
  wire.frame(out, "B", table.concat(parts) .. int16(0))
end

---`bind` of one value to the unnamed portal. It has no loop, which would end the caller's trace.
---@param out string.buffer
---@param statement string
---@param text string|string.buffer
function wire.bind_one(out, statement, text)
  local space, capacity = reserve(out, #statement + #text + 4)
  values[0].text, values[0].length = text, #text
  commit(out, core.ms_wire_bind(space, capacity, "", statement, values, 1))
end

---@param out string.buffer
---@param kind "S"|"P" statement or portal
---@param name string
function wire.describe(out, kind, name)
  local space, capacity = reserve(out, #name)
  commit(out, core.ms_wire_describe(space, capacity, kind:byte(), name))
end

---@param out string.buffer
---@param portal string
---@param row_limit integer 0 for all rows
function wire.execute(out, portal, row_limit)
  local space, capacity = reserve(out, #portal)
  commit(out, core.ms_wire_execute(space, capacity, portal, row_limit))
end

---Takes the first message. A run of DataRows comes as one, headers included.
---@param input string.buffer
---@param columns integer the fields that a row must have; -1 when no row is due
---@return string|false|nil type nil until a whole message is there; false if it is malformed
---@return string body
---@return integer rows
function wire.take(input, columns)
  local status = core.ms_wire_next(input, #input, columns, message)
  if status == PARTIAL then return nil, "", 0 end
  if status ~= COMPLETE then return false, "", 0 end
  if message.rows > 0 then return "D", input:get(message.size), message.rows end
  return string.char(message.type), input:skip(HEADER):get(message.size - HEADER), 0
end

---Takes a prepared statement's reply in one step, if all of it is there and it holds nothing unusual.
---@param input string.buffer
---@param columns integer
---@return string? tag
---@return string rows consecutive DataRows
---@return integer count
function wire.take_reply(input, columns)
  if not core.ms_wire_plain_reply(input, #input, columns, plain) then return nil, "", 0 end
  local rows = input:skip(plain.rows_start):get(plain.rows_size)
  local tag = input:skip(HEADER):get(plain.tag_size)
  input:skip(1)
  return tag, rows, plain.rows
end

---Drops several whole replies in one step, if they are all there and hold nothing unusual.
---@param input string.buffer
---@param count integer
---@return boolean dropped
function wire.skip_replies(input, count)
  local size = core.ms_wire_skip_replies(input, #input, count)
  input:skip(size)
  return size > 0
end

---@class moonshard.ResultColumn
---@field name string
---@field type integer oid
---@field typmod integer
---@field source? string of a user's type: the data source whose OID `type` is
---@field origin? string from `describe.statement`: as in `wire.origins`, for the catalog that clients read

local body_of = setmetatable({}, { __mode = "k" })

---@param body string of a RowDescription
---@return moonshard.ResultColumn[]? columns nil if malformed
function wire.columns(body)
  local count = core.ms_wire_columns(body, #body, described, MAX_COLUMNS)
  if count < 0 then return nil end
  local columns = {}
  for i = 1, count do
    local column = described[i - 1]
    local name = body:sub(column.name_start + 1, column.name_start + column.name_length)
    columns[i] = { name = name, type = column.type, typmod = column.typmod }
  end
  body_of[columns] = body
  return columns
end

---@param columns moonshard.ResultColumn[] from `wire.columns`
---@return string[] origins six bytes for each column: its table's OID and its number there, or zeros
function wire.origins(columns)
  local body, origins, at = body_of[columns], {}, 3
  for i, column in ipairs(columns) do
    at = at + #column.name + 1
    origins[i], at = body:sub(at, at + 5), at + 18
  end
  return origins
end

---@param body string of a ParameterDescription
---@return integer[]? oids nil if malformed
function wire.param_types(body)
  local count = core.ms_wire_param_types(body, #body, oids, MAX_PARAMS)
  if count < 0 then return nil end
  local types = {}
  for i = 1, count do types[i] = oids[i - 1] end
  return types
end

---@param tag string
---@return integer?
function wire.tag_count(tag)
  local count = core.ms_wire_tag_count(tag, #tag)
  return count >= 0 and count or nil
end

return wire
