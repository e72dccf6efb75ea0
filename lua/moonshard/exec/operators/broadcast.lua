-- Broadcast: sends one INSERT, UPDATE or DELETE to every copy of a broadcast table.
local copies = require "moonshard.exec.locks.copies"
local errors = require "moonshard.util.errors"
local overwrite_copies = require "moonshard.exec.overwrite_copies"
local row_locks = require "moonshard.exec.locks.rows"
local statement_snapshot = require "moonshard.exec.statement_snapshot"
local target_rows = require "moonshard.exec.target_rows"
local targets = require "moonshard.route.targets"
local write = require "moonshard.exec.write"

local broadcast = { atomic = true }

-- The operators whose triggers have given the copies different values. They go straight to the table lock.
local has_differed = setmetatable({}, { __mode = "k" })

---@param operator moonshard.BroadcastOperator
function broadcast.places(operator)
  return targets.copies(operator.table, operator.tables)
end

---@return moonshard.Cursor? answer nil if the copies wrote different numbers of rows
---@return boolean agree all copies wrote the same
local function send(operator, call, places, compares, earlier_notices)
  local inbox = call.session.dispatcher.deadline.notices
  if inbox then inbox:drop_after(earlier_notices) end
  if operator.effect then call.state[operator.effect] = nil end
  local returned = compares and write.ask_for(call, operator.effect)
  local answers = row_locks.write(call.session.dispatcher, write.units(call, operator, places), operator.table)
  -- A trigger fires on every copy, but one server would raise its notice once.
  if inbox then inbox:drop_after(earlier_notices, places[1].source) end
  for _, other in ipairs(answers) do
    if other.count ~= answers[1].count then return nil, false end
  end
  local answer = write.combine(places, { write.take_extra_columns(call, operator, answers)[1] }, places[1].source)
  return answer, not returned or copies.agree(returned)
end

-- For a table with a BEFORE trigger. Copies that still differ under the table lock do so because of the trigger.
local function send_and_overwrite(operator, call, places, write_all)
  local written = write.ask_for(call, operator.overwrite.written)
  local answer, agree = copies.write(call, not has_differed[operator], function() return write_all(true) end)
  if agree or not answer then return answer, agree end
  overwrite_copies.run(call.session.dispatcher, operator.table, operator.overwrite, places, written)
  has_differed[operator] = true
  return answer, true
end

---@param operator moonshard.BroadcastOperator
function broadcast.run(operator, call, walker)
  -- `DELETE FROM state WHERE code NOT IN (SELECT state FROM sale)` must not meet a state that is newer than the sales
  -- that were fetched. After any commit in between, the next try locks the table before it fetches them.
  local is_locked = call.distributed.finds_rows and (call.whole or call).restricted_tries and copies.lock(call)
  walker.supply(call, operator)
  local snapshot = not is_locked and target_rows.snapshot(call)
  local places = walker.places(call, operator)
  local earlier_notices = #(call.session.dispatcher.deadline.notices or {})
  local function write_all(compares) return send(operator, call, places, compares, earlier_notices) end
  local answer, agree
  if operator.overwrite then
    answer, agree = send_and_overwrite(operator, call, places, write_all)
  elseif operator.depends_on_rows then
    answer, agree = copies.write(call, operator.effect ~= nil, write_all)
  else
    answer, agree = write_all(false)
  end
  if snapshot and not statement_snapshot.is_current(snapshot) then target_rows.try_again(operator.table) end
  if agree then return { answer } end
  -- What Broadcast Check compares shows that the statement itself is the cause, so that trying again is no use.
  for _, extra in ipairs(answer and operator.extra_columns or {}) do
    if extra ~= operator.effect and call.state[extra] then copies.require_same(call.state[extra], operator.table) end
  end
  errors.raise("serialization_failure", "the write met other rows in one copy of %s than in another",
    operator.table.name)
end

---@param operator moonshard.BroadcastOperator
function broadcast.explain(operator, call, step)
  step.label, step.detail = "Broadcast", operator.table.name
  step.units = write.units(call, operator, broadcast.places(operator))
end

return broadcast
