-- The table of lookup entries. An entry says "this node has a row whose value has this hash", and lies on the data
-- source that the hash chooses, its home. An entry too many costs a query; a missing one would hide a row.
local ask = require "moonshard.exec.ask"
local bit = require "bit"
local canonical = require "moonshard.key.canonical"
local errors = require "moonshard.util.errors"
local hash = require "moonshard.ffi.hash"
local integer = require "moonshard.key.integer"
local metadata = require "moonshard.pg.metadata"
local on_change = require "moonshard.pg.on_change"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local triggers = require "moonshard.exec.lookup_index.triggers"
local trust = require "moonshard.exec.trust"

local entries = {}

---@type moonshard.MetadataTable
entries.TABLE = {
  name = "lookup_v1",
  columns = "index_id text COLLATE \"C\", value_hash bigint, row_hash bigint, entry_id uuid DEFAULT gen_random_uuid(), "
    .. "source_name text NOT NULL, table_name text NOT NULL, PRIMARY KEY (index_id, value_hash, row_hash, entry_id)",
  privileges = "SELECT, INSERT, UPDATE, DELETE",
  needed_by = "a lookup index",
}

local LOCATE = "SELECT l.*, pg_catalog.has_table_privilege(l.table_oid, 'SELECT') "
  .. "AND pg_catalog.has_schema_privilege(l.nspname, 'USAGE') FROM (" .. metadata.locate_sql(entries.TABLE) .. ") l"

local GIVEN = "ROWS FROM (pg_catalog.unnest($4::pg_catalog.int8[]), pg_catalog.unnest($5::pg_catalog.int8[])) "
  .. "AS given (value_hash, row_hash)"
local OF_NODE = "e.index_id = $1 AND e.source_name = $2 AND e.table_name = $3"
local MATCHES = OF_NODE .. " AND e.value_hash = given.value_hash AND e.row_hash = given.row_hash"

-- Each row has an entry of its own, and nothing here waits for a lock. So entries cause no deadlock.
local STATEMENTS = {
  add = "INSERT INTO %s (index_id, source_name, table_name, value_hash, row_hash) SELECT $1, $2, $3, given.* FROM "
    .. GIVEN,
  remove = "DELETE FROM %s WHERE ctid = ANY (ARRAY(SELECT (SELECT e.ctid FROM %s e WHERE " .. MATCHES
    .. " LIMIT 1 FOR UPDATE SKIP LOCKED) FROM " .. GIVEN .. "))",
  missing = "SELECT given.row_hash FROM " .. GIVEN .. " WHERE NOT EXISTS (SELECT FROM %s e WHERE " .. MATCHES
    .. " OFFSET 0)",
}
local CLEAR = "DELETE FROM %s e WHERE " .. OF_NODE

-- Gives a row if the index is complete.
-- No line may end with a literal: SQL that might continue one on the next line is never prepared.
local IS_COMPLETE = [[
SELECT true AS complete FROM pg_catalog.pg_trigger t
WHERE t.tgrelid = %s::pg_catalog.regclass AND t.tgname = %s AND t.tgenabled = 'A' AND t.tgattr[0] =
  (SELECT attnum FROM pg_catalog.pg_attribute WHERE attrelid = t.tgrelid AND attname = %s)]]
-- No row: the index is not complete. A row of NULLs: no node has the values.
local READ = "SELECT %s e.source_name, e.table_name FROM (%s) c "
  .. "LEFT JOIN %s e ON e.index_id = %s AND e.value_hash %s %s"
local OF_MANY = { distinct = "DISTINCT", test = "= ANY ($1::pg_catalog.int8[])", limit = "" }
local OF_ONE = { distinct = "DISTINCT", test = "= $1::pg_catalog.int8", limit = "" }
local FIRST_TWO = { distinct = "", test = OF_ONE.test, limit = "LIMIT 2" }

---@class moonshard.EntryTable: moonshard.MetadataLocation
---@field is_readable boolean it exists, and the session's role may read it
---@field found_at number

-- By pools, and then by source and role.
local locations = setmetatable({}, { __mode = "k" })

---@param dispatcher moonshard.Dispatcher
---@param source string
---@param is_needed? boolean look again, even if it was missing a moment ago
---@return moonshard.EntryTable
function entries.locate(dispatcher, source, is_needed)
  local known, now = locations[dispatcher.pools] or {}, dispatcher.pools.host.now()
  locations[dispatcher.pools] = known
  local scope = dispatcher.settings.scope
  local key = scope and source .. "\0" .. scope or source
  local found = known[key]
  if found and (found.is_readable or not is_needed and trust.holds(found.found_at, now)) then return found end
  local row = ask.rows(dispatcher, source, LOCATE)[1]
  found = metadata.location(entries.TABLE, row) --[[@as moonshard.EntryTable]]
  found.is_readable, found.found_at = row[5] == "t", now
  known[key] = found
  return found
end

