-- At REPEATABLE READ, finds the rows that were committed after the transaction's snapshot. A unique index sees those,
-- but no query of the transaction does, so a connection of its own asks.
local control_pool = require "moonshard.pg.control_pool"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"

local newer_rows = {}

-- A table that we have just made, truncated or locked has no other writers, and another connection could not read it.
local VIEWPOINT = [[
SELECT pg_catalog.txid_snapshot_xmin(pg_catalog.txid_current_snapshot()) % 4294967296,
  pg_catalog.array_to_string(ARRAY(SELECT pg_catalog.quote_ident(name)
    FROM pg_catalog.unnest(pg_catalog.current_schemas(true)) AS name), ','),
  EXISTS (SELECT FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid()
    AND relation = $1::pg_catalog.regclass AND mode = 'AccessExclusiveLock')]]
local SEARCH_PATH = "SELECT set_config('search_path', $1, true)"
local ALL_ROWS = SEARCH_PATH .. ", set_config('row_security', 'off', true)"
local IS_RECENT = "pg_catalog.age(xmin) <= pg_catalog.age('%s'::pg_catalog.xid)"
-- It leaves out an old row that is being deleted. The transaction's own probe did not find that row, so the deleter
-- is this transaction.
local NEWER = "SELECT n, xmax <> 0 FROM (%s) AS found WHERE xmax = 0 OR " .. IS_RECENT

local function read(control, settings, search_path, sql, params)
  return control:batch({ { settings, { search_path } }, { sql, params } }, "READ ONLY").rows
end

-- Calls `visit(i, ask, oldest)` for each table that others can write to, until that returns true. `ask` runs SQL on
-- another connection to the table's source, and `oldest` is the xmin of the transaction's snapshot.
local function visit_tables(dispatcher, tables, visit)
  local units, pool = {}, control_pool.new(dispatcher.pools, dispatcher.deadline, {})
  for i, each in ipairs(tables) do units[i] = { source = each.source, sql = VIEWPOINT, params = { each.table } } end
  local answers = units[1] and dispatcher:run(units)
  return pool:run(function()
    for i, each in ipairs(tables) do
      local oldest, search_path, is_locked = unpack(result.raw(answers[i]).rows[1])
      local function ask(settings, ...) return pool:on_source(each.source, read, settings, search_path, ...) end
      if is_locked == "f" and visit(i, ask, oldest) then return true end
    end
    return false
  end)
end

---@param dispatcher moonshard.Dispatcher
---@param probes moonshard.Probe[] that the transaction has run, with their values locked
---@param found fun(probe: moonshard.Probe, row: moonshard.UniqueValue, may_be_deleted: boolean)
function newer_rows.find(dispatcher, probes, found)
  local tables = {}
  for i, probe in ipairs(probes) do
    tables[i] = { source = probe.source, table = quote.qualified(probe.batch.key.relation.schema, probe.node.table) }
  end
  visit_tables(dispatcher, tables, function(i, ask, oldest)
    local probe = probes[i]
    for _, row in ipairs(ask(ALL_ROWS, NEWER:format(probe.sql, oldest), probe.params)) do
      found(probe, probe.rows[tonumber(row[1])], row[2] == "t")
    end
  end)
end

---Whether some query finds a row that the transaction's snapshot may hide.
---@param dispatcher moonshard.Dispatcher
---@param queries { source: string, table: string, sql: string, params: table }[] each on one table, ending in its WHERE
---@return boolean
function newer_rows.exist(dispatcher, queries)
  return visit_tables(dispatcher, queries, function(i, ask, oldest)
    return ask(SEARCH_PATH, queries[i].sql .. " AND " .. IS_RECENT:format(oldest), queries[i].params)[1]
  end)
end

return newer_rows
