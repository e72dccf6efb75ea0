-- Compares the staged tables with the old nodes, by sums of row hashes that the servers compute.
local changes = require "moonshard.admin.reshard.changes"
local collections = require "moonshard.util.collections"
local errors = require "moonshard.util.errors"
local plan = require "moonshard.admin.reshard.plan"
local reshard_connection = require "moonshard.admin.reshard.connection"
local rows = require "moonshard.admin.reshard.rows"

local checksums = {}

-- Small enough for sums to be exact in Lua.
local MODULUS = 2 ^ 48
local SUM = [[SELECT pg_catalog.count(*), coalesce(pg_catalog.sum(pg_catalog.hashtextextended(
  ROW(%s)::text COLLATE "C", 0)), 0) %% %.0f FROM %s t WHERE (%s) IS NOT TRUE]]

local function sum(job, move, places, field, condition)
  local tables_on, count, hash = {}, 0, 0
  for _, place in ipairs(places) do
    tables_on[place.source] = tables_on[place.source] or {}
    table.insert(tables_on[place.source], SUM:format(rows.comparable(move, "t."), MODULUS, place[field], condition))
  end
  reshard_connection.on_each(job.readers, function(on)
    for _, row in ipairs(tables_on[on.name] and on:run { table.concat(tables_on[on.name], " UNION ALL ") } or {}) do
      count, hash = count + tonumber(row[1]), (hash + tonumber(row[2])) % MODULUS
    end
  end)
  return count, hash
end

---Writes go on meanwhile. Each source is read under one snapshot, and rows that are in a log by then are left out.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@return integer count of the rows compared
function checksums.compare(job, move)
  local targets, is_sharded = plan.targets(move), move.new.kind == "sharded"
  if not (targets[1] or is_sharded) then return 0 end
  for _, on in pairs(job.readers) do on:run { "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" } end
  local condition = changes.backlog(job, move).condition
  local origins = is_sharded and collections.filter(move.origins, plan.is_retired) or move.origins
  local count, hash = sum(job, move, origins, "sql", condition)
  for _, copy in ipairs(is_sharded and { targets } or collections.map(targets, function(place) return { place } end)) do
    local staged_count, staged_hash = sum(job, move, copy, "staged_sql", condition)
    if staged_count ~= count or staged_hash ~= hash then
      errors.raise("wrong_state", 'the copy of "%s" differs from the table (%d rows for %d), so nothing was switched: '
        .. "use --abandon, and start again", move.name, staged_count, count)
    end
  end
  for _, on in pairs(job.readers) do on:rollback() end
  return count
end

return checksums
