-- Has UPDATE, DELETE and FOR UPDATE find their rows as of one moment, under READ COMMITTED.
--
-- Each node finds its rows with a snapshot of its own. Of two rows that another transaction inserts meanwhile,
-- `UPDATE t SET done = true WHERE batch = 7` could change only one. Still, the statement first runs as it is, and keeps
-- its locks. If no other row matches after that, it has done what one server would do at that later moment.
-- Otherwise exec/retries.lua undoes it. The next try reads the matching rows' primary keys under the statement's
-- snapshot, and is restricted to them. WHERE stays, so each node rechecks a row that has changed, as one server does.
-- Where the rows cannot be looked for twice, as with `WHERE random() < 0.5`, exec/overlap.lua decides.
local array = require "moonshard.sql.array"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local keys = require "moonshard.route.keys"
local null = require "moonshard.util.null"
local overlap = require "moonshard.exec.overlap"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local row_locks = require "moonshard.exec.locks.rows"
local statement_snapshot = require "moonshard.exec.statement_snapshot"

local target_rows = {}

local MAY_SELECT = "SELECT pg_catalog.has_table_privilege($1::pg_catalog.text, 'SELECT')"
local KEEP_CHANGING = "could not serialize access: the rows of %s that this statement matches keep changing; run the "
  .. "transaction again"
local MAX_REPEATS = 20

local function cell(answer)
  return result.raw(answer).rows[1][1]
end

local function count_of(answers)
  local count = 0
  for _, answer in ipairs(answers) do count = count + answer.count end
  return count
end

---Raises the 40001 that has the statement run again, with `restricted_tries` set.
---@param logical moonshard.Table
function target_rows.try_again(logical)
  local failure = errors.new(errors.sqlstate.serialization_failure, KEEP_CHANGING:format(logical.name))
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

-- The search for rows needs the right to read the whole table.
local function may_search(dispatcher, targets, places)
  local units, is_asked, item = {}, {}, targets.item
  for _, place in ipairs(places) do
    local name = quote.name(item.schema) .. "." .. quote.name(place[item.index].table)
    units[#units + 1] = not is_asked[place.source]
      and { source = place.source, sql = MAY_SELECT, params = { name }, is_stable = true } or nil
    is_asked[place.source] = true
  end
  for _, answer in ipairs(dispatcher:run(units)) do
    if cell(answer) == "f" then return false end
  end
  return true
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

local function run_restricted(call, targets, places)
  local dispatcher, total, before = call.session.dispatcher, 0, {}
  local snapshot = statement_snapshot.of(call)
  local units = statement_snapshot.apply(snapshot, render.units(targets.identities, call, places))
  for i, answer in ipairs(dispatcher:run(units)) do
    local identities, moment = unpack(result.raw(answer).rows[1])
    before[places[i].source] = moment
    call.state[targets.wanted] = identities ~= null and identities or "{}"
    total = total + #assert(array.parse(call.state[targets.wanted]))
    units[i] = render.unit(targets.restricted, call, places[i])
  end
  local answers = row_locks.write(dispatcher, units, targets.item.table, true, true)
  -- A row that was passed over is gone or no longer matches, unless it lives on under another identity.
  if count_of(answers) < total and has_missed(call, targets, places, answers, before) then
    target_rows.try_again(targets.item.table)
  end
  return answers
end

-- All the rows as one text, in which their order does not show. A cursor can be read only once, so each is replaced.
local function contents(answers)
  local lines = {}
  for i, answer in ipairs(answers) do
    local rows = result.raw(answer).rows
    for _, row in ipairs(rows) do
      local cells = {}
      for n, text in ipairs(row) do cells[n] = text == null and "-" or #text .. ":" .. text end
      lines[#lines + 1] = table.concat(cells)
    end
    answers[i] = cursor.of(answer.columns, rows, answer.count, answer.tag)
    answers[i].exact_text, answers[i].source = answer.exact_text, answer.source
  end
  table.sort(lines)
  return table.concat(lines, "\n")
end

-- A query that only locks rows can simply run again. If two runs agree, that was also the answer at the moment between
-- them, when the commit gates were held and no transaction was half committed.
local function repeat_until_same(call, units, logical, answers)
  local last, probes = contents(answers), {}
  for _ = 1, MAX_REPEATS do
    for i, unit in ipairs(units) do probes[i] = { source = unit.source, sql = "SELECT" } end
    statement_snapshot.read_afresh(call, probes)
    answers = row_locks.write(call.session.dispatcher, units, logical, true)
    local latest = contents(answers)
    if latest == last then return answers end
    last = latest
  end
  overlap.raise()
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
---@param only_locks? boolean the units change nothing
---@return moonshard.Cursor[] answers in the order of `places`
function target_rows.run(call, targets, places, units, logical, only_locks)
  local dispatcher, plan = call.session.dispatcher, assert(call.distributed)
  local tries = (call.whole or call).restricted_tries
  local snapshot = target_rows.snapshot(call)
  if targets and tries and snapshot and not plan.joins_in_place and may_search(dispatcher, targets, places) then
    return run_restricted(call, targets, places)
  end
  local answers, before = row_locks.write(dispatcher, units, logical, true, plan.finds_rows)
  if not dispatcher.pools.consistent_reads then return answers end
  if plan.joins_in_place and snapshot then
    statement_snapshot.check_current(snapshot)
    return answers
  end
  -- If rows were fetched first, the statement's moment is that of their snapshot, and cannot be a later one.
  if snapshot and not statement_snapshot.is_current(snapshot) then
    if targets and not tries then target_rows.try_again(logical) end
    overlap.raise()
  end
  if not before or targets and (snapshot or has_every_key(call, targets, answers)) then return answers end
  if overlap.is_quiet(dispatcher, before) then return answers end
  if targets and may_search(dispatcher, targets, places) then
    if has_missed(call, targets, places, answers, before) then target_rows.try_again(logical) end
    return answers
  end
  if not (only_locks and plan.is_repeatable) then overlap.raise() end
  return repeat_until_same(call, units, logical, answers)
end

return target_rows
