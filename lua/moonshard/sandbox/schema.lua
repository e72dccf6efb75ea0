-- Runs a rules file's schema through an engine. The file may be written by hand or by pg_dump.
local Loader = require "moonshard.admin.load"
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local schema_file = require "moonshard.catalog.schema_file"
local tree = require "moonshard.sql.tree"

local schema = {}

local DUPLICATE_OBJECT = "42710"

-- A dump names its owners and grantees, but does not create them. They are made outside its transaction.
local function create_roles(engine, sql)
  local dispatcher, source, has_created = engine:session().dispatcher, engine.rules.default_source, false
  tree.walk(assert(Statement.parse(sql)).root, function(node)
    if not node.rolename then return end
    local unit = { source = source, sql = "CREATE ROLE " .. quote.name(node.rolename) }
    local ok, failure = pcall(dispatcher.run, dispatcher, { unit })
    if not ok and failure.sqlstate ~= DUPLICATE_OBJECT then error(failure, 0) end
    has_created = has_created or ok
  end)
  return has_created
end

local function failure_of(done, message, sqlstate)
  return not done and errors.new(sqlstate, message) or nil
end

local function run(engine, session, item, reader)
  if item.kind == "copy_from" then return failure_of(Loader.copy_rows(session, item, reader)) end
  local function try() return failure_of(session:raw(item.sql)) end
  if not Loader.is_definition(item) then return try() end
  local failure = Loader.with_savepoint(session, try)
  if failure and failure.sqlstate == errors.sqlstate.undefined_object and create_roles(engine, item.sql) then
    return Loader.with_savepoint(session, try)
  end
  return failure
end

---If a statement fails, this raises an error whose `findings` are the omissions so far and then that failure.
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
      return not left_out[item.sql] and run(engine, session, item, reader) or nil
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
    local message = ("%s (SQLSTATE %s)"):format(failure.message, failure.sqlstate)
    local stopped = errors.new(errors.sqlstate.bad_rules, ("%s:%d: %s"):format(path, item.line, message))
    omissions[#omissions + 1] = { file = path, line = item.line, message = message, severity = "error" }
    rawset(stopped, "findings", omissions)
    error(stopped, 0)
  end
  for sql, reason in pairs(refused) do left_out[sql] = reason end
  return warnings, omissions
end

return schema
