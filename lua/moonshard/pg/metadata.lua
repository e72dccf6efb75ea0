-- The engine's own tables, in the `moonshard` schema of a data source. Each is made on first need.
-- docs/metadata.md describes them. Other releases read them too, so a changed format needs a new name.
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"

local metadata = {}

local NO_PRIVILEGE = "42501"
-- XX000 is "tuple concurrently updated", from two GRANTs on one schema.
local LOST_A_RACE = {
  ["23505"] = true, ["42P06"] = true, ["42P07"] = true, ["42710"] = true, ["42723"] = true, XX000 = true,
}
local CREATE_ATTEMPTS = 4

---@class moonshard.MetadataTable
---@field name string with its version, as in `decision_v1`
---@field functions? string[] in place of a table: what follows each CREATE FUNCTION, with %s for the schema. One of
---them has the name, and every role may call them.
---@field columns? string what CREATE TABLE has in parentheses
---@field privileges? string those that the engine needs on it, as GRANT lists them
---@field needed_by string begins the sentence "... needs the table"
---@field public_read? boolean every role may read it
---@field grants? string[] to PUBLIC, run when it is made; each %s stands for the table

---Where a table is on one data source, or where it will be.
---@class moonshard.MetadataLocation
---@field schema string
---@field table string qualified, and safe to put in SQL
---@field oid? string nil if the table is not there
---@field has_schema boolean
---@field user string

local LOCATE = [[
  SELECT home.table_oid, home.nspname, current_user, pg_catalog.to_regrole('moonshard') IS NOT NULL
  FROM (SELECT) one LEFT JOIN (
    SELECT n.nspname, c.oid AS table_oid
    FROM pg_catalog.pg_namespace n LEFT JOIN %s = %s
    WHERE n.nspname IN ('moonshard', 'moonshard_commit') ORDER BY c.oid, n.nspname LIMIT 1
  ) home ON true]]
local TABLE_NAMED = "pg_catalog.pg_class c ON c.relnamespace = n.oid AND c.relname"
local FUNCTION_NAMED = "pg_catalog.pg_proc c ON c.pronamespace = n.oid AND c.proname"

---@param definition moonshard.MetadataTable
---@return string sql a query of one row, which any role may run
function metadata.locate_sql(definition)
  return LOCATE:format(definition.functions and FUNCTION_NAMED or TABLE_NAMED, quote.string(definition.name))
end

---@param definition moonshard.MetadataTable
---@param row any[] begins with the columns of `locate_sql`, as text
---@return moonshard.MetadataLocation
function metadata.location(definition, row)
  local has_schema = type(row[2]) == "string"
  -- By default a role's search path starts with the schema of its name, so making that would move its new tables.
  local schema = has_schema and row[2] or row[4] == "t" and "moonshard_commit" or "moonshard"
  return {
    schema = schema, table = schema .. "." .. definition.name, has_schema = has_schema, user = row[3],
    oid = type(row[1]) == "string" and row[1] or nil,
  }
end

---@param control moonshard.ControlConnection
---@param definition moonshard.MetadataTable
---@return moonshard.MetadataLocation
function metadata.find(control, definition)
  return metadata.location(definition, control:read(metadata.locate_sql(definition)).rows[1])
end

---@param definition moonshard.MetadataTable
---@param location moonshard.MetadataLocation
---@return string[] statements
function metadata.creation_steps(definition, location)
  local steps = {}
  if location.oid then return steps end
  if not location.has_schema then steps[1] = "CREATE SCHEMA " .. location.schema end
  if definition.functions then
    for _, sql in ipairs(definition.functions) do
      steps[#steps + 1] = "CREATE FUNCTION " .. sql:gsub("%%s", location.schema)
      steps[#steps + 1] = ("GRANT EXECUTE ON FUNCTION %s TO PUBLIC"):format(sql:match "^[^(]+":format(location.schema))
    end
    steps[#steps + 1] = ("GRANT USAGE ON SCHEMA %s TO PUBLIC"):format(location.schema)
    return steps
  end
  steps[#steps + 1] = ("CREATE TABLE %s (%s)"):format(location.table, definition.columns)
  local grants = definition.grants or definition.public_read and { "GRANT SELECT ON %s TO PUBLIC" }
  if grants then steps[#steps + 1] = ("GRANT USAGE ON SCHEMA %s TO PUBLIC"):format(location.schema) end
  for _, grant in ipairs(grants or {}) do steps[#steps + 1] = grant:format(location.table) end
  return steps
end

---@param definition moonshard.MetadataTable
---@param location moonshard.MetadataLocation
---@return string sql what an administrator runs to let the engine's role use the table
function metadata.setup_sql(definition, location)
  local steps, user = metadata.creation_steps(definition, location), quote.name(location.user)
  steps[#steps + 1] = ("GRANT USAGE ON SCHEMA %s TO %s"):format(location.schema, user)
  steps[#steps + 1] = definition.privileges
    and ("GRANT %s ON %s TO %s"):format(definition.privileges, location.table, user)
  return table.concat(steps, "; ") .. ";"
end

---Adds the remedy to a failure for lack of a privilege. Any other failure is returned as it is.
---@param failure any
---@param source string
---@param definition moonshard.MetadataTable
---@param location moonshard.MetadataLocation
---@return any failure
function metadata.explain(failure, source, definition, location)
  if not errors.is(failure) or failure.sqlstate ~= NO_PRIVILEGE then return failure end
  failure.message = ('data source "%s": %s; %s needs the %s %s, so have an administrator run this on each: %s')
    :format(source, failure.message, definition.needed_by, definition.functions and "function" or "table",
      location.table, metadata.setup_sql(definition, location))
  return failure
end

---Makes the table unless it is there. Others may be doing the same.
---@param control moonshard.ControlConnection
---@param definition moonshard.MetadataTable
---@return moonshard.MetadataLocation
function metadata.create(control, definition)
  local location, attempts = metadata.find(control, definition), 0
  while not location.oid do
    attempts = attempts + 1
    local statements = {}
    for i, sql in ipairs(metadata.creation_steps(definition, location)) do statements[i] = { sql } end
    local ok, failure = pcall(control.batch, control, statements)
    if not ok and (attempts >= CREATE_ATTEMPTS or not LOST_A_RACE[(failure --[[@as moonshard.Error]]).sqlstate]) then
      error(metadata.explain(failure, control.source.name, definition, location), 0)
    end
    location = metadata.find(control, definition)
  end
  return location
end

local function run(method, control, definition, location, sql, params)
  local ok, outcome = pcall(method, control, (sql:gsub("%%s", location.table)), params)
  if not ok then error(metadata.explain(outcome, control.source.name, definition, location), 0) end
  return outcome
end

---Runs a statement on a table in a transaction of its own, and explains a missing privilege.
---@param control moonshard.ControlConnection
---@param definition moonshard.MetadataTable
---@param location moonshard.MetadataLocation
---@param sql string each %s stands for the table
---@param params? table
---@return moonshard.ControlResult
function metadata.query(control, definition, location, sql, params)
  return run(control.query, control, definition, location, sql, params)
end

---Like `query`, but read-only. A table that is not there has no rows.
---@return any[][] rows
function metadata.read(control, definition, location, sql, params)
  return location.oid and run(control.read, control, definition, location, sql, params).rows or {}
end

return metadata
