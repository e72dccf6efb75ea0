-- Builds a catalog from a file of DDL, for planning without a server. The file may be a whole dump, with its rows.
local Reader = require "moonshard.sql.script_reader"
local Schema = require "moonshard.catalog.schema_file.schema"
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"

local schema_file = {}

-- An error's position counts characters, from the start of its statement.
local function fail(path, item, failure)
  if not errors.is(failure) then error(failure, 0) end
  local offset = 0
  for _ = 2, failure.position or 1 do offset = select(2, item.sql:find("^.[\128-\191]*", offset + 1)) or offset end
  local _, newlines = item.sql:sub(1, offset):gsub("\n", "")
  errors.raise("bad_rules", "%s:%d: %s", path, item.line + newlines, failure.message)
end

local function schema_of(reader)
  local schema = Schema.new()
  for item in reader.next, reader do
    if item.kind == "copy_from" then
      reader:expect_rows()
    elseif item.kind == "statement" and not (item.in_dump and item.verb == "insert") then
      local parsed, statement = pcall(Statement.parse, item.sql)
      if not parsed then fail(reader.name, item, statement) end
      if statement then schema:apply(statement) end
    end
  end
  return schema
end

---@param text string
---@param path string for messages
---@return moonshard.Catalog
function schema_file.parse(text, path)
  return schema_of(Reader.new(text, path)):catalog()
end

local function close(file, ok, ...)
  file:close()
  if ok then return ... end
  local failure = ...
  if errors.is(failure) then errors.raise("bad_rules", "%s", failure.message) end
  error(failure, 0)
end

---Calls `fn` with a reader of the file. Raises F0000 if the file cannot be read, or `fn` raises.
---@param path string
---@param fn fun(reader: moonshard.ScriptReader): ...
---@return any ... what `fn` returns
function schema_file.reading(path, fn)
  local file, complaint = io.open(path, "rb")
  if not file then errors.raise("bad_rules", "cannot read the schema file %s: %s", path, complaint) end
  return close(file, pcall(function() return fn(Reader.new(assert(file), path)) end))
end

---Raises F0000, with the line, if the file cannot be read or parsed.
---@param path string
---@return moonshard.Catalog
function schema_file.load(path)
  return schema_file.reading(path, schema_of):catalog()
end

---Raises as `load` does.
---@param path string
---@return moonshard.TableDefinition[] tables those that the file leaves, in its order
function schema_file.tables(path)
  return schema_file.reading(path, schema_of):remaining_tables()
end

return schema_file
