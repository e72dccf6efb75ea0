-- Logs which rows change on the old nodes, and brings those rows up to date in the staged tables.
--
-- A trigger logs only a row's identity. To replay an entry, that row is deleted from the staged tables and read again
-- from the old nodes. So order does not matter, and an entry can be replayed twice.
local batches = require "moonshard.admin.reshard.batch"
local collections = require "moonshard.util.collections"
local common_sql = require "moonshard.admin.common_sql"
local definition = require "moonshard.admin.reshard.definition"
local errors = require "moonshard.util.errors"
local plan = require "moonshard.admin.reshard.plan"
local quote = require "moonshard.sql.quote"
local rows = require "moonshard.admin.reshard.rows"

local changes = {}

local BATCH_ENTRIES, CONFLICT_TRIES = 10000, 8
local IS_CONFLICT = { ["23505"] = true, ["23P01"] = true }

local CAPTURE = [[
BEGIN
  IF TG_OP = 'TRUNCATE' THEN RAISE feature_not_supported USING MESSAGE = TG_TABLE_NAME || ' is being resharded'; END IF;
  IF TG_OP <> 'INSERT' THEN INSERT INTO %s VALUES (%s); END IF;
  IF TG_OP <> 'DELETE' THEN INSERT INTO %s VALUES (%s); END IF;
  RETURN NULL;
END]]
local CAPTURED = [[
SELECT DISTINCT tgrelid::regclass::text AS table_sql, tgfoid::regproc::text AS log_sql
FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE pronamespace = to_regnamespace($1)]]
local WORKING_TRIGGERS = "SELECT pg_catalog.count(*) FROM pg_catalog.pg_trigger "
  .. "WHERE tgrelid = $1::pg_catalog.regclass AND tgname ~ '^moonshard_reshard_' AND tgenabled = 'A'"

local function is_rotated(move, name)
  return move.rotation and move.rotation.columns[name]
end

-- A key that is encrypted anew would not find the row's staged copy.
local function has_stable_key(move)
  local key = move.definition.key
  return key[1] and not collections.any(key, function(name) return is_rotated(move, name) end)
end

-- A row's identity is its key or, with no stable key, a hash of all of it. No part may be NULL, which would match no
-- row. Rows that share an identity, as those of a key that is unique only within a node do, are replayed together.
---@return { sql: string, type: string }[]
local function identity(move, alias)
  if not has_stable_key(move) then
    return { { sql = ("pg_catalog.md5(ROW(%s)::text)"):format(rows.comparable(move, alias .. ".")), type = "text" } }
  end
  return collections.map(move.definition.key, function(name)
    return { sql = alias .. "." .. quote.name(name), type = assert(definition.column(move.definition, name)).type }
  end)
end

local function identity_sql(move, alias)
  return table.concat(collections.map(identity(move, alias), function(part) return part.sql end), ", ")
end

local function log_columns(move)
  local columns = collections.map(identity(move, "t"), function(part, i) return ("k%d %s"):format(i, part.type) end)
  return table.concat(columns, ", ")
end

local function log_of(origin)
  return ("%s.log_v1_%s"):format(plan.prefix("log", origin.source), plan.digest(origin.sql))
end

---@param job moonshard.ReshardJob
---@param origin moonshard.ReshardPlace
---@return boolean
function changes.is_captured(job, origin)
  return job.readers[origin.source]:value(WORKING_TRIGGERS, origin.sql) == "2"
end

