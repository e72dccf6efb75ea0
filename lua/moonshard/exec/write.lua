-- Runs a write on its nodes, all or nothing, and gives the answer that the logical table would.
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local evaluations = require "moonshard.exec.write.evaluations"
local generated_keys = require "moonshard.route.generated_keys"
local insert_select = require "moonshard.exec.write.insert_select"
local modifying_cte = require "moonshard.exec.write.modifying_cte"
local operators = require "moonshard.exec.operators"
local parent_checks = require "moonshard.exec.write.parent_check"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local rows = require "moonshard.route.rows"
local shard_key_check = require "moonshard.route.shard_key_check"
local substatement = require "moonshard.exec.write.substatement"
local targets = require "moonshard.route.targets"

local writes = {}

-- RETURNING follows the order of VALUES, which each node's rows keep.
local function in_values_order(list, cursors)
  local ordered, count = {}, 0
  for i, place in ipairs(list) do
    if cursors[i].count ~= #place.rows then return cursor.concat(cursors) end
  end
  for i, place in ipairs(list) do
    for n, row in ipairs(result.raw(cursors[i]).rows) do
      ordered[place.rows[n] + 1], count = row, count + 1
    end
  end
  return cursor.of(cursors[1].columns, ordered, count, ("INSERT 0 %d"):format(count))
end

local function combine(list, cursors, source)
  local is_split = cursors[2] and list[1].rows and cursors[1].columns[1]
  local answer = is_split and in_values_order(list, cursors) or cursor.concat(cursors)
  if answer.columns[1] then answer.source = source end
  return answer
end

-- An upsert fails if two of its rows meet in one, which a server sees only within a statement. So one that is
-- sent in runs is first tried with a statement for each node, and undone.
local function rehearse(call, insert, template, list)
  local joined = insert and insert.updates and insert.keeps_runs and list[2] and rows.by_node(insert, list)
  if not joined or #joined == #list then return end
  local dispatcher = call.session.dispatcher
  local savepoint = dispatcher.transaction:savepoint()
  dispatcher:run(render.units(template, call, joined), true)
  dispatcher.transaction:rollback_to(savepoint)
  dispatcher.transaction:release(savepoint)
end

local function write_units(dispatcher, route)
  rehearse(route.call, route.plan.insert, route.plan.template, route.places)
  return combine(route.places, dispatcher:run(route.units, true), route.units[1].source)
end

local function without_last_columns(answer, count)
  local found, visible, cut = result.raw(answer), #answer.columns - count, {}
  for i, row in ipairs(found.rows) do
    cut[i] = visible == 0 and row or table.move(row, visible + 1, #row, 1, {})
  end
  local columns = table.move(answer.columns, 1, visible, 1, {})
  return cursor.of(columns, columns[1] and found.rows or {}, found.count, answer.tag), cut
end

local function run_copies(dispatcher, units, has_broadcast_check)
  local answers, witnessed = dispatcher:run(units, true), {}
  for i = 1, has_broadcast_check and #answers or 0 do
    local written
    answers[i], written = without_last_columns(answers[i], 1)
    for n, row in ipairs(written) do written[n] = row[1] end
    table.sort(written)
    witnessed[i] = table.concat(written)
  end
  return answers, witnessed
end

-- The first copy goes alone, so that two writers queue there and reach the others in the same order.
local function write_copies(call, distributed, units)
  local dispatcher, has_broadcast_check = call.session.dispatcher, distributed.broadcast_check
    and distributed.broadcast_check(call)
  local name, first, expected = distributed.copies.name,
    run_copies(dispatcher, { table.remove(units, 1) }, has_broadcast_check)
  if not units[1] then return first[1] end
  local others, witnessed = run_copies(dispatcher, units, has_broadcast_check)
  for i, other in ipairs(others) do
    if other.count ~= first[1].count then
      errors.raise("serialization_failure", "the write met other rows in one copy of %s than in another", name)
    elseif witnessed[i] ~= expected[1] then
      errors.refuse("the copies of %s would get different values: the write must not depend on the order of rows, "
        .. "on a system column, on a time written as 'now', or on a clock or a random value in a trigger or a function",
        name)
    end
  end
  return first[1]
end

local function without_guard_columns(plan, place, answer)
  local visible, returned = without_last_columns(answer, plan.width)
  for _, row in ipairs(returned) do shard_key_check.check(plan, place, row) end
  return visible, returned
end

local function write(call, distributed, template, list)
  local dispatcher = call.session.dispatcher
  operators.supply(call, template)
  local units = render.units(template, call, list)
  if distributed.copies then return combine(list, { write_copies(call, distributed, units) }, list[1].source) end
  rehearse(call, distributed.insert, template, list)
  local parent_check = distributed.guard and distributed.guard.parent_check
  local before = parent_check and parent_checks.read_before(call, parent_check, list)
  local cursors, returned = dispatcher:run(units, true), {}
  for i, place in ipairs(distributed.guard and call.state[distributed.guard] and list or {}) do
    cursors[i], returned[i] = without_guard_columns(distributed.guard, place, cursors[i])
  end
  if parent_check then parent_checks.check(dispatcher, parent_check, list, returned, before) end
  if returned[1] and distributed.guard.returns_generated then
    generated_keys.keep_stored(call, distributed.insert, returned)
  end
  return combine(list, cursors, list[1].source)
end

local function insert_rows(call, distributed)
  call.evaluated = {}
  rows.generate_keys(call, distributed.insert)
  operators.supply(call, distributed.template)
  evaluations.run(call, distributed)
  if distributed.lookup then
    call.parent_sources = parent_checks.sources(call.session.dispatcher, distributed.lookup,
      assert(rows.join_keys(call, distributed.insert)))
  end
  local list = distributed.copies and targets.copies(distributed.copies, distributed.tables)
    or assert(rows.places(call, distributed))
  if distributed.guard then call.state[distributed.guard] = shard_key_check.is_needed(call, distributed.guard, list) end
  return write(call, distributed, distributed.template, list)
end

local function insert_selection(call, distributed, run_statement)
  local unit, nothing = insert_select.run(call, distributed)
  if not unit then return nothing end
  return (substatement.run(call, distributed, unit, run_statement))
end

local function change_rows(call, distributed)
  local plan, dispatcher = distributed.scatter, call.session.dispatcher
  local list = distributed.copies and targets.copies(distributed.copies, plan.tables) or targets.scattered(call, plan)
  if distributed.guard then call.state[distributed.guard] = shard_key_check.is_needed(call, distributed.guard, list) end
  if list[2] or distributed.reads_first or call.state[distributed.guard or distributed] then
    return dispatcher:atomically(write, call, distributed, plan.template, list)
  end
  list[1].alone = true
  return write(call, distributed, plan.template, list)
end

---@param route moonshard.Route
---@param run_statement fun(call: moonshard.Execution): moonshard.Cursor, moonshard.Execution
---@return moonshard.Cursor
function writes.run(route, run_statement)
  local call, distributed = route.call, route.distributed
  local dispatcher = call.session.dispatcher
  -- The answers of several nodes may not fit together, which must be found before the commit.
  if not distributed and route.units[2] then return dispatcher:atomically(write_units, dispatcher, route) end
  if not distributed then return write_units(dispatcher, route) end
  operators.begin(call, distributed)
  if distributed.stage then return dispatcher:atomically(modifying_cte.run, call, distributed, run_statement) end
  if distributed.selection then return dispatcher:atomically(insert_selection, call, distributed, run_statement) end
  if distributed.insert then return dispatcher:atomically(insert_rows, call, distributed) end
  return change_rows(call, distributed)
end

return writes