---@param rule moonshard.LookupIndex
---@param key moonshard.Key
---@return string value_hash in decimal
---@return string home
function entries.place(rule, key)
  local text = type(key) == "string" and key or integer.text(key --[[@as integer]])
  local number = bit.rshift(hash.partition.text(text), 1)
  local sources = rule.table.sources
  return tostring(number):sub(1, -#"ULL" - 1), sources[hash.jump(number, #sources) + 1]
end

local function array_of(numbers)
  return "{" .. table.concat(numbers, ",") .. "}"
end

local function unit_for(dispatcher, home, sql, params)
  local location = entries.locate(dispatcher, home, true)
  return { source = home, sql = (sql:gsub("%%s", location.table)), params = params }
end

---Appends a unit for each home of some rows' entries.
---@param units moonshard.SourceSql[]
---@param dispatcher moonshard.Dispatcher
---@param action "add"|"remove"|"missing" the last gives the row hashes that have no entry
---@param index { id: string, type: string, rule: moonshard.LookupIndex }
---@param node moonshard.NodeName that has the rows
---@param rows string[][] each begins with `triggers.entry_columns`
---@return moonshard.SourceSql[] units
function entries.add_units(units, dispatcher, action, index, node, rows)
  local read, shares = canonical.reader(index.type).text, {}
  for _, row in ipairs(rows) do
    local value_hash, home = entries.place(index.rule, (assert(read(row[1]))))
    shares[home] = shares[home] or { values = {}, rows = {} }
    table.insert(shares[home].values, value_hash)
    table.insert(shares[home].rows, row[2])
  end
  for home, share in pairs(shares) do
    units[#units + 1] = unit_for(dispatcher, home, STATEMENTS[action],
      { index.id, node.source, node.table, array_of(share.values), array_of(share.rows) })
  end
  return units
end

---Appends the units that remove all of a node's entries.
---@param units moonshard.SourceSql[]
---@param dispatcher moonshard.Dispatcher
---@param index { id: string, rule: moonshard.LookupIndex }
---@param node moonshard.NodeName
function entries.add_clearing_units(units, dispatcher, index, node)
  for _, home in ipairs(index.rule.table.sources) do
    units[#units + 1] = unit_for(dispatcher, home, CLEAR, { index.id, node.source, node.table })
  end
end

---@param dispatcher moonshard.Dispatcher
---@param units moonshard.SourceSql[]
function entries.write(dispatcher, units)
  if not units[1] then return end
  local ok, failure = pcall(dispatcher.run, dispatcher, units, true)
  if ok then return end
  local source, scope = errors.is(failure) and (failure --[[@as moonshard.Error]]).source, dispatcher.settings.scope
  local location = source and locations[dispatcher.pools][scope and source .. "\0" .. scope or source]
  error(location and metadata.explain(failure, source --[[@as string]], entries.TABLE, location) or failure, 0)
end

local function read_texts(index, node, location, form)
  local name = quote.qualified(index.schema, node.table)
  local is_complete = IS_COMPLETE:format(quote.string(name), quote.string(triggers.marker(index, node.source)),
    quote.string(index.rule.column))
  local function read_if(condition)
    return READ:format(form.distinct, condition, location.table, quote.string(index.id), form.test, form.limit)
  end
  return { sql = read_if(is_complete), on_change = read_if(on_change.condition(name, is_complete)) }
end

local function read_unit(index, home, location, form, param)
  local node, made = index.rule.table.nodes_on[home][1], index.reads[form] or {}
  index.reads[form] = made
  made[home] = made[home] or read_texts(index, node, location, form)
  return { source = home, sql = made[home].sql, params = { param }, nodes = { node }, is_stable = form ~= OF_MANY,
    on_change = made[home].on_change, reads_catalog = true }
end

---The query for one key's first two entries, for a caller that has no session. Its columns are `source_name` and
---`table_name`. Its `on_change` looks for the index's marker only after the table has changed, so it must not stay
---prepared once it has given no row.
---@param pools moonshard.Pools
---@param index moonshard.StoredIndex
---@param key moonshard.Key
---@return moonshard.SourceSql? unit nil until a session has found the table of entries on the key's home
function entries.query(pools, index, key)
  local value_hash, home = entries.place(index.rule, key)
  local location = locations[pools] and locations[pools][home]
  return location and location.is_readable and read_unit(index, home, location, FIRST_TWO, value_hash) or nil
end

local function by_index(a, b)
  return a.index < b.index
end

---@param dispatcher moonshard.Dispatcher
---@param index moonshard.StoredIndex
---@param keys moonshard.Key[]
---@return moonshard.DataNode[]? nodes those that may have any of the keys; nil if the index cannot tell
function entries.nodes_of(dispatcher, index, keys)
  local hashes_on, units = {}, {}
  for _, key in ipairs(keys) do
    local value_hash, home = entries.place(index.rule, key)
    hashes_on[home] = hashes_on[home] or {}
    table.insert(hashes_on[home], value_hash)
  end
  for home, hashes in pairs(hashes_on) do
    local location = entries.locate(dispatcher, home)
    if not location.is_readable then return nil end
    units[#units + 1] = hashes[2] and read_unit(index, home, location, OF_MANY, array_of(hashes))
      or read_unit(index, home, location, OF_ONE, hashes[1])
  end
  local nodes, seen, node_at = {}, {}, index.rule.table.node_at
  for _, answer in ipairs(units[1] and dispatcher:run(units) or units) do
    local rows = result.raw(answer).rows
    if not rows[1] then return nil end
    for _, row in ipairs(type(rows[1][1]) == "string" and rows or {}) do
      local node = node_at[row[1]] and node_at[row[1]][row[2]]
      if not node then return nil end
      if not seen[node] then nodes[#nodes + 1], seen[node] = node, true end
    end
  end
  table.sort(nodes, by_index)
  return nodes
end

return entries