---Creating a trigger waits for the writers that are under way, so a later copy misses nothing.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
function changes.capture(job, move)
  local formats = { "SET search_path = pg_catalog, pg_temp" }
  for name, value in pairs(has_stable_key(move) and {} or common_sql.FORMATS) do
    formats[#formats + 1] = ("SET %s = '%s'"):format(name, value)
  end
  for _, origin in ipairs(move.origins) do
    local log, on = log_of(origin), origin.sql
    local body = CAPTURE:format(log, identity_sql(move, "OLD"), log, identity_sql(move, "NEW"))
    if not job.readers[origin.source]:value("SELECT pg_catalog.to_regclass($1)", log) then
      job.writers[origin.source]:alter(on, {
        "CREATE SCHEMA IF NOT EXISTS " .. plan.prefix("log", origin.source),
        ("CREATE TABLE %s (%s, entry bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY)"):format(log, log_columns(move)),
        ("CREATE FUNCTION %s() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER %s AS %s"):format(log,
          table.concat(formats, " "), quote.string(body)),
        ("CREATE TRIGGER moonshard_reshard_rows AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW "
          .. "EXECUTE FUNCTION %s()"):format(on, log),
        ("CREATE TRIGGER moonshard_reshard_truncate BEFORE TRUNCATE ON %s EXECUTE FUNCTION %s()"):format(on, log),
        ("ALTER TABLE %s ENABLE ALWAYS TRIGGER moonshard_reshard_rows, "
          .. "ENABLE ALWAYS TRIGGER moonshard_reshard_truncate"):format(on),
      })
    end
  end
end

---@param source string
---@return string sql drops its logs and their triggers
function changes.removal(source)
  return ("DROP SCHEMA IF EXISTS %s CASCADE"):format(plan.prefix("log", source))
end

---Like `removal`, beside live traffic: it locks one table at a time.
---@param on moonshard.ReshardConnection
function changes.stop(on)
  for _, each in ipairs(on:catalog(CAPTURED, plan.prefix("log", on.name))) do
    -- The log goes with its triggers, since a later run takes it as the sign that they are there.
    on:alter(each.table_sql, { ("DROP FUNCTION %s() CASCADE"):format(each.log_sql), "DROP TABLE " .. each.log_sql })
  end
  on:run { changes.removal(on.name) }
end

---Asks each data source once, however many tables move.
---@param job moonshard.ReshardJob
---@return table<moonshard.ReshardMove, true> moves those whose logs are not all empty
function changes.with_entries(job)
  local found = {}
  for source, on in pairs(job.readers) do
    local moves, tests = {}, {}
    for _, move in ipairs(job.moves) do
      for _, origin in ipairs(collections.filter(move.origins, function(each) return each.source == source end)) do
        moves[#moves + 1], tests[#tests + 1] = move, ("EXISTS (SELECT FROM %s)"):format(log_of(origin))
      end
    end
    local sql = ("SELECT pg_catalog.unnest(ARRAY[%s])"):format(table.concat(tests, ", "))
    for i, row in ipairs(tests[1] and on:run { sql } or {}) do
      if row[1] == "t" then found[moves[i]] = true end
    end
  end
  return found
end

---@class moonshard.ReshardBacklog
---@field count integer of entries
---@field is_whole boolean no log has more
---@field condition string SQL: the row `t` is among them
---@field entries table<moonshard.ReshardPlace, string> their numbers, as an array

---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@param limit? integer for each old node
---@return moonshard.ReshardBacklog
function changes.backlog(job, move, limit)
  local backlog, lists = { count = 0, is_whole = true, entries = {} }, {}
  for _, origin in ipairs(move.origins) do
    local row = job.readers[origin.source]:run { ([[
      SELECT pg_catalog.count(*), pg_catalog.array_agg(entry),
        pg_catalog.string_agg(pg_catalog.row_to_json(l)::text, ',')
      FROM (SELECT * FROM %s ORDER BY entry LIMIT %s) l]]):format(log_of(origin), limit or "ALL") }[1]
    local count = tonumber(row[1])
    if count > 0 then backlog.entries[origin], lists[#lists + 1] = row[2], row[3] end
    backlog.count, backlog.is_whole = backlog.count + count, backlog.is_whole and count ~= limit
  end
  backlog.condition = lists[1] and ("(%s) IN (SELECT * FROM pg_catalog.json_to_recordset(%s) AS logged (%s))"):format(
    identity_sql(move, "t"), quote.string("[" .. table.concat(lists, ",") .. "]"), log_columns(move)) or "false"
  return backlog
end

-- A parent's new key may send its children elsewhere, though no trigger has fired for them.
local function log_children(job, move, condition)
  for _, child in ipairs(move.children) do
    local link = assert(child.parent_link)
    for _, origin in ipairs(child.origins) do
      for _, parent in ipairs(plan.places_of(move, move.old.nodes_on[origin.source])) do
        job.writers[origin.source]:run { ("INSERT INTO %s SELECT %s FROM %s c WHERE c.%s IN (SELECT t.%s FROM %s t "
          .. "WHERE %s)"):format(log_of(origin), identity_sql(child, "c"), origin.sql, quote.name(link.join_key),
          quote.name(link.parent_key), parent.sql, condition) }
      end
    end
  end
end

local function replay(job, move, backlog)
  local places = plan.targets(move)
  batches.store(job, move, places, function(batch)
    for _, origin in ipairs(move.origins) do rows.read(job, move, origin, backlog.condition, batch) end
    for _, place in ipairs(places) do
      job.writers[place.source]:run { ("DELETE FROM %s t WHERE %s"):format(place.staged_sql, backlog.condition) }
    end
  end)
  log_children(job, move, backlog.condition)
  for origin, entries in pairs(backlog.entries) do
    job.writers[origin.source]:value(("DELETE FROM %s WHERE entry = ANY ($1)"):format(log_of(origin)), entries)
  end
end

---Calls `fn` again after a violation of a unique key. Staged rows are of different moments, so two may clash although
---the real ones never did, as when one row has given up a value and another has taken it.
---@param fn fun(try: integer): any
---@return any answer
function changes.despite_conflicts(fn)
  for try = 1, CONFLICT_TRIES - 1 do
    local ok, answer = errors.try(fn, try)
    if ok then return answer end
    if not IS_CONFLICT[answer.sqlstate] then error(answer, 0) end
  end
  return fn(CONFLICT_TRIES)
end

---Replays the log up to its end.
---@param job moonshard.ReshardJob
---@param move moonshard.ReshardMove
---@return integer count of entries
function changes.catch_up(job, move)
  local count = 0
  repeat
    local backlog = changes.despite_conflicts(function(try)
      local found = changes.backlog(job, move, BATCH_ENTRIES * 4 ^ (try - 1))
      if found.count > 0 then replay(job, move, found) end
      return found
    end)
    count = count + backlog.count
  until backlog.is_whole
  return count
end

return changes
