-- What the operators that write have in common: the extra RETURNING columns that checks ask for, and putting the
-- nodes' answers together into the one that the logical table would give.
local cursor = require "moonshard.pg.cursor"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local row_locks = require "moonshard.exec.locks.rows"
local rows = require "moonshard.route.rows"

local write = {}

local NOTHING = {}

---Has the write return these columns too. The user never sees them.
---@param call moonshard.Execution
---@param extra moonshard.ExtraColumns
---@return any[][][] returned once the write has run: for each of its places, these columns of each written row
function write.ask_for(call, extra)
  call.state[extra] = {}
  return call.state[extra]
end

---@param call moonshard.Execution
---@param operator moonshard.Write
---@return integer width how many extra columns were asked for
function write.extra_width(call, operator)
  local width = 0
  for _, extra in ipairs(operator.extra_columns) do width = width + (call.state[extra] and extra.width or 0) end
  return width
end

---@param call moonshard.Execution
---@param operator moonshard.Write
---@param places moonshard.Place[]
---@return moonshard.Unit[]
function write.units(call, operator, places)
  local separator = operator.has_returning and ", " or " RETURNING "
  for _, extra in ipairs(operator.extra_columns) do
    if call.state[extra] then
      call.state[extra.separator], call.state[extra.list], separator = { separator }, nil, ", "
    else
      call.state[extra.separator], call.state[extra.list] = NOTHING, NOTHING
    end
  end
  return render.units(operator.template, call, places)
end

---Gives one place's extra columns to the operators that asked.
---@param call moonshard.Execution
---@param operator moonshard.Write
---@param i integer the place
---@param written any[][]
---@param last integer how many other columns come first in those rows
function write.hand_out(call, operator, i, written, last)
  for _, extra in ipairs(operator.extra_columns) do
    if call.state[extra] then
      local cut = {}
      for n, row in ipairs(written) do cut[n] = table.move(row, last + 1, last + extra.width, 1, {}) end
      call.state[extra][i], last = cut, last + extra.width
    end
  end
end

---Cuts the extra columns off each place's answer, and hands them to the operators that asked.
---@param call moonshard.Execution
---@param operator moonshard.Write
---@param answers moonshard.Cursor[] replaced in place
---@return moonshard.Cursor[] answers
function write.take_extra_columns(call, operator, answers)
  local width = write.extra_width(call, operator)
  for i, answer in ipairs(width > 0 and answers or NOTHING) do
    local found, last = result.raw(answer), #answer.columns - width
    local columns = table.move(answer.columns, 1, last, 1, {})
    write.hand_out(call, operator, i, found.rows, last)
    answers[i] = cursor.of(columns, columns[1] and found.rows or {}, found.count, answer.tag)
  end
  return answers
end

-- RETURNING follows the order of VALUES, which each node's rows keep.
local function in_values_order(places, answers)
  local ordered, count = {}, 0
  for i, place in ipairs(places) do
    if answers[i].count ~= #place.rows then return cursor.concat(answers) end
  end
  for i, place in ipairs(places) do
    for n, row in ipairs(result.raw(answers[i]).rows) do
      ordered[place.rows[n] + 1], count = row, count + 1
    end
  end
  -- The rows that ON CONFLICT left out have left gaps.
  local listed = {}
  for n = 1, table.maxn(ordered) do listed[#listed + 1] = ordered[n] end
  return cursor.of(answers[1].columns, listed, count, ("INSERT 0 %d"):format(count))
end

---@param places moonshard.Place[]
---@param answers moonshard.Cursor[]
---@param source string whose type oids the columns have
---@return moonshard.Cursor
function write.combine(places, answers, source)
  local is_split = answers[2] and places[1].rows and answers[1].columns[1]
  local answer = is_split and in_values_order(places, answers) or cursor.concat(answers)
  if answer.columns[1] then answer.source = source end
  return answer
end

---ON CONFLICT DO UPDATE raises 21000 when two VALUES rows hit the same row. A server notices that only within one
---statement. So an upsert that goes to a node in several statements is first tried as one for each node, and undone.
---@param call moonshard.Execution
---@param plan moonshard.InsertOperator|moonshard.Plan
---@param places moonshard.Place[]
function write.rehearse_upsert(call, plan, places)
  local insert = plan.insert
  local joined = insert and insert.updates and insert.keeps_runs and places[2] and rows.by_node(insert, places)
  if not (insert and joined) or #joined == #places then return end
  local dispatcher = call.session.dispatcher
  local savepoint = dispatcher.transaction:savepoint()
  row_locks.write(dispatcher, render.units(plan.template, call, joined), insert.target.table)
  dispatcher.transaction:rollback_to(savepoint)
  dispatcher.transaction:release(savepoint)
end

local function send_units(dispatcher, route)
  write.rehearse_upsert(route.call, route.plan, route.places)
  local units, insert = route.units, (route.plan.inner or route.plan).insert
  local answers = units[2] and row_locks.write(dispatcher, units, insert.target.table) or dispatcher:run(units, true)
  return write.combine(route.places, answers, units[1].source)
end

---Runs a write that needs no operators: it has one node, or it is an INSERT whose rows the router could place.
---@param route moonshard.Route
---@return moonshard.Cursor
function write.run_units(route)
  local dispatcher = route.call.session.dispatcher
  -- The answers of several nodes may not fit together, which must be found before the commit.
  if route.units[2] then return dispatcher:atomically(send_units, dispatcher, route) end
  return send_units(dispatcher, route)
end

return write
