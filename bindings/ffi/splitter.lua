-- Splits the input of COPY FROM into rows and fields, wherever its chunks are cut, and deals the rows into buckets.
local buffer = require "string.buffer"
local core = require "moonshard.ffi.core"
local errors = require "moonshard.util.errors"
local ffi = require "ffi"

local splitter = {}

local ROWS_PER_SCAN, MAX_ROW_BYTES, LINE_BYTES = 4096, 2 ^ 29, 8
local MAX_FIELDS = core.MS_WIRE_MAX_COLUMNS + 1
local BAD_FORMAT = "22P04"
local FORMATS = { text = core.MS_SPLIT_TEXT, csv = core.MS_SPLIT_CSV, binary = core.MS_SPLIT_BINARY }
local FAULTS = {
  [core.MS_SPLIT_STRAY_NEWLINE] = "%s newline found in data: all lines must end in the same way",
  [core.MS_SPLIT_STRAY_RETURN] = "%s carriage return found in data: all lines must end in the same way",
  [core.MS_SPLIT_BAD_MARKER] = "end-of-copy marker is not alone on its line",
  [core.MS_SPLIT_OPEN_QUOTE] = "unterminated CSV quoted field",
  [core.MS_SPLIT_BAD_HEADER] = "COPY file signature not recognized",
  [core.MS_SPLIT_BAD_SIZE] = "invalid field size",
  [core.MS_SPLIT_CUT_SHORT] = "unexpected EOF in COPY data",
}

---@type any, any
local fields, found = ffi.new("ms_split_field[?]", MAX_FIELDS), ffi.new("bool[?]", ROWS_PER_SCAN)
local scratch = buffer.new()

---@class moonshard.CopyFormat
---@field format "text"|"csv"|"binary"
---@field delimiter? string
---@field quote? string
---@field escape? string
---@field null? string

---Rows are numbered from 0 within the last scan, and stay valid until the next `put` or `scan`.
---@class moonshard.Splitter
---@field count integer the rows of the last scan
---@field targets table<integer, integer> by row, for `deal`: the caller sets these
---@field is_last boolean no more input will come
---@field private format moonshard.CopyFormat
---@field private null string keeps the state's pointer valid
---@field private state any
---@field private input string.buffer
---@field private data any
---@field private rows any
---@field private wanted integer a scan is no use until there is this much input
---@field private integer_arrays table<integer, any[]> by column
local Splitter = {}
Splitter.__index = Splitter

---@class moonshard.Bucket
---@field data string.buffer whole rows; outside binary, each ends in a newline
---@field lines string.buffer for `splitter.input_line`

---@param format moonshard.CopyFormat
---@return moonshard.Splitter
function splitter.new(format)
  local is_csv, quote = format.format == "csv", format.quote or '"'
  local null = format.null or is_csv and "" or "\\N"
  local state = ffi.new("ms_split", { format = FORMATS[format.format], null = null, null_length = #null,
    delimiter = (format.delimiter or is_csv and "," or "\t"):byte(), quote = quote:byte(),
    escape = (format.escape or quote):byte() })
  return setmetatable({
    format = format, null = null, state = state, input = buffer.new(), count = 0, wanted = 0, is_last = false,
    rows = ffi.new("ms_split_row[?]", ROWS_PER_SCAN), targets = ffi.new("int32_t[?]", ROWS_PER_SCAN),
    integer_arrays = {},
  }, Splitter)
end

local function drop_rows(self)
  self.input:skip(self.state.taken)
  self.state.taken, self.count = 0, 0
end

---@param chunk string? nil at the end
function Splitter:put(chunk)
  drop_rows(self)
  if chunk then self.input:put(chunk) else self.is_last = true end
end

local function raise(self, sqlstate, message)
  local failure = errors.new(sqlstate, message)
  failure.line = tonumber(self.state.line) + 1
  error(failure, 0)
end

-- Text after the marker is ignored. In CSV, servers differ on whether \. is a marker at all, so we drop nothing.
local function check_rest(self)
  if #self.input == 0 or self.format.format == "text" then
    self.input:reset()
  elseif self.format.format == "binary" then
    raise(self, BAD_FORMAT, "received copy data after EOF marker")
  else
    raise(self, BAD_FORMAT, 'data follows the end-of-copy marker \\.: if that is a value, write it as "\\."')
  end
end

