-- Lets a statement notice that it may have missed a row which was moving between two of its nodes.
--
-- `UPDATE sale SET units = 0 WHERE id = 4` may look at the row's new node before the move commits there, and at the
-- old node after. So a move leaves a record on the source that it left, with its transaction id on the destination.
-- The statement notes each source's snapshot before its units, and reads the records after them. A record whose id
-- the destination's snapshot did not show means a possible miss, and exec/retries.lua runs the statement again.
--
-- A statement on one node needs none of this: a row that has left the node no longer meets its conditions.
-- Nor does REPEATABLE READ, where the server itself reports a row that was deleted meanwhile.
local control_connection = require "moonshard.pg.control_connection"
local errors = require "moonshard.util.errors"
local metadata = require "moonshard.pg.metadata"
local result = require "moonshard.pg.result"
local statement_snapshot = require "moonshard.exec.statement_snapshot"

local move_log = {}

---@type moonshard.MetadataTable
local TABLE = {
  name = "move_v1", needed_by = "moving a row to another node", privileges = "SELECT, INSERT, UPDATE, DELETE",
  columns = "table_name text, destination text, xid bigint, moved_at timestamptz NOT NULL, "
    .. "PRIMARY KEY (table_name, destination, xid)",
  public_read = true,
}

-- Names the database and this run of its server, since transaction ids mean nothing after a restore elsewhere.
local HERE = "pg_catalog.concat(EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time()), ' ', "
  .. "pg_catalog.current_database())"
local ARRIVAL = ("SELECT %s, pg_catalog.txid_current()"):format(HERE)
local BEFORE = ("SELECT %s, pg_catalog.txid_current_snapshot(), pg_catalog.txid_current_if_assigned()"):format(HERE)
local FIND_LOG = "SELECT relnamespace::pg_catalog.regnamespace FROM pg_catalog.pg_class WHERE relname = 'move_v1'"
local ANY_RECORD = "SELECT FROM %s WHERE table_name = $1 LIMIT 1"
local UNSEEN = [[
SELECT FROM %s WHERE table_name = $1 AND destination = $2 AND xid >= pg_catalog.txid_snapshot_xmin($3)
  AND NOT pg_catalog.txid_visible_in_snapshot(xid, $3) AND xid IS DISTINCT FROM $4 LIMIT 1]]
local RECORD = "INSERT INTO %s VALUES ($1, $2, $3, pg_catalog.clock_timestamp()) ON CONFLICT DO NOTHING"
-- Each new record pays for removing the oldest few. SKIP LOCKED keeps movers from waiting for each other.
local PRUNE = [[
DELETE FROM %s WHERE ctid = ANY (ARRAY(SELECT ctid FROM %s WHERE moved_at < pg_catalog.now() - interval '1 day'
  AND ctid = ANY (ARRAY(SELECT ctid FROM %s WHERE table_name = $1 AND destination = $2 ORDER BY xid LIMIT 4)
    || ARRAY(SELECT ctid FROM %s LIMIT 4)) FOR UPDATE SKIP LOCKED))]]
local SCHEMAS = { moonshard = true, moonshard_commit = true }

---@type table<moonshard.Pool, string> the log's name, where it is known to exist
local log_on = setmetatable({}, { __mode = "k" })
---@type table<moonshard.Table, true> the tables whose rows this process knows to have moved
local has_moves = setmetatable({}, { __mode = "k" })

-- A cursor can be read only once.
local rows_read = setmetatable({}, { __mode = "k" })

local function rows_of(answer)
  rows_read[answer] = rows_read[answer] or result.raw(answer).rows
  return rows_read[answer]
end

---@param logical moonshard.Table
---@param how string
function move_log.raise_missed(logical, how)
  local failure = errors.new(errors.sqlstate.serialization_failure,
    ("could not serialize access: a row of %s %s; run the transaction again"):format(logical.name, how))
  failure.row_moved = true
  error(failure, 0)
end

---@param plan moonshard.Plan
---@return boolean likely a statement of a transaction block should be ready to run again
function move_log.may_interfere(plan)
  for _, use in ipairs(next(has_moves) and (plan.kind ~= "read" or plan.locks) and plan.uses or {}) do
    if has_moves[use.table] then return true end
  end
  return false
end

