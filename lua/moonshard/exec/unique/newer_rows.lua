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
local SETTINGS = "SELECT set_config('search_path', $1, true), set_config('row_security', 'off', true)"
-- A row that is older than the snapshot, and that someone is deleting: if the transaction does not see it, that is us.
local NEWER = "SELECT n, xmax <> 0 FROM (%s) AS found "
  .. "WHERE xmax = 0 OR pg_catalog.age(xmin) <= pg_catalog.age('%s'::pg_catalog.xid)"

local function ask(control, probe, oldest, search_path)
  local statements = { { SETTINGS, { search_path } }, { NEWER:format(probe.sql, oldest), probe.params } }
  return control:batch(statements, "READ ONLY").rows
end

---@param dispatcher moonshard.Dispatcher
---@param probes moonshard.Probe[] that the transaction has run, with their values locked
---@param found fun(probe: moonshard.Probe, row: moonshard.UniqueValue, may_be_deleted: boolean)
function newer_rows.find(dispatcher, probes, found)
  local units, pool = {}, control_pool.new(dispatcher.pools, dispatcher.deadline, {})
  for i, probe in ipairs(probes) do
    local name = quote.qualified(probe.batch.key.relation.schema, probe.node.table)
    units[i] = { source = probe.source, sql = VIEWPOINT, params = { name } }
  end
  local answers = units[1] and dispatcher:run(units)
  pool:run(function()
    for i, probe in ipairs(probes) do
      local oldest, search_path, is_locked = unpack(result.raw(answers[i]).rows[1])
      for _, row in ipairs(is_locked == "f" and pool:on_source(probe.source, ask, probe, oldest, search_path) or {}) do
        found(probe, probe.rows[tonumber(row[1])], row[2] == "t")
      end
    end
  end)
end

local SEARCH_PATH = "SELECT set_config('search_path', $1, true)"
local IS_RECENT = " AND pg_catalog.age(xmin) <= pg_catalog.age('%s'::pg_catalog.xid)"

local function has_recent(control, query, oldest, search_path)
  local statements = { { SEARCH_PATH, { search_path } }, { query.sql .. IS_RECENT:format(oldest), query.params } }
  return control:batch(statements, "READ ONLY").rows[1] ~= nil
end

---Whether some query finds a row that the transaction's snapshot may hide.
---@param dispatcher moonshard.Dispatcher
---@param queries { source: string, table: string, sql: string, params: table }[] each on one table, ending in its WHERE
---@return boolean
function newer_rows.exist(dispatcher, queries)
  local units, pool = {}, control_pool.new(dispatcher.pools, dispatcher.deadline, {})
  for i, query in ipairs(queries) do units[i] = { source = query.source, sql = VIEWPOINT, params = { query.table } } end
  local answers = dispatcher:run(units)
  return pool:run(function()
    for i, query in ipairs(queries) do
      local oldest, search_path, is_locked = unpack(result.raw(answers[i]).rows[1])
      if is_locked == "f" and pool:on_source(query.source, has_recent, query, oldest, search_path) then return true end
    end
    return false
  end)
end

return newer_rows
