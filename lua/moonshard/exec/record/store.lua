-- Reads and writes one database's id and placement records. docs/metadata.md gives the formats.
local json = require "cjson"
local key_records = require "moonshard.exec.encryption.key_records"
local metadata = require "moonshard.pg.metadata"
local notices = require "moonshard.exec.locks.notices"
local null = require "moonshard.util.null"
local random = require "moonshard.ffi.random"
local reshard_store = require "moonshard.exec.record.reshard_store"
local stored_code_sql = require "moonshard.exec.catalog.stored_code_sql"

local store = {}

-- Every role may read both, so that a read-only role is protected too. Neither holds a value from a user's row.
---@type moonshard.MetadataTable
local SOURCE = {
  name = "source_v1", columns = "id uuid NOT NULL, only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row)",
  privileges = "SELECT, INSERT", needed_by = "recording the rules", public_read = true,
}
---@type moonshard.MetadataTable
local PLACEMENT = {
  name = "placement_v1",
  columns = "schema_name text, table_name text, version bigint NOT NULL, record jsonb NOT NULL, "
    .. "relations regclass[] NOT NULL, PRIMARY KEY (schema_name, table_name)",
  privileges = "SELECT, INSERT, UPDATE", needed_by = "recording the rules", public_read = true,
}

local OWN_PATH = { "SET LOCAL search_path TO DEFAULT" }
local FACTS = [[
SELECT source.*, placement.*, (SELECT system_identifier FROM pg_catalog.pg_control_system()) || '.' || d.oid,
  pg_catalog.extract('epoch', pg_catalog.pg_postmaster_start_time()), pg_catalog.pg_is_in_recovery(),
  pg_catalog.current_setting('default_transaction_read_only'), pg_catalog.to_json(pg_catalog.current_schemas(false)),
  keys.*, ]] .. reshard_store.EXISTS .. ", EXISTS (" .. stored_code_sql.unnamed_functions .. [[),
  ]] .. reshard_store.SERVER_TIME .. [[

FROM pg_catalog.pg_database d, (]] .. metadata.locate_sql(SOURCE) .. ") source, (" .. metadata.locate_sql(PLACEMENT)
  .. ") placement, (" .. metadata.locate_sql(key_records.TABLE) .. ") keys "
  .. "WHERE d.datname = pg_catalog.current_database()"

-- A regclass follows its table through dump and restore, and points at nothing once the table is dropped.
local RECORDS = [[
SELECT schema_name, table_name, version, record, to_json(ARRAY(
  SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.oid = ANY (relations::oid[]) AND n.nspname = schema_name AND record->'nodes' ? c.relname::text))
FROM %s WHERE $1::text IS NULL OR table_name = $1 ORDER BY 1, 2]]
local SUMMARIES = "SELECT schema_name, table_name, version, record->>'source', " .. notices.SQL .. ", "
  .. reshard_store.EXISTS .. ", " .. reshard_store.SERVER_TIME .. " FROM (SELECT) one LEFT JOIN %s ON true"
local RELATIONS = [[
SELECT n.nspname, c.relname, c.oid, c.relkind FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = ANY ($1::name[]) AND c.relkind IN ('r', 'p', 'f', 'v', 'm')
  AND (c.relname = ANY ($2::name[]) OR starts_with(c.relname, $3))]]
local WRITE = [[
INSERT INTO %s AS stored VALUES ($1, $2, $3::int8 + 1, $4, $5::oid[]::regclass[])
ON CONFLICT (schema_name, table_name) DO UPDATE
SET version = excluded.version, record = excluded.record, relations = excluded.relations WHERE stored.version = $3]]

---The database that a connection has reached.
---@class moonshard.Database
---@field id? string random, and kept by replicas, dumps and clones; nil until a table is recorded there
---@field lineage string the same on a primary and its standbys
---@field instance string the same only for connections to one database of one running server
---@field is_standby boolean
---@field read_only boolean
---@field search_path string[]
---@field source_table moonshard.MetadataLocation
---@field placement_table moonshard.MetadataLocation
---@field key_table moonshard.MetadataLocation the check values of encryption keys
---@field reshardings moonshard.Resharding[]
---@field has_unnamed_code boolean it has a user's function behind a cast or a standard operator
---@field server_time? number when it was asked

---@class moonshard.StoredRecord
---@field schema string
---@field name string
---@field version integer
---@field record moonshard.PlacementRecord
---@field standing string[] the physical tables that it was written for and that are still there

---@class moonshard.RecordSummaries
---@field [integer] { schema: string, name: string, version: integer, source: string, notice: any } of each record
---@field has_reshardings? boolean the database has their table
---@field server_time? number when it was asked

local function read_id(control, database)
  local row = metadata.read(control, SOURCE, database.source_table, "SELECT id FROM %s")[1]
  database.id = row and row[1]
end

---@param control moonshard.ControlConnection
---@return moonshard.Database
function store.identify(control)
  local row = control:batch({ OWN_PATH, { FACTS } }, "READ ONLY").rows[1]
  local database = {
    source_table = metadata.location(SOURCE, row), placement_table = metadata.location(PLACEMENT, { unpack(row, 5) }),
    lineage = row[9], instance = row[9] .. "@" .. row[10], is_standby = row[11] == "t",
    read_only = row[11] == "t" or row[12] == "on", search_path = json.decode(row[13]),
    key_table = metadata.location(key_records.TABLE, { unpack(row, 14) }),
    reshardings = row[18] == "t" and reshard_store.read(control) or {}, has_unnamed_code = row[19] == "t",
    server_time = tonumber(row[20]),
  }
  read_id(control, database)
  return database
end

---@param a moonshard.Database
---@param b moonshard.Database
---@return boolean same one may be a standby of the other, but not a restored dump
function store.is_same_database(a, b)
  return a.id == b.id and a.lineage == b.lineage
end

---@param control moonshard.ControlConnection
---@param database moonshard.Database
---@param name? string only the records of tables with this name
---@return moonshard.StoredRecord[]
function store.records(control, database, name)
  local records = {}
  for i, row in ipairs(metadata.read(control, PLACEMENT, database.placement_table, RECORDS, { name or null })) do
    records[i] = {
      schema = row[1], name = row[2], version = tonumber(row[3]), record = json.decode(row[4]),
      standing = json.decode(row[5]),
    }
  end
  return records
end

---@param control moonshard.ControlConnection
---@param database moonshard.Database
---@return moonshard.RecordSummaries
function store.summaries(control, database)
  local rows, summaries = metadata.read(control, PLACEMENT, database.placement_table, SUMMARIES), {}
  for i, row in ipairs(rows) do
    summaries[i] = type(row[1]) == "string"
      and { schema = row[1], name = row[2], version = tonumber(row[3]), source = row[4], notice = row[5] } or nil
  end
  summaries.has_reshardings = database.reshardings[1] ~= nil or rows[1] ~= nil and rows[1][6] == "t"
  summaries.server_time = rows[1] and tonumber(rows[1][7]) or database.server_time
  return summaries
end

---@alias moonshard.FoundRelations table<string, { oid: string, kind: string }> by name

---@param control moonshard.ControlConnection
---@param schemas string[]
---@param names string[]
---@param prefix? string also finds the names that start with this
---@return table<string, moonshard.FoundRelations> found by schema
function store.relations(control, schemas, names, prefix)
  local found = {}
  for _, row in ipairs(control:read(RELATIONS, { schemas, names, prefix or null }).rows) do
    found[row[1]] = found[row[1]] or {}
    found[row[1]][row[2]] = { oid = row[3], kind = row[4] }
  end
  return found
end

---Makes the two tables and the database's id, unless they are there. Others may be doing the same.
---@param control moonshard.ControlConnection
---@param database moonshard.Database
function store.prepare(control, database)
  if not database.placement_table.oid then database.placement_table = metadata.create(control, PLACEMENT) end
  if database.id then return end
  local location = metadata.create(control, SOURCE)
  metadata.query(control, SOURCE, location, "INSERT INTO %s VALUES ($1) ON CONFLICT DO NOTHING",
    { random.uuid(4, true) })
  database.source_table = location
  read_id(control, database)
end

---@param control moonshard.ControlConnection
---@param database moonshard.Database
---@param row { schema: string, name: string, replaces: integer, record: moonshard.PlacementRecord, oids: string[] }
---@return boolean written false if the version is no longer `replaces`, which is 0 for no row
function store.write(control, database, row)
  local location, oids = database.placement_table, "{" .. table.concat(row.oids, ",") .. "}"
  local params = { row.schema, row.name, row.replaces, json.encode(row.record), oids }
  return metadata.query(control, PLACEMENT, location, WRITE, params).count == 1
end

---@param control moonshard.ControlConnection
---@param database moonshard.Database
---@return boolean
function store.may_write(control, database)
  local location = database.placement_table
  local test = location.oid and ("has_table_privilege(%s::oid, 'INSERT')"):format(location.oid)
    or location.has_schema and ("has_schema_privilege('%s', 'CREATE')"):format(location.schema)
    or "has_database_privilege(current_database(), 'CREATE')"
  return control:read("SELECT " .. test).rows[1][1] == "t"
end

---@param database moonshard.Database
---@return string sql what an administrator runs to let the engine's role record its rules
function store.setup_sql(database)
  local placement = setmetatable({ has_schema = true }, { __index = database.placement_table })
  return metadata.setup_sql(SOURCE, database.source_table) .. " " .. metadata.setup_sql(PLACEMENT, placement)
end

return store
