-- Runs a write on its nodes, all or nothing, and gives the answer that the logical table would.
local cursor = require "moonshard.exec.cursor"
local errors = require "moonshard.errors"
local evaluations = require "moonshard.exec.write.evaluations"
local family = require "moonshard.exec.write.family"
local generated_keys = require "moonshard.route.generated_keys"
local guard = require "moonshard.route.guard"
local operators = require "moonshard.exec.merge.operators"
local part = require "moonshard.exec.write.part"
local places = require "moonshard.route.places"
local render = require "moonshard.route.render"
local result = require "moonshard.exec.result"
local rows = require "moonshard.route.rows"
local selection = require "moonshard.exec.write.selection"
local stage = require "moonshard.exec.write.stage"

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
  local link = call.session.link
  local savepoint = link.transaction:savepoint()
  link:run(render.units(template, call, joined), true)
  link.transaction:rollback_to(savepoint)
  link.transaction:release(savepoint)
end

local function write_units(link, route)
  rehearse(route.call, route.plan.insert, route.plan.template, route.places)
  return combine(route.places, link:run(route.units, true), route.units[1].source)
end

local function without_last_columns(answer, count)
  local found, visible, cut = result.raw(answer), #answer.columns - count, {}
  for i, row in ipairs(found.rows) do
    cut[i] = visible == 0 and row or table.move(row, visible + 1, #row, 1, {})
  end
  local columns = table.move(answer.columns, 1, visible, 1, {})
  return cursor.of(columns, columns[1] and found.rows or {}, found.count, answer.tag), cut
end

local function run_copies(link, units, has_witness)
  local answers, witnessed = link:run(units, true), {}
  for i = 1, has_witness and #answers or 0 do
    local written
    answers[i], written = without_last_columns(answers[i], 1)
    for n, row in ipairs(written) do written[n] = row[1] end
    table.sort(written)
    witnessed[i] = table.concat(written)
  end
  return answers, witnessed
end

-- The first copy goes alone, so that two writers queue there and reach the others in the same order.
local function write_copies(call, wide, units)
  local link, has_witness = call.session.link, wide.witness and wide.witness(call)
  local name, first, expected = wide.copies.name, run_copies(link, { table.remove(units, 1) }, has_witness)
  if not units[1] then return first[1] end
  local others, witnessed = run_copies(link, units, has_witness)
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
  for _, row in ipairs(returned) do guard.check(plan, place, row) end
  return visible, returned
end

local function write(call, wide, template, list)
  local link = call.session.link
  operators.supply(call, template)
  local units = render.units(template, call, list)
  if wide.copies then return combine(list, { write_copies(call, wide, units) }, list[1].source) end
  rehearse(call, wide.insert, template, list)
  local kinship = wide.guard and wide.guard.kinship
  local before = kinship and family.read_before(call, kinship, list)
  local cursors, returned = link:run(units, true), {}
  for i, place in ipairs(wide.guard and call[wide.guard] and list or {}) do
    cursors[i], returned[i] = without_guard_columns(wide.guard, place, cursors[i])
  end
  if kinship then family.check(link, kinship, list, returned, before) end
  if returned[1] and wide.guard.returns_generated then generated_keys.keep_stored(call, wide.insert, returned) end
  return combine(list, cursors, list[1].source)
end

local function insert_rows(call, wide)
  call.evaluated = {}
  rows.generate_keys(call, wide.insert)
  operators.supply(call, wide.template)
  evaluations.run(call, wide)
  if wide.lookup then
    call.parent_sources = family.sources(call.session.link, wide.lookup, assert(rows.join_keys(call, wide.insert)))
  end
  local list = wide.copies and places.copies(wide.copies, wide.tables) or assert(rows.places(call, wide))
  if wide.guard then call[wide.guard] = guard.is_needed(call, wide.guard, list) end
  return write(call, wide, wide.template, list)
end

local function insert_selection(call, wide, run_statement)
  local unit, nothing = selection.run(call, wide)
  if not unit then return nothing end
  return (part.run(call, wide, unit, run_statement))
end

local function change_rows(call, wide)
  local plan, link = wide.scatter, call.session.link
  local list = wide.copies and places.copies(wide.copies, plan.tables) or places.scattered(call, plan)
  if wide.guard then call[wide.guard] = guard.is_needed(call, wide.guard, list) end
  if list[2] or wide.reads_first or call[wide.guard or wide] then
    return link:atomically(write, call, wide, plan.template, list)
  end
  list[1].alone = true
  return write(call, wide, plan.template, list)
end

---@param route moonshard.Route
---@param run_statement fun(call: moonshard.Call): moonshard.Cursor, moonshard.Call
---@return moonshard.Cursor
function writes.run(route, run_statement)
  local call, wide = route.call, route.wide
  local link = call.session.link
  -- The answers of several nodes may not fit together, which must be found before the commit.
  if not wide and route.units[2] then return link:atomically(write_units, link, route) end
  if not wide then return write_units(link, route) end
  operators.begin(call, wide)
  if wide.stage then return link:atomically(stage.run, call, wide, run_statement) end
  if wide.selection then return link:atomically(insert_selection, call, wide, run_statement) end
  if wide.insert then return link:atomically(insert_rows, call, wide) end
  return change_rows(call, wide)
end

return writes
