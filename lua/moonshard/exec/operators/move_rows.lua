-- Move Rows: after an UPDATE or upsert has changed rows where they lay, moves those that now belong elsewhere.
-- So triggers, checks, RETURNING and the count are those of one plain update.
local errors = require "moonshard.util.errors"
local lookup = require "moonshard.exec.operators.lookup"
local mover = require "moonshard.exec.moves.mover"
local shard_key_check = require "moonshard.route.shard_key_check"
local write = require "moonshard.exec.write"

local move_rows = {}

---@param operator moonshard.MoveRows
local function ask(operator, call, walker)
  local is_needed = operator.lookup or shard_key_check.is_needed(call, operator, walker.places(call, operator))
  return is_needed and write.ask_for(call, operator.stored)
end

-- For a child table: the node beside each row's parent.
local function beside_parents(operator, call, rows)
  local tie, texts, nodes = operator.lookup.tie, {}, {}
  for i, row in ipairs(rows) do
    if type(row[1]) ~= "string" then
      errors.raise("not_null", "%s.%s decides the row's node and cannot be NULL", tie.child.name, tie.join_key)
    end
    texts[i] = row[1]
  end
  for i, source in ipairs(texts[1] and lookup.parents(call.session.dispatcher, operator.lookup, texts) or {}) do
    nodes[i] = tie.child.nodes_on[source][1]
  end
  return nodes
end

---@return moonshard.MoveBatch[]
local function misplaced(operator, call, places, returned)
  local rows, homes, batches, batch_of = {}, {}, {}, {}
  for i, place in ipairs(places) do
    for _, row in ipairs(returned[i]) do rows[#rows + 1], homes[#homes + 1] = row, place[operator.target.index] end
  end
  local parents = operator.lookup and beside_parents(operator, call, rows)
  for i, row in ipairs(rows) do
    local from = homes[i]
    local to = parents and parents[i] or shard_key_check.destination(call, operator, from, row)
    if to ~= from then
      local key = from.index .. " " .. to.index
      if not batch_of[key] then
        batch_of[key] = { table = operator.target.table, schema = operator.schema, from = from, to = to, ctids = {} }
        batches[#batches + 1] = batch_of[key]
      end
      table.insert(batch_of[key].ctids, row[#row])
    end
  end
  return batches
end

-- The old node checks a foreign key before the row can move, and may lack a referenced row that the new node has.
local function explain_foreign_key(operator, call, failure)
  if not (errors.is(failure) and failure.reported) then return end
  if failure.sqlstate ~= errors.sqlstate.missing_parent then return end
  local logical, table_name = operator.target.table, failure.reported.t
  local key, referenced = (failure.reported.D or ""):match '^[^(]*(%b())=.*"(.+)"[^"]*$'
  if not key or not logical.nodes_named[table_name] or logical.nodes_named[referenced] then return end
  for _, other in ipairs(call.session.generation.rules.spellings) do
    for _, name in ipairs(other.kind == "sharded" and other.nodes_named[referenced] and operator.columns or {}) do
      if key:find(name, 1, true) then
        errors.refuse("the foreign key from %s to %s is checked before the row can move to its new node: "
          .. "make it DEFERRABLE INITIALLY DEFERRED, or delete the row and insert it again", logical.name, other.name)
      end
    end
  end
end

local function write_and_move(operator, call, walker, returned)
  local ok, answer = pcall(walker.run, call, operator.inputs[1])
  if not ok then
    explain_foreign_key(operator, call, answer)
    error(answer, 0)
  end
  local batches = misplaced(operator, call, walker.places(call, operator), returned)
  if not batches[1] then return answer end
  for _, batch in ipairs(call.hint and call.hint.source and batches or {}) do
    if batch.to.source ~= call.hint.source then
      errors.refuse("a row of %s belongs on %s, not on the hinted %s", batch.table.name, batch.to.source,
        call.hint.source)
    end
  end
  mover.move(call.session, batches)
  return answer
end

---@param operator moonshard.MoveRows
function move_rows.run(operator, call, walker)
  local returned = ask(operator, call, walker)
  if not returned then return walker.run(call, operator.inputs[1]) end
  return call.session.dispatcher:atomically(write_and_move, operator, call, walker, returned)
end

move_rows.prepare = ask

---@param operator moonshard.MoveRows
function move_rows.explain(operator, _, step)
  step.label, step.detail = "Move Rows", table.concat(operator.columns, ", ")
end

return move_rows
