-- Reads what copying rows must know of a physical table, and the rows themselves. Nothing here is cached, since a new
-- trigger or foreign key must be seen at once.
local array = require "moonshard.sql.array"
local lossless = require "moonshard.exec.lossless"
local map = require("moonshard.util.collections").map
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local stamps = require "moonshard.exec.catalog.stamps"

local stored_tables = {}

---@class moonshard.IncomingKey
---@field schema string of the table that has the foreign key
---@field table string
---@field columns string[]
---@field referenced string[]

---@class moonshard.StoredTrigger
---@field name string
---@field events integer `pg_trigger.tgtype`
---@field is_always boolean it was enabled with ENABLE ALWAYS

---@class moonshard.StoredTable: moonshard.SinkTable its columns are all but the generated ones
---@field is_plain boolean it has no partitions, no tables that inherit from it, no rules and no row security
---@field is_own boolean the role may alter it
---@field triggers moonshard.StoredTrigger[] the user's that are enabled. Those of lookup indexes must fire.
---@field incoming moonshard.IncomingKey[] the foreign keys that refer to it

-- The bits of `tgtype`.
stored_tables.INSERT, stored_tables.DELETE, stored_tables.UPDATE = 4, 8, 16

local COLUMNS = [[ARRAY(SELECT %s FROM pg_catalog.pg_attribute
  WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum)]]
local KEY = [[ARRAY(SELECT attname FROM pg_catalog.unnest(k.%s) WITH ORDINALITY AS part (number, place)
  JOIN pg_catalog.pg_attribute ON attrelid = k.%s AND attnum = number ORDER BY place)::pg_catalog.text]]
local DESCRIBE = ([[
SELECT c.relkind = 'r' AND NOT (c.relhassubclass OR c.relhasrules OR pg_catalog.row_security_active(c.oid)),
  pg_catalog.pg_has_role(c.relowner, 'USAGE'), %s, %s,
  ARRAY(SELECT ARRAY[tgname::pg_catalog.text, tgtype::pg_catalog.text, tgenabled::pg_catalog.text]::pg_catalog.text
    FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid AND %s AND tgenabled IN ('O', 'A') ORDER BY tgname),
  ARRAY(SELECT ARRAY[n.nspname::pg_catalog.text, r.relname::pg_catalog.text, %s, %s]::pg_catalog.text
    FROM pg_catalog.pg_constraint k JOIN pg_catalog.pg_class r ON r.oid = k.conrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = r.relnamespace WHERE k.confrelid = c.oid ORDER BY k.oid),
  c.relnamespace::pg_catalog.regnamespace
FROM pg_catalog.pg_class c WHERE c.oid = pg_catalog.to_regclass($1)]]):format(COLUMNS:format "attname",
  COLUMNS:format "pg_catalog.format_type(atttypid, atttypmod)", stamps.is_users_trigger,
  KEY:format("conkey", "conrelid"), KEY:format("confkey", "confrelid"))

---@return any[]
local function list(text)
  return assert(array.parse(text))
end

local function from_row(node, row)
  local stored = { source = node.source, sql = row[7] .. "." .. quote.name(node.table), is_plain = row[1] == "t",
    is_own = row[2] == "t", columns = list(row[3]), types = list(row[4]), triggers = {}, incoming = {} }
  for i, text in ipairs(list(row[5])) do
    local parts = list(text)
    stored.triggers[i] = { name = parts[1], events = tonumber(parts[2]), is_always = parts[3] == "A" }
  end
  for i, text in ipairs(list(row[6])) do
    local parts = list(text)
    stored.incoming[i] = { schema = parts[1], table = parts[2], columns = list(parts[3]), referenced = list(parts[4]) }
  end
  return stored
end

---@param dispatcher moonshard.Dispatcher
---@param wanted { node: moonshard.DataNode, schema: string? }[]
---@return (moonshard.StoredTable|false)[] tables false for one that does not exist
function stored_tables.describe(dispatcher, wanted)
  local units, tables = {}, {}
  for i, each in ipairs(wanted) do
    units[i] = { source = each.node.source, sql = DESCRIBE, params = { quote.qualified(each.schema, each.node.table) } }
  end
  for i, answer in ipairs(units[1] and dispatcher:run(units) or {}) do
    local row = result.raw(answer).rows[1]
    tables[i] = row and from_row(wanted[i].node, row) or false
  end
  return tables
end

local BEFORE = 2

---@param stored moonshard.StoredTable
---@param event "INSERT"|"UPDATE"|"DELETE"
---@param only_after? boolean
---@return moonshard.StoredTrigger? trigger the first that the event fires
function stored_tables.trigger_on(stored, event, only_after)
  local mask = stored_tables[event] + (only_after and BEFORE or 0)
  for _, trigger in ipairs(stored.triggers) do
    if bit.band(trigger.events, mask) == stored_tables[event] then return trigger end
  end
end

---@param alias string
---@param names string[]
---@return string sql such as `t.a, t.b`
function stored_tables.column_list(alias, names)
  return table.concat(map(names, function(name) return alias .. "." .. quote.name(name) end), ", ")
end

---A condition that picks rows by the ctids in `$1`.
stored_tables.LISTED = "t.ctid = ANY ($1::pg_catalog.tid[])"

---@class moonshard.RowQuery
---@field table moonshard.StoredTable
---@field columns string[]
---@field condition string on the table, which it calls `t`
---@field ctids string[] its `$1`
---@field extra? string SQL for one more column

---Locks rows, and reads them as text that loses nothing, whatever DateStyle says.
---@param dispatcher moonshard.Dispatcher
---@param queries moonshard.RowQuery[]
---@return any[][][] rows for each query: the columns, then the ctid, then the extra column
function stored_tables.lock_rows(dispatcher, queries)
  local units = {}
  for i, query in ipairs(queries) do
    local sql = ("SELECT %s, t.ctid, %s FROM %s AS t WHERE %s FOR UPDATE OF t"):format(
      stored_tables.column_list("t", query.columns), query.extra or "NULL", query.table.sql, query.condition)
    units[i] = { source = query.table.source, sql = sql, params = { array.format(query.ctids) } }
  end
  local answers = dispatcher.settings.inexact and lossless.run(dispatcher, units, math.huge) or dispatcher:run(units)
  return map(answers, function(answer) return result.raw(answer).rows end)
end

return stored_tables
