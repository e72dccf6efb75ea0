-- Builds a catalog from a file of DDL, for planning without a server.
local Schema = require "moonshard.plan.schema_file.schema"
local View = require "moonshard.sql.view"
local errors = require "moonshard.errors"
local shape = require "moonshard.ffi.shape"

local schema_file = {}

-- Empties the lines that only psql understands: its commands, and the data after a COPY.
local function without_psql_lines(text)
  local in_copy = false
  return (text:gsub("^\239\187\191", ""):gsub("[^\n]+", function(line)
    if in_copy then
      in_copy = not line:find "^\\%.\r?$"
      return ""
    end
    in_copy = line:lower():find "^copy .* from stdin;%s*$" ~= nil
    return line:find "^\\%l+[^'$]*$" and "" or nil
  end))
end

-- An error's position counts characters, from the byte where its statement starts.
local function fail(path, text, offset, failure)
  if not errors.is(failure) then error(failure, 0) end
  for _ = 2, failure.position or 1 do offset = select(2, text:find("^.[\128-\191]*", offset + 1)) or offset end
  local _, newlines = text:sub(1, offset):gsub("\n", "")
  errors.raise("bad_rules", "%s:%d: %s", path, newlines + 1, failure.message)
end

---@param text string
---@param path string for messages
---@return moonshard.Catalog
function schema_file.parse(text, path)
  text = without_psql_lines(text)
  local split, statements = pcall(shape.split, text)
  if not split then fail(path, text, 0, statements) end
  local schema = Schema.new()
  for _, span in ipairs(statements) do
    local sql = text:sub(span.start + 1, span.stop)
    local parsed, view = pcall(View.parse, sql)
    if not parsed then fail(path, text, span.start, view) end
    if view then schema:apply(view) end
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
