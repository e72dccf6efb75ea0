-- LockRows: locks its input's rows in their order, until the Limit above it has enough.
-- The input is read without locks. Each candidate is then locked by its key, with the query's own conditions, so
-- PostgreSQL rechecks a row that has changed. One that no longer matches, or is skipped, makes way for the next.
-- A row that is not found may live on under another key. If nothing else depends on the candidates' snapshot, they
-- are read again. Otherwise the row is followed to its latest version, or the whole statement runs again.
local array = require "moonshard.sql.array"
local attempt = require "moonshard.exec.locks.attempt"
local cursor = require "moonshard.pg.cursor"
local lossless = require "moonshard.exec.lossless"
local move_log = require "moonshard.exec.moves.log"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local row_versions = require "moonshard.exec.locks.row_versions"
local statement_snapshot = require "moonshard.exec.statement_snapshot"
local targets = require "moonshard.route.targets"

local lock_rows = { atomic = true }

-- Candidates that are read beyond those wanted, since other workers hold the first rows of a queue.
local SPARE = 16
-- Locking in order costs a round trip whenever the source changes. With more than this, first try without waiting.
local MAX_ROUND_TRIPS = 8
local SKIP_LOCKED = { " SKIP LOCKED" }

---The rows of the locked tables that have one identity. A join may give several result rows for them.
---@class moonshard.LockTarget
---@field place moonshard.Place
---@field keys string[] the identity, and then each key
---@field rows? any[][] what locking them gave; nil before that
---@field is_gone? boolean locking them gave nothing, and the input has been read again since
---@field is_held? boolean it was locked before the input was last read
---@field given integer how many of its candidates have had their turn

---@class moonshard.RowLocker
---@field operator moonshard.LockRowsOperator
---@field call moonshard.Execution
---@field lossless? boolean
---@field place_of table<string, moonshard.Place> by the node's number
---@field target_of table<moonshard.Place, table<string, moonshard.LockTarget>> by identity
---@field rows any[][] the answer so far
---@field first? moonshard.Cursor the first answer of a node, for its columns
---@field is_inexact? boolean
---@field may_read_again boolean no other read of the statement depends on the snapshot of the candidates
---@field snapshot? moonshard.StatementSnapshot that of the candidates
local Locker = {}
Locker.__index = Locker

---@param group moonshard.LockTarget[] all on one node
function Locker:unit(group, place)
  for i, hole in ipairs(self.operator.arrays) do
    local values = {}
    for j, target in ipairs(group) do values[j] = target.keys[i] end
    self.call.state[hole] = array.format(values)
  end
  return render.unit(self.operator.template, self.call, place)
end

---One round trip.
---@param groups { place: moonshard.Place, [integer]: moonshard.LockTarget }[]
function Locker:send(groups)
  local session, units = self.call.session, {}
  for i, group in ipairs(groups) do units[i] = self:unit(group, group.place) end
  local answers = self.lossless and session.dispatcher.settings.inexact
    and lossless.run(session.dispatcher, units, session.generation.rules.limits.rows) or session.dispatcher:run(units)
  self.first = self.first or answers[1]
  for i, group in ipairs(groups) do
    self.is_inexact = self.is_inexact or not cursor.joining({ self.first, answers[i] }).exact_text
    local asked = {}
    for _, target in ipairs(group) do asked[target.keys[1]], target.rows = target, {} end
    for _, row in ipairs(result.raw(answers[i]).rows) do
      local target = asked[table.remove(row)]
      if target then table.insert(target.rows, row) end
    end
  end
end

local function by_node(batch)
  local groups, group_at = {}, {}
  for _, target in ipairs(batch) do
    if not group_at[target.place] then
      group_at[target.place] = { place = target.place }
      table.insert(groups, group_at[target.place])
    end
    table.insert(group_at[target.place], target)
  end
  return groups
end

