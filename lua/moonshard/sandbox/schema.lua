-- Runs a rules file's schema through an engine. The file may be written by hand or by pg_dump.
local Loader = require "moonshard.admin.load"
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local schema_file = require "moonshard.catalog.schema_file"
local tree = require "moonshard.sql.tree"

local schema = {}

local DUPLICATE_OBJECT = "42710"

local ROWS_PER_INSERT = 500
local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v" }

local function row_of(line)
  local cells = {}
  for cell in (line .. "\t"):gmatch "([^\t]*)\t" do
    cells[#cells + 1] = cell == "\\N" and "NULL"
      or quote.string((cell:gsub("\\(.)", function(letter) return ESCAPES[letter] or letter end)))
  end
  return "(" .. table.concat(cells, ", ") .. ")"
end

local function insert_copied(session, target, lines)
  for first = 1, #lines, ROWS_PER_INSERT do
    local rows = {}
    for i = first, math.min(first + ROWS_PER_INSERT - 1, #lines) do rows[#rows + 1] = row_of(lines[i]) end
    local sql = ("INSERT INTO %s OVERRIDING SYSTEM VALUE VALUES %s"):format(target, table.concat(rows, ", "))
    local done, message, sqlstate = session:raw(sql)
    if not done then return nil, message, sqlstate end
  end
  return true
end

-- A dump names its owners and grantees, but does not create them.
local function create_roles(session, sql)
  local source, has_created = session.generation.rules.default_source, false
  tree.walk(assert(Statement.parse(sql)).root, function(node)
    if not node.rolename then return end
    local unit = { source = source, sql = "CREATE ROLE " .. quote.name(node.rolename) }
    local ok, failure = pcall(session.dispatcher.run, session.dispatcher, { unit })
    if not ok and failure.sqlstate ~= DUPLICATE_OBJECT then error(failure, 0) end
    has_created = has_created or ok
  end)
  return has_created
end

local function run(session, item, reader)
  if item.kind == "copy_from" then
    local chunks, lines = {}, {}
    reader:expect_rows()
    for chunk in reader.rows, reader do chunks[#chunks + 1] = chunk end
    for line in table.concat(chunks):gmatch "([^\n]-)\r?\n" do lines[#lines + 1] = line end
    return insert_copied(session, item.sql:match "^%a+%s+(.*)%s+%a+%s+%a+%s*$", lines)
  end
  local done, message, sqlstate = session:raw(item.sql)
  if sqlstate == errors.sqlstate.undefined_object and not session.block and create_roles(session, item.sql) then
    return session:raw(item.sql)
  end
  return done, message, sqlstate
end

---@param engine moonshard.Engine
---@param left_out table<string, string> why a statement does not run, by its text. Those that are refused are added.
---@return string[] warnings about those
---@return moonshard.Omission[] omissions the same, as findings
function schema.load(engine, left_out)
  local path, warnings, omissions, refused = engine.rules.schema_file, {}, {}, {}
  if not path then return warnings, omissions end
  local session = engine:session()
  -- A function's body names logical tables, which no shard has.
  assert(session:raw "SET check_function_bodies = off")
  local loader = Loader.new {
    skips_refused = true,
    execute = function(item, reader)
      if left_out[item.sql] then return nil end
      local done, message, sqlstate = run(session, item, reader)
      return not done and errors.new(sqlstate, message) or nil
    end,
    left_out = function(item, reason)
      refused[item.sql], omissions[#omissions + 1] = reason, Loader.omission(path, item, reason)
      warnings[#warnings + 1] = ("%s:%d: left out of the sandbox: %s"):format(path, item.line, reason)
    end,
  }
  local ok, failure, item = pcall(schema_file.reading, path, function(reader) return loader:run(reader) end)
  session:close()
  if not ok then error(failure, 0) end
  if failure then
    errors.raise("bad_rules", "%s:%d: %s (SQLSTATE %s)", path, item.line, failure.message, failure.sqlstate)
  end
  for sql, reason in pairs(refused) do left_out[sql] = reason end
  return warnings, omissions
end

return schema
