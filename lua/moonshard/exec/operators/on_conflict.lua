-- On Conflict: lets INSERT ... ON CONFLICT meet a row on any node. For DO UPDATE, a proposed row is sent to the node
-- that has its key. For DO NOTHING, it is left out. If a rival stores the key meanwhile, the Unique Check below fails,
-- and the write is undone and tried again.
local attempt = require "moonshard.exec.locks.attempt"
local candidate_nodes = require "moonshard.route.candidate_nodes"
local conflicts = require "moonshard.exec.unique.conflicts"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local row_locks = require "moonshard.exec.locks.rows"
local rows = require "moonshard.route.rows"
local write = require "moonshard.exec.write"

local on_conflict = { atomic = true, label = "On Conflict" }

local MOST_TRIES = 8

local function own_nodes(insert, places, count)
  local node_of = {}
  for _, place in ipairs(places) do
    -- A lone place does not list its rows.
    for i = 0, place.rows and -1 or count - 1 do node_of[i] = place[insert.target.index] end
    for _, i in ipairs(place.rows or {}) do node_of[i] = place[insert.target.index] end
  end
  return node_of
end

-- Two proposed rows with one key go to one node, whose server then raises 21000.
local function redirected(list, stored, own_node, count)
  for i = 0, count - 1 do
    for _, batch in ipairs(list) do
      local first = batch.first_of[i]
      if first and first < i then stored[i] = stored[i] or stored[first] or own_node[first] end
    end
  end
  return stored
end

-- A row is skipped if a stored row has one of its keys, or an earlier row that was not skipped itself.
---@return table<integer, false> choice
---@return table<integer, moonshard.DataNode|false> met_on by row: the node of the row for which it is skipped
---@return integer skips
local function skipped(list, stored, own_node, count)
  local choice, met_on, taken, skips = {}, {}, {}, 0
  for _, batch in ipairs(list) do taken[batch] = {} end
  for i = 0, count - 1 do
    local node = stored[i]
    for _, batch in ipairs(list) do node = node or taken[batch][batch.first_of[i] or i] end
    met_on[i] = node or false
    if node then choice[i], skips = false, skips + 1 end
    for _, batch in ipairs(node and {} or list) do taken[batch][batch.first_of[i] or i] = own_node[i] end
  end
  return choice, met_on, skips
end

local function never() return false end

-- PostgreSQL tests NOT NULL and CHECK before it looks for a conflict. So each skipped row is offered to the node where
-- it conflicts. That is undone, since the row would be stored there if the other had been deleted meanwhile.
local function test_skipped(operator, call, walker, met_on)
  local dispatcher, choice = call.session.dispatcher, call.conflict_nodes
  call.conflict_nodes = met_on
  walker.supply(call, operator.write)
  local units = write.units(call, operator.write, assert(rows.places(call, operator.write)))
  call.conflict_nodes = choice
  attempt.undoably(dispatcher, never, function() row_locks.write(dispatcher, units, operator.write.table) end)
end

-- The statement is still described, for its errors and for the columns of RETURNING.
local function insert_nothing(operator, call, walker, place)
  for _, extra in ipairs(operator.write.extra_columns) do call.state[extra] = nil end
  walker.supply(call, operator.write)
  local unit = write.units(call, operator.write, { place })[1]
  local columns = call.session.dispatcher:describe(unit.source, unit.sql, unit.types)
  local answer = cursor.of(columns or {}, {}, 0, "INSERT 0 0")
  answer.source, call.generated_keys = unit.source, call.generated_keys and {}
  return { answer }
end

local function try(operator, call, walker, list, places)
  local insert, count = operator.insert, rows.count(call, operator.insert)
  local stored, skips = conflicts.stored(call.session.dispatcher, list, insert.updates == true), 0
  local own_node, met_on = own_nodes(insert, places, count), nil
  if insert.updates then
    call.conflict_nodes = redirected(list, stored, own_node, count)
  else
    call.conflict_nodes, met_on, skips = skipped(list, stored, own_node, count)
  end
  call.state[operator.write] = not next(call.conflict_nodes) and places or nil
  local answer = skips == count and insert_nothing(operator, call, walker, places[1])
    or walker.run(call, operator.inputs[1])
  if skips > 0 then test_skipped(operator, call, walker, met_on) end
  return answer
end

local function refuse_unforeseen(key)
  errors.refuse('ON CONFLICT met a row of %s on another node, by a value of "%s" that was not known in advance: '
    .. "give its columns plain values, not ones from a trigger, a volatile call or a computed default",
    key.table.name, key.name)
end

---Staged rows are placed a batch at a time, so two with one new key may have gone to different nodes. Call this once
---their write has failed its Unique Check and is undone. If the key is stored even then, it is a rival's.
---@param operator moonshard.OnConflict
---@param call moonshard.Execution
---@param failure moonshard.UniqueViolation
function on_conflict.raise_for_staged(operator, call, failure)
  local key = assert(failure.unique_key)
  if not operator.certain[key] then refuse_unforeseen(key) end
  local batch = { key = key, rows = { { number = 0, unpack(failure.value) } }, first_of = {},
    nodes = candidate_nodes.all(call, key.table) }
  if failure.is_concurrent or conflicts.stored(call.session.dispatcher, { batch }, true)[0] then
    errors.raise("serialization_failure", "could not serialize access due to concurrent update")
  end
  errors.raise("cardinality_violation", "ON CONFLICT DO UPDATE command cannot affect row a second time")
end

---@param operator moonshard.OnConflict
function on_conflict.run(operator, call, walker)
  local dispatcher, places, made = call.session.dispatcher, walker.places(call, operator), call.generated_keys
  local list, batch_of = conflicts.proposed(operator, call, walker, places[1][operator.insert.target.index]), {}
  for _, batch in ipairs(list) do batch_of[batch.key] = batch end
  local function is_conflict(failure) return errors.is(failure) and batch_of[failure.unique_key] ~= nil end
  for tries = 1, MOST_TRIES do
    call.generated_keys = made
    local answer, failure = attempt.undoably(dispatcher, is_conflict, try, operator, call, walker, list, places)
    if answer then return answer end
    local key = failure.unique_key
    if #batch_of[key].rows < rows.count(call, operator.insert) then
      refuse_unforeseen(key)
    elseif failure.is_concurrent then
      errors.raise("serialization_failure", "could not serialize access due to concurrent update")
    elseif tries == MOST_TRIES then
      error(failure, 0)
    end
  end
end

return on_conflict
