-- Encodes the messages that a PostgreSQL server sends after log-in.
local bit = require "bit"
local int32 = require("moonshard.server.int32").encode
local wire = require "moonshard.ffi.wire"

local replies = {}

replies.PARSE_COMPLETE, replies.BIND_COMPLETE, replies.CLOSE_COMPLETE = "1\0\0\0\4", "2\0\0\0\4", "3\0\0\0\4"
replies.NO_DATA, replies.EMPTY_QUERY, replies.SUSPENDED = "n\0\0\0\4", "I\0\0\0\4", "s\0\0\0\4"
replies.COPY_DONE = "c\0\0\0\4"
replies.IDLE, replies.IN_TRANSACTION, replies.FAILED = "Z\0\0\0\5I", "Z\0\0\0\5T", "Z\0\0\0\5E"

-- pg_type.typlen of the common built-in types of fixed size, by OID.
local TYPE_SIZES = {
  [16] = 1, [18] = 1, [19] = 64, [20] = 8, [21] = 2, [23] = 4, [24] = 4, [26] = 4, [27] = 6, [28] = 4, [29] = 4,
  [600] = 16, [601] = 32, [603] = 32, [628] = 24, [700] = 4, [701] = 8, [718] = 24, [774] = 8, [790] = 8, [829] = 6,
  [1082] = 4, [1083] = 8, [1114] = 8, [1184] = 8, [1186] = 16, [1266] = 12, [2205] = 4, [2206] = 4, [2278] = 4,
  [2950] = 16, [3220] = 8, [5069] = 8,
}
-- Schema, table, column, type, constraint, and the place in PostgreSQL's source, which drivers look at.
local RELAYED_FIELDS = { "p", "q", "W", "s", "t", "c", "d", "n", "F", "L", "R" }
local NO_FIELDS = {}
-- A shard's table OID and column number would name something else in the catalog that the client reads.
local NO_ORIGIN = ("\0"):rep(6)

local function int16(number)
  return string.char(bit.band(bit.rshift(number, 8), 255), bit.band(number, 255))
end

local function row_description(columns, is_binary)
  local parts = { int16(#columns) }
  for i, column in ipairs(columns) do
    parts[i + 1] = column.name .. "\0" .. (column.origin or NO_ORIGIN) .. int32(column.type)
      .. int16(TYPE_SIZES[column.type] or -1) .. int32(column.typmod or -1)
      .. int16(is_binary and is_binary[i] and 1 or 0)
  end
  local body = table.concat(parts)
  return "T" .. int32(#body + 4) .. body
end

-- A statement's replies share one list of columns, so its description is encoded once.
local described = setmetatable({}, { __mode = "k" })

---@param columns moonshard.ResultColumn[]
---@param is_binary? boolean[] by column
---@return string message
function replies.row_description(columns, is_binary)
  if is_binary then return row_description(columns, is_binary) end
  described[columns] = described[columns] or row_description(columns)
  return described[columns]
end

---@param output string.buffer
---@param types integer[]
function replies.parameter_description(output, types)
  local parts = { int16(#types) }
  for i, oid in ipairs(types) do parts[i + 1] = int32(oid) end
  wire.frame(output, "t", table.concat(parts))
end

---@param output string.buffer
---@param tag string empty for an empty statement
function replies.complete(output, tag)
  if tag == "" then output:put(replies.EMPTY_QUERY) else output:put("C\0\0\0", string.char(#tag + 5), tag, "\0") end
end

---@param output string.buffer
---@param type "G"|"H" CopyInResponse or CopyOutResponse
---@param format { binary: boolean, columns: integer }
function replies.copy_response(output, type, format)
  local code = format.binary and 1 or 0
  wire.frame(output, type, string.char(code) .. int16(format.columns) .. int16(code):rep(format.columns))
end

---@param output string.buffer
---@param name string
---@param value string
function replies.parameter_status(output, name, value)
  wire.frame(output, "S", name .. "\0" .. value .. "\0")
end

---Writes an ErrorResponse or a NoticeResponse.
---@param output string.buffer
---@param severity string such as ERROR or WARNING
---@param failure moonshard.Error
---@param position? integer in the client's text
function replies.report(output, severity, failure, position)
  local parts, reported = {}, failure.reported or failure.about or NO_FIELDS
  local function add(code, text)
    -- A NUL would end the field, and what follows it would be read as other fields.
    if text then parts[#parts + 1] = code .. tostring(text):gsub("%z", "\\0") .. "\0" end
  end
  add("S", severity)
  add("V", severity)
  add("C", failure.sqlstate)
  add("M", failure.message)
  add("D", failure.detail)
  add("H", failure.hint)
  add("P", position)
  for _, code in ipairs(RELAYED_FIELDS) do add(code, reported[code]) end
  wire.frame(output, (severity == "ERROR" or severity == "FATAL") and "E" or "N", table.concat(parts) .. "\0")
end

return replies
