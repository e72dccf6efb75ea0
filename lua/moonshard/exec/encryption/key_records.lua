-- Reads and writes the table of key check values on one data source.
local check_values = require "moonshard.exec.encryption.check_values"
local errors = require "moonshard.util.errors"
local metadata = require "moonshard.pg.metadata"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"

local key_records = {}

---@type moonshard.MetadataTable
local TABLE = {
  name = "key_check_v1",
  columns = "table_name text, table_oid oid, column_name text, column_number smallint, key_number integer, "
    .. "sealed_probe text, open_probe text, digest text, "
    .. "PRIMARY KEY (table_name, table_oid, column_name, column_number, key_number)",
  privileges = "SELECT, INSERT, DELETE",
  needed_by = "checking encryption keys",
  -- Any role must be able to notice that its rules leave out an encrypted column.
  grants = { "GRANT SELECT (table_name, table_oid, column_name, column_number) ON %s TO PUBLIC" },
}
key_records.TABLE = TABLE

local READ = [[
SELECT sealed_probe, open_probe, digest FROM %s
WHERE table_name = $1 AND table_oid = $2 AND column_name = $3 AND column_number = $4]]
local ADD = "INSERT INTO %s VALUES ($1, $2, $3, $4, 1, $5, $6, $7) ON CONFLICT DO NOTHING"
local FORGET_DROPPED = [[
DELETE FROM %s WHERE table_name = $1 AND table_oid <> $2 AND NOT EXISTS (SELECT FROM pg_class WHERE oid = table_oid)]]

---A cipher or assisted column of the first node on a data source. By the table's oid and the column's number, one that
---was dropped and made again is a new column, and may have another key.
---@class moonshard.KeyedColumn
---@field rule moonshard.EncryptedColumn
---@field stored moonshard.BackingColumn
---@field source string
---@field table string
---@field oid string
---@field number string

local function text_of(cell)
  return type(cell) == "string" and cell or nil
end

local function compare(control, column)
  local location = metadata.find(control, TABLE)
  local params = { column.table, column.oid, column.stored.column, column.number }
  local rows = metadata.read(control, TABLE, location, READ, params)
  for _, row in ipairs(rows) do
    local value = { sealed_probe = text_of(row[1]), open_probe = text_of(row[2]), digest = text_of(row[3]) }
    if check_values.matches(column.rule, column.stored, value) then return true end
  end
  if not rows[1] then return false end
  errors.refuse('%s.%s is stored under another key or encryptor than the rules give %s on data source "%s": correct '
    .. "the rules; or, if its rows are gone or were encrypted anew, run this on each data source: "
    .. "DELETE FROM %s WHERE column_name = %s;", column.rule.table, column.rule.name, column.stored.column,
    column.source, location.table, quote.string(column.stored.column))
end

---Refuses if the column has check values, and none is of this process's key.
---@param control moonshard.ControlConnection
---@param column moonshard.KeyedColumn
---@return boolean? is_recorded
function key_records.compare(control, column)
  -- A role without the privilege, or a read-only server, goes by the stored rows instead.
  return errors.if_allowed(compare, control, column)
end

local function add(control, column, value)
  local name = metadata.create(control, TABLE).table
  control:batch {
    { FORGET_DROPPED:format(name), { column.table, column.oid } },
    { ADD:format(name), {
      column.table, column.oid, column.stored.column, column.number,
      value.sealed_probe or null, value.open_probe or null, value.digest or null,
    } },
  }
end

---Records this process's key, unless another process has just recorded one. It then compares with that.
---@param control moonshard.ControlConnection
---@param column moonshard.KeyedColumn
---@return boolean? is_recorded
function key_records.add(control, column)
  local value = check_values.make(column.rule, column.stored)
  if value then errors.if_allowed(add, control, column, value) end
  return key_records.compare(control, column)
end

local ADD_BY_NAME = [[
INSERT INTO %s SELECT $2::text, attrelid, attname, attnum, 1, $4::text, $5::text, $6::text FROM pg_catalog.pg_attribute
WHERE attrelid = pg_catalog.to_regclass($1) AND attname = $3::name ON CONFLICT DO NOTHING]]

---Gives the statement that records this process's key for a table that the caller's own transaction puts in place.
---@param control moonshard.ControlConnection
---@param schema string?
---@param name string the table's first node on that source
---@param rule moonshard.EncryptedColumn
---@param stored moonshard.BackingColumn
---@return moonshard.SourceSql? unit nil if the encryptor can have no check value
function key_records.unit(control, schema, name, rule, stored)
  local value = check_values.make(rule, stored)
  return value and {
    source = control.source.name, sql = ADD_BY_NAME:format(metadata.create(control, TABLE).table),
    params = { quote.qualified(schema, name), name, stored.column,
      value.sealed_probe or null, value.open_probe or null, value.digest or null },
  }
end

local COLUMNS = [[
SELECT DISTINCT n.nspname, c.relname, c.oid, k.column_name FROM %s k
JOIN pg_class c ON c.oid = k.table_oid AND c.relname = k.table_name JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.column_number AND a.attname = k.column_name
WHERE $1::name[] IS NULL OR c.relname = ANY ($1) AND c.oid = (
  SELECT o.oid FROM pg_class o JOIN pg_namespace s ON s.oid = o.relnamespace
  WHERE o.relname = c.relname AND s.nspname = ANY ($2::name[]) ORDER BY array_position($2, s.nspname) LIMIT 1)
ORDER BY 1, 2, 4]]

---Lists the columns of physical tables that have a check value and still exist.
---@param control moonshard.ControlConnection
---@param location moonshard.MetadataLocation of the check values
---@param only? { names: string[], path: string[] } keeps the tables that these names mean under this search path
---@return { schema: string, name: string, oid: string, column: string }[]
function key_records.columns(control, location, only)
  local params, list = { only and only.names or null, only and only.path[1] and only.path or null }, {}
  for i, row in ipairs(errors.if_allowed(metadata.read, control, TABLE, location, COLUMNS, params) or {}) do
    list[i] = { schema = row[1], name = row[2], oid = row[3], column = row[4] }
  end
  return list
end

return key_records