---Finds the next rows. A fault is raised, with its `line`, once the rows before it have been given.
---@return integer count 0 when it needs more input, or all has been read
function Splitter:scan()
  drop_rows(self)
  local state, size = self.state, #self.input
  if size < self.wanted and not self.is_last then return 0 end
  self.data = self.input:ref()
  self.count = core.ms_split_scan(state, self.data, size, self.is_last, self.rows, ROWS_PER_SCAN)
  self.wanted = 0
  if self.count > 0 then return self.count end
  drop_rows(self)
  local fault = FAULTS[tonumber(state.fault)]
  if fault then raise(self, BAD_FORMAT, fault:format(self.format.format == "csv" and "unquoted" or "literal")) end
  if state.has_ended then check_rest(self) end
  if #self.input > MAX_ROW_BYTES then
    raise(self, errors.sqlstate.limit_exceeded, "the row is longer than 512 MB: is a quote left open?")
  end
  -- A row is scanned from its start each time, so a long one must not be tried after every chunk.
  self.wanted = math.min(2 * #self.input, MAX_ROW_BYTES + 1)
  return 0
end

---@param row integer
---@return integer line of the input, on which the row ends
function Splitter:line(row)
  return tonumber(self.rows[row].line) --[[@as integer]]
end

---@param row integer
---@return string bytes as they came, without the line's end
function Splitter:bytes(row)
  return ffi.string(self.data + self.rows[row].start, self.rows[row].length)
end

local function value_of(self, row, field)
  local out = scratch:reserve(math.max(field.length, 1))
  local length = core.ms_split_value(self.state, self.data, row, field, out)
  return length >= 0 and ffi.string(out, length)
end

---@param row integer
---@param column integer from 1
---@return string? value nil for NULL, and if the row has too few fields
function Splitter:field(row, column)
  local at = self.rows + row
  if core.ms_split_fields(self.state, self.data, at, fields, column) < column then return nil end
  return value_of(self, at, fields + (column - 1)) or nil
end

---@param row integer
---@return (string|false)[] values false for NULL
function Splitter:values(row)
  local at, values = self.rows + row, {}
  for i = 1, core.ms_split_fields(self.state, self.data, at, fields, MAX_FIELDS) do
    values[i] = value_of(self, at, fields + (i - 1))
  end
  return values
end

---Reads one column of all the rows, and makes no Lua string.
---@param column integer from 1
---@return table<integer, integer> values int64, by row
---@return table<integer, boolean> is_integer by row
function Splitter:integers(column)
  assert(column >= 1 and column <= MAX_FIELDS)
  local arrays = self.integer_arrays[column]
    or { ffi.new("int64_t[?]", ROWS_PER_SCAN), ffi.new("bool[?]", ROWS_PER_SCAN) }
  self.integer_arrays[column] = arrays
  core.ms_split_integers(self.state, self.data, self.rows, self.count, fields, column, arrays[1], arrays[2])
  return arrays[1], arrays[2]
end

---@param column integer from 1
---@param letters string
---@return table<integer, boolean> found by row: the field holds one of the letters. The next call overwrites it.
function Splitter:contains(column, letters)
  assert(column >= 1 and column <= MAX_FIELDS)
  core.ms_split_contains(self.state, self.data, self.rows, self.count, fields, column, letters, found)
  return found
end

---Cuts the first fields off all the rows, which must not be binary.
---@param columns integer how many
function Splitter:drop_fields(columns)
  core.ms_split_drop_fields(self.state, self.data, self.rows, self.count, columns)
end

---@return moonshard.Bucket
function splitter.bucket()
  return { data = buffer.new(), lines = buffer.new() }
end

---Appends each row to the bucket that `targets` names for it, or to none if that is 0.
---@param buckets moonshard.Bucket[]
---@return integer bytes how much the buckets have grown
function Splitter:deal(buckets)
  for row = 0, self.count - 1 do assert(self.targets[row] >= 0 and self.targets[row] <= #buckets) end
  ---@type any
  local shares, bytes = ffi.new("ms_split_bucket[?]", #buckets + 1), 0
  core.ms_split_deal(self.state, self.data, self.rows, self.count, self.targets, shares)
  for i, bucket in ipairs(buckets) do
    local share = shares[i]
    if share.size > 0 then
      share.data = bucket.data:reserve(share.size)
      share.lines = ffi.cast("int64_t *", (bucket.lines:reserve(share.line_count * LINE_BYTES)))
      share.size, share.line_count = 0, 0
    end
  end
  core.ms_split_deal(self.state, self.data, self.rows, self.count, self.targets, shares)
  for i, bucket in ipairs(buckets) do
    bucket.data:commit(shares[i].size)
    bucket.lines:commit(shares[i].line_count * LINE_BYTES)
    bytes = bytes + shares[i].size + shares[i].line_count * LINE_BYTES
  end
  return bytes
end

---@param bucket moonshard.Bucket
---@param line integer of the bucket's data, from 1
---@return integer? line of the input
function splitter.input_line(bucket, line)
  local lines, size = bucket.lines:ref()
  if line < 1 or line * LINE_BYTES > size then return nil end
  return tonumber(ffi.cast("int64_t *", lines)[line - 1]) --[[@as integer]]
end

return splitter
