-- SQL that `verify`, `dump` and `reshard` have in common.
local collections = require "moonshard.util.collections"

local common_sql = {}

---Rows travel and are compared as text, so every server must print them alike.
common_sql.FORMATS = {
  TimeZone = "UTC", DateStyle = "ISO", IntervalStyle = "postgres", bytea_output = "hex", lc_monetary = "C",
  extra_float_digits = "3",
}

local calls = collections.map(collections.sorted_keys(common_sql.FORMATS), function(name)
  return ("pg_catalog.set_config('%s', '%s', true)"):format(name, common_sql.FORMATS[name])
end)

---Sets those formats until the transaction ends. A policy that would hide rows then gives an error instead.
common_sql.SET_FORMATS = "SELECT pg_catalog.set_config('row_security', 'off', true), " .. table.concat(calls, ", ")

---The number of rows of the table $1, or no row if it is missing. Without statistics, it is guessed from the size.
common_sql.ESTIMATE_ROWS = [[
SELECT CASE WHEN reltuples > 0 THEN reltuples ELSE pg_catalog.pg_relation_size(oid) / 60 END AS rows
FROM pg_catalog.pg_class WHERE oid = pg_catalog.to_regclass($1)]]

---The engine's own schemas, as a pattern of pg_dump.
common_sql.OWN_SCHEMAS = "moonshard(|_commit|_new_*|_old_*|_log_*)"

---A condition on `nspname`: the schema is neither PostgreSQL's nor the engine's.
common_sql.IS_USER_SCHEMA = "nspname !~ '^(pg_|information_schema$|moonshard($|_commit$|_(new|old|log)_))'"

return common_sql
