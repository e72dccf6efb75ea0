-- Builds a catalog from a file of DDL, for planning without a server.
local Schema = require "moonshard.catalog.schema_file.schema"
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"
local shape = require "moonshard.ffi.shape"

local schema_file = {}

-- Empties the lines that only psql understands: its commands, and the data after a COPY, which is kept by line.
local function without_psql_lines(text)
  local number, copied, data = 0, {}, nil
  return text:gsub("^\239\187\191", ""):gsub("([^\n]*)(\n?)", function(line, ending)
    number = number + 1
    if data then
      if line:find "^\\%.\r?$" then data = nil else data[#data + 1] = line:gsub("\r$", "") end
      return ending
    end
    data = line:lower():find "^copy .* from stdin;%s*$" and {} or nil
    copied[number] = data
    return line:find "^\\%l+[^'$]*$" and ending or nil
  end), copied
end

-- An error's position counts characters, from the byte where its statement starts.
local function fail(path, text, offset, failure)
  if not errors.is(failure) then error(failure, 0) end
  for _ = 2, failure.position or 1 do offset = select(2, text:find("^.[\128-\191]*", offset + 1)) or offset end
  local _, newlines = text:sub(1, offset):gsub("\n", "")
  errors.raise("bad_rules", "%s:%d: %s", path, newlines + 1, failure.message)
end

local function spans_in(text, path)
  local split, spans = pcall(shape.split, text)
  if not split then fail(path, text, 0, spans) end
  return spans
end

---@param text string
---@param path string for messages
---@return { sql: string, line: integer, data?: string[] }[] statements without leading comments; `data` is a COPY's
function schema_file.statements(text, path)
  local plain, copied = without_psql_lines(text)
  local statements, line, counted = {}, 1, 0
  for i, span in ipairs(spans_in(plain, path)) do
    local start = span.start
    repeat
      local stop = plain:match("^%s+()", start + 1) or plain:match("^%-%-[^\n]*()", start + 1)
      start = stop and stop - 1 or start
    until not stop
    line, counted = line + select(2, plain:sub(counted + 1, start):gsub("\n", "")), start
    statements[i] = { sql = plain:sub(start + 1, span.stop), line = line, data = copied[line] }
  end
  return statements
end

---@param text string
---@param path string for messages
---@return moonshard.Catalog
function schema_file.parse(text, path)
  text = without_psql_lines(text)
  local statements = spans_in(text, path)
  local schema = Schema.new()
  for _, span in ipairs(statements) do
    local sql = text:sub(span.start + 1, span.stop)
    local parsed, statement = pcall(Statement.parse, sql)
    if not parsed then fail(path, text, span.start, statement) end
    if statement then schema:apply(statement) end
  end
  return schema:catalog()
end

---Raises F0000, with the line, if the file cannot be read or parsed.
---@param path string
---@return moonshard.Catalog
function schema_file.load(path)
  local file, complaint = io.open(path, "rb")
  local text
  if file then
    text, complaint = file:read "*a"
    file:close()
  end
  if not text then errors.raise("bad_rules", "cannot read the schema file %s: %s", path, complaint) end
  return schema_file.parse(text, path)
end

return schema_file
