-- Move Rows: after an UPDATE or upsert has changed rows where they lay, moves those that now belong elsewhere.
-- So triggers, checks, RETURNING and the count are those of one plain update.
-- If the old node's foreign key stops an UPDATE, it runs again in the way of exec/moves/taking.lua.
local add_all = require("moonshard.util.collections").add_all
local attempt = require "moonshard.exec.locks.attempt"
local checked_write = require "moonshard.exec.checked_write"
local errors = require "moonshard.util.errors"
local lookup = require "moonshard.exec.operators.lookup"
local mover = require "moonshard.exec.moves.mover"
local shard_key_check = require "moonshard.route.shard_key_check"
local taking = require "moonshard.exec.moves.taking"
local target_rows = require "moonshard.exec.target_rows"
local write = require "moonshard.exec.write"

---@param operator moonshard.MoveRows
local function ask(operator, call, walker)
  local is_needed = operator.lookup or shard_key_check.is_needed(call, operator, walker.places(call, operator))
  return is_needed and write.ask_for(call, operator.stored)
end

-- For a child table: the node beside each row's parent.
local function beside_parents(operator, call, rows)
  local link, texts, nodes = operator.lookup.parent_link, {}, {}
  for i, row in ipairs(rows) do
    if type(row[1]) ~= "string" then
      errors.raise_about({ t = link.child.name, c = link.join_key }, "not_null",
        "%s.%s decides the row's node and cannot be NULL", link.child.name, link.join_key)
    end
    texts[i] = row[1]
  end
  for i, source in ipairs(texts[1] and lookup.parents(call.session.dispatcher, operator.lookup, texts) or {}) do
    nodes[i] = link.child.nodes_on[source][1]
  end
  return nodes
end

local function check_hint(call, logical, to)
  if call.hint and call.hint.source and to.source ~= call.hint.source then
    errors.refuse("a row of %s belongs on %s, not on the hinted %s", logical.name, to.source, call.hint.source)
  end
end

-- The rows that are not where they belong. That is all of them if they were taken.
---@return moonshard.MoveBatch[]
local function misplaced(operator, call, walker)
  local rows, batches, batch_of = checked_write.rows(operator, call, walker, operator.stored), {}, {}
  local parents = operator.lookup and beside_parents(operator, call, rows)
  local taken = call.takes_rows and checked_write.rows(operator, call, walker, operator.taker.taken)
  for i, row in ipairs(rows) do
    local from = row.node
    local to = parents and parents[i] or shard_key_check.destination(call, operator, from, row)
    if to ~= from or taken then
      local key = from.index .. " " .. to.index
      if not batch_of[key] then
        check_hint(call, operator.target.table, to)
        batch_of[key] = { table = operator.target.table, schema = operator.schema, from = from, to = to, ctids = {} }
        batches[#batches + 1] = batch_of[key]
      end
      table.insert(batch_of[key].ctids, taken and taken[i][1] or row[#row])
    end
  end
  return batches
end

local function breaks_foreign_key(failure)
  return errors.is(failure) and failure.reported ~= nil and failure.sqlstate == errors.sqlstate.missing_parent
end

-- The old node checks a foreign key before the row can move, and may lack a referenced row that the new node has.
local function misses_referenced_row(operator, call, failure)
  if not breaks_foreign_key(failure) then return false end
  local logical, table_name = operator.target.table, failure.reported.t
  local key, referenced = (failure.reported.D or ""):match '^[^(]*(%b())=.*"(.+)"[^"]*$'
  if not key or not logical.nodes_named[table_name] or logical.nodes_named[referenced] then return false end
  for _, other in ipairs(call.session.generation.rules.spellings) do
    for _, name in ipairs(other.kind == "sharded" and other.nodes_named[referenced] and operator.columns or {}) do
      if key:find(name, 1, true) then return true end
    end
  end
  return false
end

local function refuse_early_check(operator)
  errors.refuse("a foreign key of %s is checked before the row can move to its new node: make it "
    .. "DEFERRABLE INITIALLY DEFERRED, or delete the row and insert it again", operator.target.table.name)
end

-- Refuses in place of a failure that `is_early`.
local function run_write(operator, call, walker, is_early)
  local ok, answer = pcall(walker.run, call, operator.inputs[1])
  if ok then return answer end
  if is_early(answer) then refuse_early_check(operator) end
  error(answer, 0)
end

---@param operator moonshard.MoveRows
local function write_and_move(operator, call, walker)
  local session, taker = call.session, operator.taker
  local function is_early(failure) return misses_referenced_row(operator, call, failure) end
  local answer, steps
  if taker then
    target_rows.snapshot(call)
    answer = attempt.provisionally(session.dispatcher, is_early, walker.run, call, operator.inputs[1])
  else
    answer = run_write(operator, call, walker, is_early)
  end
  if taker and not answer then
    local name
    name, steps = taking.begin(session, operator, walker.places(call, operator))
    if not name then refuse_early_check(operator) end
    call.takes_rows, call.state[taker.name] = true, { name }
    write.ask_for(call, taker.taken)
    -- Only a row that refers to a taken one can break a foreign key now.
    answer = run_write(operator, call, walker, breaks_foreign_key)
  end
  local batches = misplaced(operator, call, walker)
  if steps then taking.finish(session.dispatcher, steps, batches) end
  if call.postponed_moves then
    add_all(call.postponed_moves, batches)
  elseif batches[1] then
    mover.move(session, batches)
  end
  return answer
end

return checked_write.kind {
  label = "Move Rows", names = function(operator) return operator.columns end, ask = ask, run = write_and_move,
}
