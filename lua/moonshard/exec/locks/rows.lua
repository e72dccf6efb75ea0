-- Runs the units of a write that spans nodes, so that their row locks make no deadlock.
-- Sent to all sources at once, two `UPDATE t ... WHERE id IN (0, 1)` could each get one row and wait for the other.
-- So the units run in parallel only while they need not wait. Otherwise they go source by source, in the global order.
local attempt = require "moonshard.exec.locks.attempt"
local move_log = require "moonshard.exec.moves.log"
local order = require "moonshard.txn.order"

local rows = {}

-- In milliseconds: the least lock_timeout, and the longest waits for a lock while those of other sources are held.
-- They stay below a second, after which a deadlock would cost someone their transaction.
local NO_WAIT, PATIENCE = 1, { 100, 200, 400, 800 }
-- For this long after a statement has met a lock, those of its shape skip the parallel try.
local CONTENDED_SECONDS = 1

-- By plan, since a cached plan is never written to.
local contended_until = setmetatable({}, { __mode = "k" })

---The units of one data source.
---@class moonshard.UnitGroup
---@field source string
---@field [integer] moonshard.SourceSql

---@return moonshard.UnitGroup[]
local function group_by_source(sorted)
  local groups = {}
  for _, unit in ipairs(sorted) do
    if not groups[1] or groups[#groups].source ~= unit.source then groups[#groups + 1] = { source = unit.source } end
    table.insert(groups[#groups], unit)
  end
  return groups
end

local function send(dispatcher, units, milliseconds, answer_of)
  local answers = milliseconds and attempt.run(dispatcher, units, true, milliseconds) or dispatcher:run(units, true)
  for i, unit in ipairs(units) do answer_of[unit] = answers[i] end
  return answer_of
end

-- The source that goes first waits as long as the user allows, since the statement holds nothing yet.
local function one_by_one(dispatcher, groups, first, milliseconds)
  local answer_of = send(dispatcher, first, nil, {})
  for _, group in ipairs(groups) do
    if group ~= first then send(dispatcher, group, milliseconds, answer_of) end
  end
  return answer_of
end

-- Another transaction may lock the sources in any order, by `UPDATE ... WHERE id = 1` and then `WHERE id = 0`. So a
-- write that has waited long on a later source releases its locks, and waits on that source first.
local function in_order(dispatcher, groups, undoably)
  local function try(first, milliseconds)
    local function is_held_up(failure) return attempt.is_lock_timeout(failure) and failure.source ~= first.source end
    return undoably(dispatcher, is_held_up, one_by_one, dispatcher, groups, first, milliseconds)
  end
  for _, milliseconds in ipairs(PATIENCE) do
    local answer_of, failure = try(groups[1], milliseconds)
    for _, group in ipairs(groups) do
      if failure and group.source == failure.source then answer_of = try(group, NO_WAIT) end
    end
    if answer_of then return answer_of end
  end
  -- Its rows are never all free at once. Only keeping those that it gets will let it finish.
  return one_by_one(dispatcher, groups, groups[1])
end

local function across_sources(dispatcher, units, groups, undoably)
  local plan, now = dispatcher.options.plan or groups, dispatcher.pools.host.now
  -- A trigger with `EXCEPTION WHEN OTHERS` would swallow our lock timeout, and carry on without its work. And a
  -- rollback would not undo what one does to its session, such as taking an advisory lock.
  if plan.may_catch_errors or plan.runs_user_code and plan.leaves_session_state then
    return one_by_one(dispatcher, groups, groups[1])
  end
  if now() >= (contended_until[plan] or 0) then
    local answer_of = undoably(dispatcher, attempt.is_lock_timeout, send, dispatcher, units, NO_WAIT, {})
    if answer_of then return answer_of end
    contended_until[plan] = now() + CONTENDED_SECONDS
  end
  return in_order(dispatcher, groups, undoably)
end

---Like `dispatcher:run(units, true)`.
---@param dispatcher moonshard.Dispatcher
---@param units moonshard.SourceSql[]
---@param logical moonshard.Table the table that they write
---@param finds_rows? boolean they look for the rows to change or lock, and so could miss one that is moving
---@param may_be_undone? boolean the statement may be rolled back to a savepoint and run again
---@return moonshard.Cursor[] answers in the order of `units`
---@return table<string, string>? before by source, its snapshot ahead of the units; nil if they can miss no row
function rows.write(dispatcher, units, logical, finds_rows, may_be_undone)
  if not units[2] then return dispatcher:run(units, true) end
  local sorted = order.sort(dispatcher.pools, table.move(units, 1, #units, 1, {}), function(unit)
    for i = 1, unit.nodes and table.maxn(unit.nodes) or 0 do
      local node = unit.nodes[i]
      if node and logical.nodes[node.index] == node then return node.table end
    end
  end)
  local watch, all = finds_rows and move_log.watch(dispatcher, logical, units), units
  if watch then sorted, all = watch:surround(sorted), watch:surround(units) end
  local groups, answers = group_by_source(sorted), {}
  local undoably = may_be_undone and attempt.provisionally or attempt.undoably
  local answer_of = groups[2] and dispatcher:atomically(across_sources, dispatcher, all, groups, undoably)
    or send(dispatcher, sorted, nil, {})
  if watch then watch:check(answer_of) end
  for i, unit in ipairs(units) do answers[i] = answer_of[unit] end
  return answers, watch and watch:snapshots(answer_of) or nil
end

return rows
