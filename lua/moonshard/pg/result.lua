-- Drains a cursor into the tables that users get.
local kinds = require "moonshard.values.kinds"
local new_table = require "table.new"
local null = require "moonshard.util.null"
local rows = require "moonshard.ffi.rows"
local value = require "moonshard.util.value"

local result = {}

local BOOL, INT8, INT2, INT4, FLOAT4, FLOAT8 = 16, 20, 21, 23, 700, 701
local IS_NUMBER = { [INT2] = true, [INT4] = true, [FLOAT4] = true, [FLOAT8] = true }
-- tostring and cjson print no more digits than this.
local EXACT_DIGITS = 14
-- A wider row does not fit in one trace.
local ROWS_WORTH_COMPILING, WIDEST_COMPILED = 2000, 24
-- Decoding waits for no socket, so it would keep an nginx worker from its other requests.
local SECONDS_PER_TURN, ROWS_BEFORE_TURNS = 0.01, 1000
local MINUS = ("-"):byte()

local function decode(text, type, bigint_as_string)
  if not text then return null end
  if IS_NUMBER[type] then return (tonumber(text)) end
  if type == BOOL then return text == "t" end
  if type == INT8 and not bigint_as_string and #text <= EXACT_DIGITS + (text:byte() == MINUS and 1 or 0) then
    return tonumber(text)
  end
  return text
end

-- Makes no string of an integer.
local function field(bytes, column, type, bigint_as_string)
  return (type == INT4 or type == INT2 or type == INT8 and not bigint_as_string) and rows.short_integer(bytes, column)
    or decode(rows.text(bytes, column), type, bigint_as_string)
end