---The statements that record moves. They must run in the transaction that moves the rows.
---@param dispatcher moonshard.Dispatcher
---@param moves { table: moonshard.Table, from: string, to: string }[] with the names of data sources
---@return moonshard.SourceSql[]
function move_log.record_units(dispatcher, moves)
  local pools, questions, question_on, units, listed = dispatcher.pools, {}, {}, {}, {}
  for _, move in ipairs(moves) do
    local pool = pools:of(move.from)
    log_on[pool] = log_on[pool] or control_connection.run(pool.source, pools.host, metadata.create, TABLE).table
    if not question_on[move.to] then
      questions[#questions + 1] = { source = move.to, sql = ARRIVAL }
      question_on[move.to] = #questions
    end
  end
  local arrivals = {}
  for i, answer in ipairs(dispatcher:run(questions)) do arrivals[i] = rows_of(answer)[1] end
  for _, move in ipairs(moves) do
    local name, log, arrival = move.table.name, log_on[pools:of(move.from)], arrivals[question_on[move.to]]
    local key = table.concat({ name, move.from, move.to }, "\0")
    if not listed[key] then
      units[#units + 1] = { source = move.from, sql = RECORD:format(log), params = { name, arrival[1], arrival[2] } }
      units[#units + 1] = not dispatcher.transaction:keeps_snapshot()
        and { source = move.from, sql = PRUNE:gsub("%%s", log), params = { name, arrival[1] } } or nil
    end
    listed[key], has_moves[move.table] = true, true
  end
  return units
end

---@class moonshard.MoveWatch
---@field private dispatcher moonshard.Dispatcher
---@field private table moonshard.Table
---@field private before table<string, moonshard.SourceSql> by source
---@field private after table<string, moonshard.SourceSql>
local Watch = {}
Watch.__index = Watch

---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table the table whose rows the units change or lock
---@param units { source: string }[]
---@return moonshard.MoveWatch? watch nil if they can miss nothing
function move_log.watch(dispatcher, logical, units)
  if logical.kind ~= "sharded" or not units[2] then return nil end
  if dispatcher.transaction and dispatcher.transaction:keeps_snapshot() then return nil end
  local before, after = {}, {}
  for _, unit in ipairs(units) do
    local source = unit.source
    if not before[source] then
      local log = log_on[dispatcher.pools:of(source)]
      before[source] = { source = source, sql = BEFORE }
      after[source] = { source = source, sql = log and ANY_RECORD:format(log) or FIND_LOG,
        params = log and { logical.name } }
    end
  end
  return setmetatable({ dispatcher = dispatcher, table = logical, before = before, after = after }, Watch)
end

---Puts the watch's own queries before and after each source's units, so that they cost no round trip.
---@param units moonshard.SourceSql[]
---@return moonshard.SourceSql[]
function Watch:surround(units)
  local all, first, last = {}, {}, {}
  for i, unit in ipairs(units) do first[unit.source], last[unit.source] = first[unit.source] or i, i end
  for i, unit in ipairs(units) do
    all[#all + 1] = first[unit.source] == i and self.before[unit.source] or nil
    all[#all + 1] = unit
    all[#all + 1] = last[unit.source] == i and self.after[unit.source] or nil
  end
  return all
end

---@param answer_of table<moonshard.SourceSql, moonshard.Cursor> for all that `surround` gave
---@return table<string, string> snapshots by source, as they were before its units
function Watch:snapshots(answer_of)
  local snapshots = {}
  for source, unit in pairs(self.before) do snapshots[source] = rows_of(answer_of[unit])[1][2] end
  return snapshots
end

---Raises 40001 if a row may have been missed.
---@param answer_of table<moonshard.SourceSql, moonshard.Cursor> for all that `surround` gave
function Watch:check(answer_of)
  local dispatcher, origins, units = self.dispatcher, {}, {}
  for source, unit in pairs(self.after) do
    local pool = dispatcher.pools:of(source)
    for _, row in ipairs(rows_of(answer_of[unit])) do
      if SCHEMAS[row[1]] then log_on[pool] = row[1] .. "." .. TABLE.name end
      if unit.params then has_moves[self.table] = true end
      origins[source] = log_on[pool]
    end
  end
  if not next(origins) then return end
  for _, unit in pairs(self.before) do
    local params = { self.table.name, unpack(rows_of(answer_of[unit])[1]) }
    for source, log in pairs(origins) do
      units[#units + 1] = { source = source, sql = UNSEEN:format(log), params = params }
    end
  end
  for _, answer in ipairs(dispatcher:run(units)) do
    if rows_of(answer)[1] then
      has_moves[self.table] = true
      move_log.raise_missed(self.table, "was moved to another node while this statement ran")
    end
  end
end

local function send(dispatcher, units, answer_of)
  for i, answer in ipairs(dispatcher:run(units)) do answer_of[units[i]] = answer end
  return answer_of
end

local function values(map)
  local list = {}
  for _, value in pairs(map) do list[#list + 1] = value end
  return list
end

---For work of several round trips, in place of `surround`. Call it before the first.
---@param snapshot? moonshard.StatementSnapshot|false an earlier one, under which the work finds its rows
---@return fun() check call it after the last
function Watch:begin(snapshot)
  local answer_of = send(self.dispatcher, statement_snapshot.apply(snapshot or false, values(self.before)), {})
  return function() self:check(send(self.dispatcher, values(self.after), answer_of)) end
end

---Like `dispatcher:run(units)`, for queries that must not miss a moving row.
---@param dispatcher moonshard.Dispatcher
---@param logical moonshard.Table
---@param units moonshard.SourceSql[]
---@return moonshard.Cursor[] answers
function move_log.run(dispatcher, logical, units)
  local watch = move_log.watch(dispatcher, logical, units)
  if not watch then return dispatcher:run(units) end
  local answer_of, answers = send(dispatcher, watch:surround(units), {}), {}
  watch:check(answer_of)
  for i, unit in ipairs(units) do answers[i] = answer_of[unit] end
  return answers
end

return move_log