-- Keeps the order: neighbours on one node share a statement, and neighbours on one source a round trip.
local function in_order(batch, one_by_one)
  local trips, group = {}, nil
  for _, target in ipairs(batch) do
    if one_by_one then group = nil end
    if not group or group.place.source ~= target.place.source then trips[#trips + 1] = {} end
    if not group or group.place ~= target.place then
      group = { place = target.place }
      table.insert(trips[#trips], group)
    end
    table.insert(group, target)
  end
  return trips
end

-- Takes all the locks at once if all are free. Otherwise it keeps none, since waiting with later rows held is what
-- makes a deadlock.
function Locker:try_at_once(batch)
  local state, hole = self.call.state, assert(self.operator.skip_locked)
  local has_all = attempt.undoably(self.call.session.dispatcher, attempt.is_lock_timeout, function()
    state[hole] = SKIP_LOCKED
    self:send(by_node(batch))
    for _, target in ipairs(batch) do
      if not target.rows[1] then return false end
    end
    return true
  end)
  state[hole] = nil
  for _, target in ipairs(has_all and {} or batch) do target.rows = nil end
  return has_all
end

-- A row that is not found may have a new primary key or, without one, a new version.
-- SKIP LOCKED need not look: a row that was updated meanwhile was locked meanwhile.
function Locker:may_have_moved(target)
  return not (self.operator.skips or target.rows[1] or target.is_gone)
end

-- Has exec/retries.lua run the whole statement again, unless no other transaction can be the cause.
function Locker:require_unchanged()
  if statement_snapshot.is_current(assert(self.snapshot)) then return end
  move_log.raise_missed(self.operator.scatter.driver.table, "was changed while this statement ran")
end

-- Finds out what has become of a row that was not found, and locks its latest version if it has no primary key.
function Locker:follow(target)
  local operator, place, tried = self.operator, target.place, target.keys[1]
  local locked = operator.followed
  if not (locked and row_versions.may_follow(self.call.session.dispatcher, locked, place)) then
    return self:require_unchanged()
  end
  while not target.rows[1] do
    local keys = row_versions.latest(assert(self.snapshot), locked, place, target.keys)
    if not keys or keys[1] == tried then return end
    -- The new primary key may be that of another candidate, and the row would be returned twice.
    if not operator.by_version then return self:require_unchanged() end
    local version = { place = place, keys = keys }
    self:send({ { version, place = place } })
    target.rows, tried = version.rows, keys[1]
  end
end

---@param batch moonshard.LockTarget[]
function Locker:lock(batch)
  if not batch[1] then return end
  local operator = self.operator
  if not operator.waits then return self:send(by_node(batch)) end
  local trips = in_order(batch, operator.by_version)
  if trips[MAX_ROUND_TRIPS + 1] and operator.skip_locked and self:try_at_once(batch) then return end
  for _, groups in ipairs(trips) do
    self:send(groups)
    if (self.may_read_again or operator.by_version) and self:may_have_moved(groups[1][1]) then return end
  end
end

---@param rows any[][] the input's
---@return moonshard.LockTarget[] candidates without those that had their turn after an earlier read
---@return any[][] read for each, the query's columns as the input has them
function Locker:candidates(rows)
  local list, read, seen, width = {}, {}, {}, #self.operator.arrays
  for _, row in ipairs(rows) do
    local place, keys = self.place_of[row[#row - width]], { unpack(row, #row - width + 1) }
    local target = self.target_of[place][keys[1]] or { place = place, keys = keys, given = 0 }
    self.target_of[place][keys[1]], seen[target] = target, (seen[target] or 0) + 1
    if seen[target] > target.given then
      list[#list + 1], read[#list + 1] = target, table.move(row, 1, #row - width - 1, 1, {})
    end
  end
  return list, read
end

---Forgets the answer so far, so that the next read alone decides its rows and their order. The locks stay.
function Locker:start_again()
  self.rows = {}
  statement_snapshot.release(self.call)
  self.call.state[statement_snapshot] = nil
  for _, by_identity in pairs(self.target_of) do
    for _, target in pairs(by_identity) do
      target.given, target.is_held = 0, target.rows and target.rows[1] ~= nil
      -- If it is a candidate again, it gets one more try. A policy can hide a row from FOR UPDATE for good.
      if target.rows and self:may_have_moved(target) then target.rows, target.is_gone = nil, true end
    end
  end
end

local function includes(rows, wanted)
  for _, row in ipairs(rows) do
    local equal = 0
    while equal < #wanted and row[equal + 1] == wanted[equal + 1] do equal = equal + 1 end
    if equal == #wanted then return true end
  end
  return false
end

---Adds a candidate's row to the answer, once it has been locked.
---@param read any[] the row under the snapshot
---@return boolean is_stale only another read can tell the right row
function Locker:give(target, read)
  local operator = self.operator
  target.given = target.given + 1
  -- In `job JOIN step FOR UPDATE OF job`, the query that locks reads `step` at a later moment, and on each node at
  -- another. So its row counts only if the snapshot had the same.
  if self.snapshot and operator.reads_unlocked and not operator.skips then
    if target.is_held or includes(target.rows, read) then
      self.rows[#self.rows + 1] = read
      return false
    end
    if not self.may_read_again then self:require_unchanged() elseif target.rows[1] then return true end
  elseif self:may_have_moved(target) and not self.may_read_again then
    self:follow(target)
  end
  self.rows[#self.rows + 1] = target.rows[target.given]
  return self.may_read_again and self:may_have_moved(target)
end

---Locks candidates, never more at a time than are still wanted.
---@param rows any[][] the input's
---@return boolean is_stale it stopped at a row that needs another read
function Locker:take(rows, wanted)
  local first, candidates, read = 1, self:candidates(rows)
  while candidates[first] and #self.rows < wanted do
    local last, batch, listed = math.min(#candidates, first + wanted - #self.rows - 1), {}, {}
    for i = first, last do
      local target = candidates[i]
      if not (target.rows or listed[target]) then batch[#batch + 1], listed[target] = target, true end
    end
    self:lock(batch)
    -- The batch ends early at a row that was not found.
    while first <= last and candidates[first].rows do
      if self:give(candidates[first], read[first]) then return true end
      first = first + 1
    end
  end
  return false
end

local function new_locker(operator, call, demand)
  local self = { operator = operator, call = call, lossless = demand.lossless, place_of = {}, target_of = {},
    rows = {} }
  local places = targets.scattered(call, operator.scatter)
  self.snapshot = call.state[statement_snapshot] or nil
  self.may_read_again = not self.snapshot
  for _, place in ipairs(places) do
    self.place_of[tostring(place[operator.scatter.driver.index].index)], self.target_of[place] = place, {}
  end
  return setmetatable(self, Locker), places
end

---@param operator moonshard.LockRowsOperator
function lock_rows.run(operator, call, walker, demand)
  walker.supply(call, operator.template)
  local locker, places = new_locker(operator, call, demand)
  -- SKIP LOCKED may pass over a row that is moving, since its mover has locked it.
  local watch = not operator.skips and move_log.watch(call.session.dispatcher, operator.scatter.driver.table, places)
  local any_place, check_moves = places[1], watch and watch:begin(locker.snapshot)
  -- As in PostgreSQL, the rows that OFFSET passes over are locked too.
  local cut = demand.cut
  local wanted = cut and cut.limit and (cut.limit == 0 and 0 or cut.offset + cut.limit) or math.huge
  local count = wanted + SPARE
  while #locker.rows < wanted do
    local limit = count < 2 ^ 53 and count or nil
    if operator.row_count then call.state[operator.row_count] = limit end
    local input = walker.rows(call, operator.inputs[1], { cut = { offset = 0, limit = limit, with_ties = false },
      lossless = operator.reads_unlocked and demand.lossless })
    local rows = result.raw(cursor.slice(input, 0, limit)).rows
    locker.snapshot = call.state[statement_snapshot] or nil
    if locker:take(rows, wanted) then
      locker:start_again()
    elseif #rows < count then
      break
    else
      count = 4 * count
    end
  end
  if check_moves then check_moves() end
  -- With no candidate, a node still gives the columns, or the error of a read-only transaction.
  if not locker.first then locker:send({ { place = any_place } }) end
  local columns = locker.first.columns
  local answer = cursor.of(table.move(columns, 1, #columns - 1, 1, {}), locker.rows)
  answer.exact_text = not locker.is_inexact
  call.state[operator] = locker:unit({}, any_place)
  return { answer }
end

function lock_rows.columns(operator, call)
  return call.state[operator]
end

function lock_rows.explain(operator, _, step)
  step.label, step.detail = "Lock Rows", operator.skips and "SKIP LOCKED" or not operator.waits and "NOWAIT" or nil
end

return lock_rows
