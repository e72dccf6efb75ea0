-- Merge: runs MERGE as a query that decides what to do with each row, and then a DELETE, an UPDATE and INSERTs.
-- plan/dml/merge.lua shows the statements.
local array = require "moonshard.sql.array"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local null = require "moonshard.util.null"
local quote = require "moonshard.sql.quote"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"

local merge = { atomic = true }

-- The places of the cells in a decision.
local CLAUSE, IDENTITY = 1, 2
-- Rows stay locked from one try to the next, so only a stream of new matching rows can use these up.
local MAX_TRIES = 50

-- Returns the decisions by the step that carries them out; those on matched rows are also under the lock's step.
local function decide(operator, call, walker)
  local limits, rows_of, count, bytes = call.session.generation.rules.limits, {}, 0, 0
  for _, step in ipairs(operator.inputs) do rows_of[step] = {} end
  for _, row in ipairs(result.raw(walker.rows(call, operator.decide)).rows) do
    local cells = row[1] ~= null and assert(array.parse(row[1] --[[@as string]]))
    local step = cells and operator.step_of[cells[CLAUSE]]
    if step then
      count, bytes = count + 1, bytes + #row[1]
      table.insert(rows_of[step], cells)
      if step.keys then table.insert(rows_of[operator.lock], cells) end
    end
  end
  local setting = count > limits.held_rows and "max-gather-rows" or bytes > limits.held_bytes and "max-gather-bytes"
  if setting then
    errors.raise("limit_exceeded", "the rows to merge into %s exceed %s", operator.table.name, setting)
  end
  return rows_of
end

local function array_of(rows, position)
  local elements = {}
  for i, cells in ipairs(rows) do elements[i] = cells[position] end
  return (array.format(elements))
end

-- Rows that are alike have one identity, and a statement needs it once.
local function distinct(rows)
  local list, seen = {}, {}
  for _, cells in ipairs(rows) do
    if not seen[cells[IDENTITY]] then list[#list + 1], seen[cells[IDENTITY]] = cells, true end
  end
  return list
end

local function run_on_matched(step, rows, call, walker)
  rows = distinct(rows)
  for i, hole in ipairs(step.arrays) do call.state[hole] = array_of(rows, i) end
  for i, hole in ipairs(step.keys) do call.state[hole] = array_of(rows, IDENTITY + i) end
  return walker.rows(call, step)
end

local function run_insert(step, rows, call, walker)
  local list = {}
  for i, cells in ipairs(rows) do
    local values = {}
    for j, position in ipairs(step.cells) do
      values[j] = not position and "DEFAULT" or cells[position] == null and "NULL" or quote.string(cells[position])
    end
    list[i] = "(" .. table.concat(values, ",") .. ")"
  end
  call.state[step.values] = { table.concat(list, ",") }
  return walker.rows(call, step)
end

local function count_identities(rows, position)
  local counts = {}
  for _, cells in ipairs(rows) do counts[cells[position]] = (counts[cells[position]] or 0) + 1 end
  return counts
end

-- Each locked row must have exactly one decision. `held` counts the rows that were locked before the decisions were
-- read: those cannot have changed, so if they have too many, two rows of the source have met in one.
local function decisions_hold(operator, decided, locked, held)
  local hold = true
  for identity, count in pairs(decided) do
    local rows = locked[identity]
    if rows and rows == held[identity] and count > rows then
      errors.raise("cardinality_violation", "MERGE command cannot affect row a second time")
    end
    if rows and rows > 1 and operator.is_volatile then
      errors.refuse("a MERGE with a volatile call cannot tell equal rows of %s apart: give the table a primary key",
        operator.table.name)
    end
    hold = hold and count == rows
  end
  return hold
end

-- Another client may change a row between the query and the lock. The query then runs again, as PostgreSQL would look
-- at that row again. Under REPEATABLE READ, the lock itself fails with 40001.
local function decide_and_lock(operator, call, walker)
  local held = {}
  for _ = 1, MAX_TRIES do
    local rows_of = decide(operator, call, walker)
    local matched = rows_of[operator.lock]
    if not (matched and matched[1]) then return rows_of end
    local locked = count_identities(result.raw(run_on_matched(operator.lock, matched, call, walker)).rows, 1)
    if decisions_hold(operator, count_identities(matched, IDENTITY), locked, held) then return rows_of end
    held = locked
  end
  errors.raise("serialization_failure", "could not serialize access: the rows that MERGE matches in %s keep changing",
    operator.table.name)
end

-- A step without rows is not sent, yet PostgreSQL would check that it is allowed.
local function check_idle_steps(operator, dispatcher, rows_of)
  local are_all_sent = operator.steps[1] ~= nil
  for _, step in ipairs(operator.steps) do are_all_sent = are_all_sent and rows_of[step][1] ~= nil end
  if are_all_sent then return end
  local answer = dispatcher:run({ { source = operator.check_place.source, sql = operator.may_write } })[1]
  local is_writable, is_granted = unpack(result.raw(answer).rows[1])
  if is_writable ~= "t" then errors.raise("read_only", "cannot execute MERGE in a read-only transaction") end
  if is_granted ~= "t" then errors.raise("no_privilege", "permission denied for table %s", operator.table.name) end
end

---@param operator moonshard.MergeOperator
function merge.run(operator, call, walker)
  local dispatcher = call.session.dispatcher
  if operator.needs_exact_text and dispatcher.settings.inexact then
    errors.refuse("MERGE into %s passes values as text, which is exact only while DateStyle is ISO and "
      .. "extra_float_digits is 1 or more", operator.table.name)
  end
  local check = render.unit(operator.check, call, operator.check_place)
  dispatcher:describe(check.source, check.sql, check.types)
  local rows_of, count = decide_and_lock(operator, call, walker), 0
  check_idle_steps(operator, dispatcher, rows_of)
  for _, step in ipairs(operator.steps) do
    local run, rows = step.keys and run_on_matched or run_insert, rows_of[step]
    if rows[1] then count = count + result.raw(run(step, rows, call, walker)).count end
  end
  return { cursor.empty(("MERGE %d"):format(count)) }
end

---@param operator moonshard.MergeOperator
function merge.explain(operator, _, step)
  step.label, step.detail = "Merge", operator.table.name
end

return merge
