-- Has UPDATE, DELETE and FOR UPDATE find their rows as of one moment, under READ COMMITTED.
--
-- Each node finds its rows with a snapshot of its own. Of two rows that another transaction inserts meanwhile,
-- `UPDATE t SET done = true WHERE batch = 7` could change only one. Still, the statement first runs as it is, and keeps
-- its locks. If no other row matches after that, it has done what one server would do at that later moment.
-- Otherwise exec/retries.lua undoes it. The next try reads the matching rows' primary keys under the statement's
-- snapshot, and is restricted to them. WHERE stays, so each node rechecks a row that has changed, as one server does.
local array = require "moonshard.sql.array"
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local row_locks = require "moonshard.exec.locks.rows"
local statement_snapshot = require "moonshard.exec.statement_snapshot"

local target_rows = {}

-- A transaction that has committed on only some of its sources still holds the commit gate on the others.
local IS_COMMITTING = [[
SELECT EXISTS (SELECT FROM pg_catalog.pg_locks l, pg_catalog.pg_class c
  WHERE c.relname = 'gate_v1' AND l.relation = c.oid AND l.mode = 'RowExclusiveLock')]]
local NOW = "SELECT pg_catalog.txid_current_snapshot(), pg_catalog.has_table_privilege($1::pg_catalog.text, 'SELECT')"
local KEEP_CHANGING = "could not serialize access: the rows of %s that this statement matches keep changing; run the "
  .. "transaction again"
-- With a primary key, a restricted try is doubted only because a key may have changed or been inserted anew.
local RESTRICTED_TRIES = 3

local function cell(answer)
  return result.raw(answer).rows[1][1]
end

local function count_of(answers)
  local count = 0
  for _, answer in ipairs(answers) do count = count + answer.count end
  return count
end

local function try_again(targets)
  local failure = errors.new(errors.sqlstate.serialization_failure, KEEP_CHANGING:format(targets.item.table.name))
  failure.missed_rows = true
  error(failure, 0)
end

-- `WHERE id IN (0, 1)` has missed nothing once it has two rows.
local function has_every_key(call, targets, answers)
  if not targets.key_lists then return false end
  local most = 1
  for _, list in ipairs(targets.key_lists) do most = most * (keys.count(call, list) or math.huge) end
  return count_of(answers) >= most
end

---One round trip.
---@param before table<string, string>? by source, its snapshot before the statement ran there
---@return boolean is_quiet nothing has committed on the servers since then, and nothing is committing
---@return boolean may_search the role may read the whole table, as the search for rows needs
local function survey(dispatcher, targets, places, before)
  local units, now_on, is_quiet, may_search = {}, {}, before ~= nil, true
  for _, place in ipairs(places) do
    local source, item = place.source, targets.item
    if not now_on[source] then
      local name = quote.name(item.schema) .. "." .. quote.name(place[item.index].table)
      units[#units + 1] = before and next(before, (next(before)))
        and { source = source, sql = IS_COMMITTING, is_stable = true } or nil
      units[#units + 1] = { source = source, sql = NOW, params = { name }, is_stable = true }
      now_on[source] = true
    end
  end
  for i, answer in ipairs(dispatcher:run(units)) do
    local row, calm = result.raw(answer).rows[1], units[i].sql == NOW and (before or {})[units[i].source] or "f"
    is_quiet, may_search = is_quiet and row[1] == calm, may_search and row[2] ~= "f"
  end
  return is_quiet, may_search
end

-- Looks for rows that match now, and that the statement has not changed or locked.
local function has_missed(call, targets, places, answers, before)
  local units, found = {}, 0
  for i, place in ipairs(places) do
    call.state[targets.horizon] = before[place.source]:match "^%d+"
    units[i] = render.unit(targets.missed, call, place)
  end
  for _, answer in ipairs(statement_snapshot.read_afresh(call, units)) do found = found + tonumber(cell(answer)) end
  return found > (targets.only_locks and count_of(answers) or 0)
end

local function run_restricted(call, targets, places, tries)
  local dispatcher, total = call.session.dispatcher, 0
  local snapshot = statement_snapshot.of(call)
  local units = statement_snapshot.apply(snapshot, render.units(targets.identities, call, places))
  for i, answer in ipairs(dispatcher:run(units)) do
    local identities = cell(answer)
    call.state[targets.wanted] = identities ~= null and identities or "{}"
    total = total + #assert(array.parse(call.state[targets.wanted]))
    units[i] = render.unit(targets.restricted, call, places[i])
  end
  local answers, before = row_locks.write(dispatcher, units, targets.item.table, true)
  -- A row that was passed over is gone or no longer matches, unless it lives on under another identity.
  local is_doubted = before and count_of(answers) < total and (targets.by_version or tries < RESTRICTED_TRIES)
  if is_doubted and has_missed(call, targets, places, answers, before) then try_again(targets) end
  return answers
end

---The statement's snapshot, if `run` will use it. Call this ahead of a savepoint that may undo `run`, since rolling
---back would drop a snapshot that was taken after it.
---@param call moonshard.Execution
---@return moonshard.StatementSnapshot|false
function target_rows.snapshot(call)
  local plan = assert(call.distributed)
  local is_used = plan.joins_in_place or plan.finds_rows and (plan.reads_first or (call.whole or call).restricted_tries)
  return is_used and statement_snapshot.of(call) or false
end

---Runs the units of a statement that changes or locks the rows that it finds. It needs a transaction.
---@param call moonshard.Execution
---@param targets moonshard.TargetRows?
---@param places moonshard.Place[]
---@param units moonshard.Unit[] one for each place
---@param logical moonshard.Table
---@return moonshard.Cursor[] answers in the order of `places`
function target_rows.run(call, targets, places, units, logical)
  local dispatcher, plan = call.session.dispatcher, assert(call.distributed)
  local tries = (call.whole or call).restricted_tries
  local snapshot = target_rows.snapshot(call)
  if targets and tries and snapshot and not plan.joins_in_place
    and select(2, survey(dispatcher, targets, places)) then
    return run_restricted(call, targets, places, tries)
  end
  local answers, before = row_locks.write(dispatcher, units, logical, true)
  if plan.joins_in_place and snapshot then
    statement_snapshot.check_current(snapshot)
  elseif not targets or tries or not dispatcher.pools.consistent_reads then
    return answers
  elseif snapshot then
    -- Rows were fetched first, so the statement's moment is that of their snapshot, and cannot be a later one.
    if not statement_snapshot.is_current(snapshot) then try_again(targets) end
  elseif before and not has_every_key(call, targets, answers) then
    local is_quiet, may_search = survey(dispatcher, targets, places, before)
    if not is_quiet and may_search and has_missed(call, targets, places, answers, before) then try_again(targets) end
  end
  return answers
end

return target_rows
