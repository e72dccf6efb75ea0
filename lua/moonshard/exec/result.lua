-- Drains a cursor into the tables that users get.
local new_table = require "table.new"
local null = require "moonshard.null"
local rows = require "moonshard.ffi.rows"
local value = require "moonshard.value"

local result = {}

local BOOL, INT8, INT2, INT4, FLOAT4, FLOAT8 = 16, 20, 21, 23, 700, 701
local IS_NUMBER = { [INT2] = true, [INT4] = true, [FLOAT4] = true, [FLOAT8] = true }
-- tostring and cjson print no more digits than this.
local EXACT_DIGITS = 14
local MINUS = ("-"):byte()

local function decode(text, type, bigint_as_string)
  if not text then return null end
  if IS_NUMBER[type] then return tonumber(text) end
  if type == BOOL then return text == "t" end
  if type == INT8 and not bigint_as_string and #text <= EXACT_DIGITS + (text:byte() == MINUS and 1 or 0) then
    return tonumber(text)
  end
  return text
end

local function keyed_row(bytes, columns, bigint_as_string)
  local row = new_table(0, #columns)
  for i = 1, #columns do
    local column = columns[i]
    row[column.name] = decode(rows.text(bytes, i), column.type, bigint_as_string)
  end
  return row
end

local function raw_row(bytes, columns)
  local row = new_table(#columns, 0)
  for i = 1, #columns do row[i] = rows.text(bytes, i) or null end
  return row
end

local function drain(cursor, make_row, option)
  local list, size, columns = {}, 0, cursor.columns
  for batch in cursor.next, cursor do
    local bytes, offset = batch.bytes, 0
    for _ = 1, batch.count do
      offset = rows.locate(bytes, offset, #columns)
      size = size + 1
      list[size] = make_row(bytes, columns, option)
    end
  end
  cursor:close()
  return list
end

---@class moonshard.RawResult
---@field columns { name: string, type: integer }[]
---@field rows (string|lightuserdata)[][]
---@field count? integer

---@param cursor moonshard.Cursor
---@return moonshard.RawResult
function result.raw(cursor)
  local columns = {}
  for i, column in ipairs(cursor.columns) do columns[i] = { name = column.name, type = column.type } end
  local list = drain(cursor, raw_row)
  return { columns = columns, rows = list, count = cursor.count }
end

---Rows keyed by column name; of two columns with one name, the later wins.
---A SELECT's list has no `affected_rows`, so that it encodes as a JSON array.
---@param cursor moonshard.Cursor
---@param options? { bigint_as_string?: boolean }
---@return table
function result.keyed(cursor, options)
  local list = drain(cursor, keyed_row, options and options.bigint_as_string)
  local is_select = cursor.columns[1] and cursor.tag and cursor.tag:sub(1, 6) == "SELECT"
  if not is_select then list.affected_rows = cursor.count end
  return list
end

---@param cursor moonshard.Cursor
---@param options { bigint_as_string?: boolean }
---@return fun(): table? next_row keyed as by `result.keyed`
function result.iterator(cursor, options)
  local columns, bytes, offset = cursor.columns, "", 0
  return function()
    if offset == #bytes then
      local batch = cursor:next()
      if not batch then return cursor:close() end
      bytes, offset = batch.bytes, 0
    end
    offset = rows.locate(bytes, offset, #columns)
    return keyed_row(bytes, columns, options.bigint_as_string)
  end
end

---Generated keys, in the form in which a query reads them back.
---@param keys any[]
---@param options { bigint_as_string?: boolean }
---@return (number|string)[]
function result.keys(keys, options)
  local shown = {}
  for i, key in ipairs(keys) do
    shown[i] = type(key) == "string" and key or decode(value.text(key), INT8, options.bigint_as_string)
  end
  return shown
end

return result
