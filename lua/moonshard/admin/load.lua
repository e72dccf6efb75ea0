-- Runs a script's statements in a session, with what it takes for pg_dump's output to load as it is.
local Statement = require "moonshard.sql.statement"
local errors = require "moonshard.util.errors"
local word_set = require("moonshard.util.collections").word_set

local DUPLICATE_SCHEMA, UNDEFINED_OBJECT = "42P06", errors.sqlstate.undefined_object
local IS_UNDEFINED = word_set "42P01 42883 42704"
local DEFINES = word_set "create alter drop comment grant revoke security refresh"
local OWN_DATABASES = "the rules name the databases"
local HEADING_BYTES = 120

---@class moonshard.LoadOptions
---@field execute fun(item: moonshard.ScriptItem, reader: moonshard.ScriptReader): moonshard.Error? runs one item
---@field left_out fun(item: moonshard.ScriptItem, reason: string) is told of each item that takes no effect
---@field skips_refused? boolean a refused definition is left out, with those that need it

---@class moonshard.Loader
---@field private options moonshard.LoadOptions
---@field private has_refused? boolean
---@field private owner_of table<string, string> of a dump's materialized views; both names are as it writes them
---@field private database? string the one that `pg_dump --create` would make
local Loader = {}
Loader.__index = Loader

---@param options moonshard.LoadOptions
---@return moonshard.Loader
function Loader.new(options)
  return setmetatable({ options = options, owner_of = {} }, Loader)
end

---@param item moonshard.ScriptItem
---@return string heading the start of its text, on one line
function Loader.heading(item)
  local words = item.sql:sub(1, 4 * HEADING_BYTES):gsub("%s+", " ")
  if #words <= HEADING_BYTES then return words end
  return words:sub(1, HEADING_BYTES):gsub(" %S*$", "") .. " ..."
end

---@class moonshard.Omission
---@field file string
---@field line? integer
---@field message string
---@field severity? string

---@param path string
---@param item moonshard.ScriptItem
---@param reason string
---@return moonshard.Omission finding for `moonshard check`
function Loader.omission(path, item, reason)
  return { file = path, line = item.line, message = ("cannot be kept: %s\n  %s"):format(reason, Loader.heading(item)) }
end

---@param item moonshard.ScriptItem
---@return boolean is_definition it stores no rows, and changes no setting
function Loader.is_definition(item)
  return item.kind == "statement" and DEFINES[item.verb] == true
end

-- `pg_dump --create` makes a database and connects to it. Its settings and grants matter, so those are not matched.
local function database_made_by(item)
  if not (item.in_dump and item.sql:find "^%u+ [%u ]*DATABASE ") then return nil end
  local parsed, statement = pcall(Statement.parse, item.sql)
  local root = parsed and statement and statement.root or {}
  if root.tag == "CreatedbStmt" or root.tag == "DropdbStmt" then return root.dbname end
  return (root.objectType or root.objtype) == "OBJECT_DATABASE" and root.object and root.object.sval or nil
end

---@private
---@return moonshard.Error? failure
function Loader:command(item)
  -- These keep psql from running other backslash commands, and none is run here.
  if item.verb == "restrict" or item.verb == "unrestrict" then return nil end
  if self.database and item.in_dump and (item.verb == "connect" or item.verb == "encoding") then
    return self.options.left_out(item, OWN_DATABASES)
  end
  local message = item.sql:match "^%S+" .. " is a command of psql, which a script cannot use here: remove the line"
  return errors.new(errors.sqlstate.refused, message)
end

-- The statement asks for what is so already. A newer pg_dump turns off timeouts that an older server does not have.
local function is_harmless(item, failure)
  return failure.sqlstate == UNDEFINED_OBJECT and item.sql:find "^SET [%l_]+_timeout = 0$"
    or failure.sqlstate == DUPLICATE_SCHEMA and item.sql == "CREATE SCHEMA public"
end

