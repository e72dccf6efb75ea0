-- SQL that does a costly check only if a table has changed since the check last ran on the connection.
-- A server parses a prepared statement again after any change to a table in it, and parsing turns 'now' into the
-- transaction's start. So the check runs in the transaction that parses the statement, and in no later one.
local quote = require "moonshard.sql.quote"

local on_change = {}

local JUST_PARSED = "'now'::pg_catalog.timestamptz = pg_catalog.now()"
local KEEPS_SNAPSHOT = "pg_catalog.current_setting('transaction_isolation') <> 'read committed'"
-- query_to_xml is how plain SQL runs a query from a string. It gives '' for no rows.
local QUERY = "WITH watched AS (SELECT FROM %s) SELECT WHERE CASE WHEN %s "
  .. "THEN pg_catalog.query_to_xml(%s, false, true, '')%s END"

local function query(tables, check, reads_catalog, ending)
  return QUERY:format(tables, reads_catalog and JUST_PARSED .. " OR " .. KEEPS_SNAPSHOT or JUST_PARSED,
    quote.string(check), ending)
end

---@param tables string quoted names, with commas between them. They get a reader's lock.
---@param check string a query that fails if something is wrong
---@param reads_catalog? boolean an older snapshot could hide the change from it, so under one it always runs
---@return string sql gives no row
function on_change.sql(tables, check, reads_catalog)
  return query(tables, check, reads_catalog, " IS NULL")
end

---@param tables string as for `sql`
---@param check string a query of the catalog that gives no row if something is wrong
---@return string sql gives one row, unless `check` runs and gives none
function on_change.condition(tables, check)
  return query(tables, check, true, "::pg_catalog.text <> '' ELSE true")
end

return on_change
