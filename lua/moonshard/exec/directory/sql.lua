-- The SQL that reads a directory, confirms its entries, and keeps a tenant from moving under a transaction.
--
-- The keys are spread over 64 advisory locks. A READ COMMITTED transaction shares those of the keys that it routes by,
-- and a move takes its key's lock on every data source. Hosts must agree on these numbers: see docs/metadata.md.
local quote = require "moonshard.sql.quote"

local sql = {}

-- In the message of a failed confirmation.
sql.CHANGED = "moonshard: the directory has changed"

local LOCK_CLASS, ALL_KEYS = 1836278898, 64
local LOCK_OF_KEY = "pg_catalog.hashtext({key}::text) & 63"
local SHARE = ("SELECT pg_catalog.pg_advisory_xact_lock_shared(%d, %%s)"):format(LOCK_CLASS)
local TAKE = ("SELECT pg_catalog.pg_advisory_xact_lock(%d, %%s)"):format(LOCK_CLASS)
-- The cast fails. With a constant for its argument, it would fail while the statement is planned.
local FAIL = ("pg_catalog.concat('%s ', pg_catalog.pg_backend_pid())::integer"):format(sql.CHANGED)

-- `= ANY ($1)` comes first, so that the keys get the column's own type and equality.
local ENTRIES = "(SELECT {key}, {value}::text FROM {table} WHERE {key} = ANY ($1){lock}) entry (key, value)"

sql.SHARE_ALL_KEYS, sql.TAKE_ALL_KEYS = SHARE:format(ALL_KEYS), TAKE:format(ALL_KEYS)

-- The schemas that have a table of some name. Those of the engine, such as a resharding's, do not count.
sql.SCHEMAS = [[
SELECT nspname, pg_catalog.pg_table_is_visible(c.oid)
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relname = $1 AND relkind IN ('r', 'p') AND nspname !~ '^(pg_|moonshard_(new|old|log)_)' ORDER BY 1]]

local TEMPLATES = {
  fetch = "SELECT asked.position, entry.value FROM " .. ENTRIES
    .. " JOIN pg_catalog.unnest($1) WITH ORDINALITY asked (key, position) ON asked.key = entry.key",
  share_one = SHARE:format(LOCK_OF_KEY) .. " FROM {table} WHERE {key} = $1",
  share_many = SHARE:format("number") .. " FROM (SELECT DISTINCT " .. LOCK_OF_KEY
    .. " AS number FROM {table} WHERE {key} = ANY ($1) ORDER BY 1) locks",
  confirm_one = "SELECT " .. FAIL
    .. " WHERE COALESCE((SELECT {value}::text FROM {table} WHERE {key} = $1{lock}), '') <> $2",
  confirm_many = "SELECT " .. FAIL .. " FROM " .. ENTRIES
    .. " RIGHT JOIN ROWS FROM (pg_catalog.unnest($1), pg_catalog.unnest($2::text[])) used (key, value)"
    .. " ON used.key = entry.key WHERE COALESCE(entry.value, '') <> used.value",
  take = TAKE:format(LOCK_OF_KEY) .. " FROM {table} WHERE {key} = $1",
  lock_entry = "SELECT {value}::text FROM {table} WHERE {key} = $1 FOR UPDATE",
  update = "UPDATE {table} SET {value} = $2 WHERE {key} = $1",
  delete = "DELETE FROM {table} WHERE {key} = $1",
}

---@type table<moonshard.Directory, { schema: string, [boolean]: table<string, string> }>
local written = setmetatable({}, { __mode = "k" })

local function write(from, lock)
  local parts, texts = { table = quote.qualified(from.found_in, from.name), key = quote.name(from.key_column),
    value = quote.name(from.value_column), lock = lock }, {}
  for name, template in pairs(TEMPLATES) do texts[name] = template:gsub("{(%a+)}", parts) end
  return texts
end

---@param from moonshard.Directory whose table has been found: see `reader.find`
---@param locks_entries? boolean the confirmations also fail if an entry has moved since the transaction's snapshot
---@return table<string, string> texts by the names in TEMPLATES
function sql.of(from, locks_entries)
  if not written[from] or written[from].schema ~= from.found_in then
    written[from] = { schema = assert(from.found_in), [false] = write(from, ""),
      [true] = write(from, " FOR KEY SHARE") }
  end
  return written[from][locks_entries or false]
end

return sql
