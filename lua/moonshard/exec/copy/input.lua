-- Reads the input of COPY FROM: converts its encoding, drops a byte order mark, and checks its header and first row.
local ask = require "moonshard.exec.ask"
local buffer = require "string.buffer"
local errors = require "moonshard.util.errors"
local splitter = require "moonshard.ffi.splitter"

local input = {}

-- As small as the strings that are sent, and for the same reason: see nodes.lua.
local CHUNK_BYTES = 60000
local COLLECT_BYTES, COLLECT_WORK_KB = 4 * 2 ^ 20, 16 * 1024
local BYTE_ORDER_MARK = "\239\187\191"
local SEPARATORS = { { ",", "commas" }, { ";", "semicolons" }, { "\t", "tabs", "E'\\t'" }, { "|", "vertical bars" } }
local CONVERT = "SELECT pg_catalog.convert_from($1::pg_catalog.bytea, $2::pg_catalog.name)"

---@class moonshard.CopyInput
---@field rows moonshard.Splitter
---@field first integer the first row of the last scan that is data: 1 after a header, else 0
---@field header_lines integer
---@field private copy moonshard.CopyRoute
---@field private dispatcher moonshard.Dispatcher
---@field private source fun(): string?, string?
---@field private pending string.buffer
---@field private has_begun boolean
---@field private wants_header boolean
---@field private has_data boolean
---@field private uncollected integer bytes read since the collector last ran
local Input = {}
Input.__index = Input

---@param dispatcher moonshard.Dispatcher
---@param copy moonshard.CopyRoute
---@param source moonshard.CopySource
---@return moonshard.CopyInput
function input.new(dispatcher, copy, source)
  local plan = copy.plan
  if plan.options.encoding and plan.is_encrypted then
    errors.refuse("a server would see the encrypted columns of %s while it converts them: give COPY UTF-8", plan.name)
  end
  return setmetatable({
    copy = copy, dispatcher = dispatcher, rows = splitter.new(plan.options), pending = buffer.new(), first = 0,
    source = type(source) == "function" and source or function() return source:read(CHUNK_BYTES) end,
    header_lines = 0, has_begun = false, wants_header = plan.options.header and true or false, has_data = false,
    uncollected = 0,
  }, Input)
end

local function bad_format(line, format, ...)
  local failure = errors.new("22P04", format:format(...))
  failure.line = line
  error(failure, 0)
end

-- No encoding has a newline or a carriage return inside a character, so whole lines can be converted by themselves.
local function converted(self, is_last)
  local pending = self.pending
  local bytes = pending:get(is_last and #pending or #(pending:tostring():match "^.*[\r\n]" or ""))
  local params = { bytes, self.copy.plan.options.encoding, is_binary = true }
  return ask.rows(self.dispatcher, self.copy.source, CONVERT, params)[1][1]
end

local function without_mark(self, text)
  if self.copy.plan.options.format == "binary" then return text end
  if text:find "^\255\254" or text:find "^\254\255" then
    errors.raise("bad_encoding", "the input is in UTF-16, which COPY cannot read: save it as UTF-8")
  end
  return self.copy.plan.options.format == "csv" and text:sub(1, 3) == BYTE_ORDER_MARK and text:sub(4) or text
end

-- LuaJIT's collector takes one step for each allocation, however large, and so falls far behind on chunks. The work is
-- bounded, since a full collection of a large heap would hold up an nginx worker's other requests.
local function collect_garbage(self, bytes)
  self.uncollected = self.uncollected + bytes
  if self.uncollected < COLLECT_BYTES then return end
  self.uncollected = 0
  collectgarbage("step", COLLECT_WORK_KB)
end

local function read_more(self)
  local pending, is_last = self.pending, false
  local wanted = #pending + CHUNK_BYTES
  while #pending < wanted and not is_last do
    local chunk, why = self.source()
    if chunk and type(chunk) ~= "string" then error("the source of COPY must give strings", 0) end
    if not chunk and why then errors.raise("timeout", "COPY from stdin failed: %s", tostring(why)) end
    local late = self.dispatcher.deadline:failure()
    if late then error(late, 0) end
    pending:put(chunk or "")
    is_last = not chunk
  end
  collect_garbage(self, #pending)
  local text = self.copy.plan.options.encoding and converted(self, is_last) or pending:get()
  self.rows:put(self.has_begun and text or without_mark(self, text))
  self.has_begun = true
  if is_last then self.rows:put(nil) end
end

-- A row that has the wrong number of fields would fail anyway. Say so if another separator gives the right number.
local function check_separator(self, row)
  local options, width = self.copy.plan.options, #self.copy.plan.columns
  if options.format == "binary" or #self.rows:values(row) == width then return end
  for _, other in ipairs(width > 1 and SEPARATORS or {}) do
    local trial = splitter.new { format = options.format, delimiter = other[1], quote = options.quote,
      escape = options.escape }
    trial:put(self.rows:bytes(row))
    trial:put(nil)
    if trial:scan() == 1 and #trial:values(0) == width then
      bad_format(self.rows:line(row), "the fields are separated by %s: add the option DELIMITER %s", other[2],
        other[3] or ("'" .. other[1] .. "'"))
    end
  end
end

local function match_header(self)
  check_separator(self, 0)
  local names, columns, line = self.rows:values(0), self.copy.plan.columns, self.rows:line(0)
  if #names ~= #columns then
    bad_format(line, "wrong number of fields in header line: got %d, expected %d", #names, #columns)
  end
  for i, column in ipairs(columns) do
    if names[i] ~= column.name then
      bad_format(line, 'column name mismatch in header line field %d: got %s, expected "%s"', i,
        names[i] and '"' .. names[i] .. '"' or "null value", column.name)
    end
  end
end

---Scans the next rows, which are then in `rows` from `first` on.
---@return boolean found false at the end
function Input:next()
  local rows = self.rows
  while rows:scan() == 0 do
    if rows.is_last then
      if self.wants_header and self.copy.plan.options.header == "match" then bad_format(1, "the header is missing") end
      return false
    end
    read_more(self)
  end
  self.first = self.wants_header and 1 or 0
  if self.wants_header then
    self.wants_header, self.header_lines = false, rows:line(0)
    if self.copy.plan.options.header == "match" then match_header(self) end
  end
  if not self.has_data and rows.count > self.first then
    self.has_data = true
    check_separator(self, self.first)
  end
  return true
end

return input