local function dump_hint(item, failure)
  if failure.sqlstate == UNDEFINED_OBJECT and failure.message:find 'role "' then
    return "Create the role on every server, or use pg_dump --no-owner --no-privileges."
  end
  if failure.sqlstate ~= errors.sqlstate.refused then return nil end
  if item.sql:find "^SET client_encoding" then return "Use pg_dump --encoding UTF8." end
  return Loader.is_definition(item) and "`moonshard check RULES --schema DUMP` lists all that cannot be kept, "
    .. "and `moonshard run --skip-refused` loads the rest." or nil
end

-- PostgreSQL becomes a materialized view's owner to refresh it, which the engine leaves to its caller.
---@private
---@return moonshard.Error? failure
function Loader:execute(item, reader)
  local execute = self.options.execute
  if not (item.in_dump and Loader.is_definition(item)) then return execute(item, reader) end
  local name, role = item.sql:match "^ALTER [%u ]+ (.+) OWNER TO (.+)$"
  if name then self.owner_of[name] = role end
  local owner = self.owner_of[item.sql:match "^REFRESH MATERIALIZED VIEW (.+)$"]
  if not owner then return execute(item, reader) end
  local function set_role(sql) return execute(setmetatable({ sql = sql, verb = "set" }, { __index = item }), reader) end
  local failure = set_role("SET ROLE " .. owner) or execute(item, reader)
  local reset_failure = set_role "SET ROLE NONE"
  return failure or reset_failure
end

---@private
---@return moonshard.Error? failure
function Loader:step(item, reader)
  local options = self.options
  if item.kind == "command" then return self:command(item) end
  local database = database_made_by(item)
  if database and database == (self.database or database) then
    self.database = database
    return options.left_out(item, OWN_DATABASES)
  elseif database then
    return errors.new(errors.sqlstate.refused, "the script holds several databases: load one dump for each rules file")
  end

  local failure = self:execute(item, reader)
  if not failure or is_harmless(item, failure) then return nil end
  if options.skips_refused and Loader.is_definition(item) then
    if failure.sqlstate == errors.sqlstate.refused then
      self.has_refused = true
      return options.left_out(item, failure.message)
    elseif self.has_refused and IS_UNDEFINED[failure.sqlstate] then
      return options.left_out(item, failure.message .. ", after an earlier statement was left out")
    end
  end
  failure.hint = failure.hint or item.in_dump and dump_hint(item, failure) or nil
  return failure
end

---Stops at the first failure. Raises if the script cannot be read to its end.
---@param reader moonshard.ScriptReader
---@return moonshard.Error? failure
---@return moonshard.ScriptItem? item that failed
function Loader:run(reader)
  for item in reader.next, reader do
    local failure = self:step(item, reader)
    if failure then return failure, item end
  end
end

---Runs a `copy_from` item on the rows that follow it in the script.
---@param session moonshard.Session
---@param item moonshard.ScriptItem
---@param reader moonshard.ScriptReader
---@return { affected_rows: integer }? result
---@return string? message
---@return string? sqlstate
function Loader.copy_rows(session, item, reader)
  reader:expect_rows()
  local first_line = reader.line
  local done, message, sqlstate = session:copy_from(item.sql, function()
    local ok, chunk = pcall(reader.rows, reader)
    if ok then return chunk end
    return nil, tostring(chunk)
  end)
  local line = message and message:match ".*%(COPY .-, line (%d+)"
  if line then message = ("%s, which is line %d of the script"):format(message, first_line + tonumber(line) - 1) end
  return done, message, sqlstate
end

---Calls `fn`, whose failure then does not abort the script's transaction, if one is open.
---@param session moonshard.Session
---@param fn fun(): moonshard.Error?
---@return moonshard.Error? failure
function Loader.with_savepoint(session, fn)
  if not (session.block and session:raw "SAVEPOINT moonshard_load") then return fn() end
  local failure = fn()
  if failure then session:raw "ROLLBACK TO moonshard_load" end
  session:raw "RELEASE moonshard_load"
  return failure
end

return Loader