local function keyed_row(bytes, columns, bigint_as_string)
  local row = new_table(0, #columns)
  for i = 1, #columns do
    local column = columns[i]
    row[column.name] = field(bytes, i, column.type, bigint_as_string)
  end
  return row
end

local compiled = setmetatable({}, { __mode = "v" })

-- A constructor with constant keys copies a ready-made table instead of hashing each name for each row.
local function compile_keyed_row(columns)
  local fields = {}
  for i, column in ipairs(columns) do
    fields[i] = ("[%q] = field(bytes, %d, %d, option)"):format(column.name, i, column.type)
  end
  local code = "local field = ... return function(bytes, _, option) return { " .. table.concat(fields, ", ") .. " } end"
  local make_row = compiled[code] or assert(loadstring(code, "=keyed row"))(field)
  compiled[code] = make_row
  return make_row
end

-- `SELECT FROM t` gives these, which JSON must not show as lists.
local function empty_row(_, _, _)
  return setmetatable({}, kinds.JSON_OBJECT)
end

local function faster(make_row, columns, rows_seen)
  if make_row == keyed_row and not columns[1] then return empty_row end
  if make_row ~= keyed_row or rows_seen < ROWS_WORTH_COMPILING or #columns > WIDEST_COMPILED then return make_row end
  return compile_keyed_row(columns)
end

local function raw_row(bytes, columns)
  local row = new_table(#columns, 0)
  for i = 1, #columns do row[i] = rows.text(bytes, i) or null end
  return row
end

---@return number turn_ends
local function take_turns(host, turn_ends)
  if turn_ends and host.now() < turn_ends then return turn_ends end
  if turn_ends then host.pause() end
  return host.now() + SECONDS_PER_TURN
end

local function decoded_row(bytes, _, decoding)
  local columns, bigint_as_string = decoding.columns, decoding.bigint_as_string
  local row = new_table(0, #columns)
  for i = 1, #columns do
    local column = columns[i]
    if column.read then
      row[column.name] = rows.read_with(bytes, i, column.read)
    else
      row[column.name] = field(bytes, i, column.type, bigint_as_string)
    end
  end
  decoding.apply(row)
  return row
end

-- A decoder may fail midway, and the rest of the result must then let go of its connections.
local function closing_on_failure(cursor, fn, ...)
  local ok, answer = pcall(fn, ...)
  if ok then return answer end
  cursor:close()
  error(answer, 0)
end

local function drain(cursor, make_row, option, host)
  local columns, batch = cursor.columns, cursor:next()
  local list, size, turn_ends = new_table(batch and batch.count or 0, 0), 0, nil
  while batch do
    if size >= ROWS_BEFORE_TURNS and host and host.pause then turn_ends = take_turns(host, turn_ends) end
    local bytes, offset = batch.bytes, 0
    make_row = faster(make_row, columns, size + batch.count)
    for _ = 1, batch.count do
      offset = rows.locate(bytes, offset, #columns)
      size = size + 1
      list[size] = make_row(bytes, columns, option)
    end
    batch = cursor:next()
  end
  cursor:close()
  return list
end

---@class moonshard.RawResult
---@field columns moonshard.ResultColumn[]
---@field rows (string|lightuserdata)[][]
---@field count? integer

---@param cursor moonshard.Cursor
---@param host? moonshard.Host lets its other work run while a large result is decoded
---@return moonshard.RawResult
function result.raw(cursor, host)
  local columns = {}
  for i, column in ipairs(cursor.columns) do
    columns[i] = { name = column.name, type = column.type, typmod = column.typmod }
  end
  local list = drain(cursor, raw_row, nil, host)
  return { columns = columns, rows = list, count = cursor.count }
end

local function first_field(bytes)
  return rows.text(bytes, 1) or null
end

---@param cursor moonshard.Cursor
---@return (string|lightuserdata)[] texts of each row's first column
function result.first_column(cursor)
  return drain(cursor, first_field)
end

---@param batch moonshard.Batch
---@param columns moonshard.ResultColumn[]
---@return (string|lightuserdata)[][] rows as in `result.raw`
function result.raw_rows(batch, columns)
  local list, offset = new_table(batch.count, 0), 0
  for i = 1, batch.count do
    offset = rows.locate(batch.bytes, offset, #columns)
    list[i] = raw_row(batch.bytes, columns)
  end
  return list
end

---Rows keyed by column name; of two columns with one name, the later wins.
---A SELECT's list has no `affected_rows`, so that it encodes as a JSON array.
---@param cursor moonshard.Cursor
---@param options? { bigint_as_string?: boolean }
---@param host? moonshard.Host as for `result.raw`
---@param decoding? moonshard.Decoding
---@return table
function result.keyed(cursor, options, host, decoding)
  local list = decoding and closing_on_failure(cursor, drain, cursor, decoded_row, decoding, host)
    or drain(cursor, keyed_row, options and options.bigint_as_string, host)
  local is_select = not cursor.defines and cursor.tag and cursor.tag:sub(1, 6) == "SELECT"
  if is_select then return list end
  list.affected_rows = cursor.count
  -- With RETURNING, its JSON is the list of rows, even if there are none.
  return cursor.columns[1] and setmetatable(list, kinds.ARRAY) or list
end

---@param cursor moonshard.Cursor
---@param options { bigint_as_string?: boolean }
---@param decoding? moonshard.Decoding
---@return fun(): table? next_row keyed as by `result.keyed`
function result.iterator(cursor, options, decoding)
  local columns, bytes, offset = cursor.columns, "", 0
  local make_row, rows_seen = decoding and decoded_row or keyed_row, 0
  return function()
    if offset == #bytes then
      local batch = cursor:next()
      if not batch then return cursor:close() end
      bytes, offset, rows_seen = batch.bytes, 0, rows_seen + batch.count
      make_row = faster(make_row, columns, rows_seen)
    end
    offset = rows.locate(bytes, offset, #columns)
    if decoding then return closing_on_failure(cursor, make_row, bytes, columns, decoding) end
    return make_row(bytes, columns, options.bigint_as_string)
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
