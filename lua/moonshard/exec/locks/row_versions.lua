-- Follows a row from the version that a statement's snapshot shows to its latest one, as a server does after a wait.
-- Looking for the row by its key cannot do that once the key has changed. `currtid2` follows the chain of versions,
-- which stays whole for as long as the snapshot is held.
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local statement_snapshot = require "moonshard.exec.statement_snapshot"

local row_versions = {}

local MAY_SELECT = "SELECT pg_catalog.has_table_privilege($1::pg_catalog.text, 'SELECT')"
local LATEST = "SELECT tableoid, pg_catalog.currtid2(tableoid::pg_catalog.regclass::pg_catalog.text, ctid) FROM %s "
  .. "WHERE %s"
local KEYS_AT = "SELECT ROW(%s)::pg_catalog.text, %s FROM %s WHERE tableoid = $1 AND ctid = $2"

local function first_row(dispatcher, unit)
  return result.raw(dispatcher:run({ unit })[1]).rows[1]
end

local function name_at(locked, place)
  return quote.qualified(locked.schema, place[locked.index].table)
end

---@param dispatcher moonshard.Dispatcher
---@param locked moonshard.LockedTable
---@param place moonshard.Place
---@return boolean may_follow the role may read the system columns there
function row_versions.may_follow(dispatcher, locked, place)
  return first_row(dispatcher, { source = place.source, sql = MAY_SELECT, params = { name_at(locked, place) } })[1]
    == "t"
end

---@param snapshot moonshard.StatementSnapshot
---@param locked moonshard.LockedTable
---@param place moonshard.Place
---@param keys string[] the row's identity and then each key, as the snapshot shows them
---@return string[]? keys the same of its latest version; nil if it has been deleted
function row_versions.latest(snapshot, locked, place, keys)
  local name, columns, tests, texts = name_at(locked, place), {}, {}, {}
  for i, column in ipairs(locked.columns) do
    columns[i] = quote.name(column)
    tests[i], texts[i] = ("%s = $%d"):format(columns[i], i), ("pg_catalog.to_json(%s) #>> '{}'"):format(columns[i])
  end
  local find = LATEST:format(name, table.concat(tests, " AND "))
  local read = KEYS_AT:format(table.concat(columns, ", "), table.concat(texts, ", "), name)
  local dispatcher, last_tried = snapshot.dispatcher, nil
  -- The row may change again between the two queries. If the chain has not grown, it ends in a deletion.
  while true do
    local unit = { source = place.source, sql = find, params = { unpack(keys, 2) } }
    local address = first_row(dispatcher, statement_snapshot.apply(snapshot, { unit })[1])
    if not address or address[2] == last_tried then return nil end
    local latest = first_row(dispatcher, { source = place.source, sql = read, params = address })
    if latest then return latest end
    last_tried = address[2]
  end
end

return row_versions
