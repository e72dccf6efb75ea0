-- The last step of a staged INSERT: each node takes all its rows in one statement. What the write returns for its
-- checks, such as a Unique Check, stays in a work table, and the checks are then run on one batch of it after another.
local Chain = require "moonshard.exec.staging.chain"
local attempt = require "moonshard.exec.locks.attempt"
local collections = require "moonshard.util.collections"
local copies = require "moonshard.exec.locks.copies"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local generated_keys = require "moonshard.route.generated_keys"
local mover = require "moonshard.exec.moves.mover"
local on_conflict = require "moonshard.exec.operators.on_conflict"
local overwrite_copies = require "moonshard.exec.overwrite_copies"
local result = require "moonshard.pg.result"
local row_locks = require "moonshard.exec.locks.rows"
local targets = require "moonshard.route.targets"
local write = require "moonshard.exec.write"

local store = {}

local BATCH_ROWS = 10000
local INDEX = "CREATE INDEX ON %s (n)"
local BATCH = "SELECT %s FROM %s WHERE n > %d AND n <= %d ORDER BY n"
local COPIES_DIFFER = "the write met other rows in one copy of %s than in another"

local function staged_places(operator, tables)
  local places = {}
  for i, staged in ipairs(tables) do
    local node = operator.table.node_at[staged.source][staged.node_name]
    places[i] = assert(targets.fill({ source = node.source, [operator.insert.target.index] = node }, operator.tables))
  end
  return places
end

---@return integer[] counts by place
---@return moonshard.ReturnedTable[] returned
local function write_all(call, operator, places, tables)
  local dispatcher, units, returned = call.session.dispatcher, write.units(call, operator, places), {}
  tables:forget_returned()
  for i, unit in ipairs(units) do returned[i] = tables:redirect(unit, write.extra_width(call, operator)) end
  local inbox = dispatcher.deadline.notices
  local earlier_notices = #(inbox or {})
  local answers = row_locks.write(dispatcher, units, operator.table)
  if inbox and operator.kind == "broadcast" then inbox:drop_after(earlier_notices, places[1].source) end
  return collections.map(answers, function(answer) return answer.count end), returned
end

-- Iterates over the batches. During each, the write operator gives that batch as the rows that it wrote.
local function each_batch(call, operator, counts, returned)
  local dispatcher, most, after = call.session.dispatcher, 0, 0
  for i in ipairs(returned) do most = math.max(most, counts[i]) end
  local function on_each(sql_of)
    return collections.map(returned, function(each) return { source = each.source, sql = sql_of(each) } end)
  end
  if most > 0 then dispatcher:run(on_each(function(each) return INDEX:format(each.name) end), true) end
  return function()
    if after >= most then return nil end
    local last = after + math.ceil(BATCH_ROWS / #returned)
    local units = on_each(function(each) return BATCH:format(each.columns, each.name, after, last) end)
    local rows_at = collections.map(dispatcher:run(units), function(answer) return result.raw(answer).rows end)
    function call.in_place_of_write()
      for i, rows in ipairs(rows_at) do write.hand_out(call, operator, i, rows, 0) end
      return { cursor.empty() }
    end
    after = last
    return true
  end
end

---@param compares? boolean the copies of a broadcast table are not locked, so a rival may write between two of them
---@return moonshard.Cursor? answer nil if the copies have met different rows
local function write_and_check(call, chain, staging, walker, compares)
  local operator, checks, stored_keys = chain.write, chain:after_write(), chain:find "stored_keys"
  -- All rows move at once, since one may refer to a row of a later batch. And a batch that went to a node which an
  -- earlier one had left would be taken for rows that return, and need a table lock.
  call.row_keys, call.postponed_moves = {}, {}
  if operator.kind == "insert" then call.state[operator] = staged_places(operator, staging.tables) end
  local places, overwrite, keys = walker.places(call, operator), operator.overwrite, {}
  for _, check in ipairs(checks) do walker.prepare(call, check) end
  if operator.effect then call.state[operator.effect] = nil end
  local effect = (compares or overwrite) and write.ask_for(call, operator.effect)
  local written = overwrite and write.ask_for(call, overwrite.written)
  call.generated_keys = staging.generated_keys
  local stored = stored_keys and walker.prepare(call, stored_keys)
  walker.supply(call, operator)
  local counts, returned = write_all(call, operator, places, staging.tables)
  if operator.kind == "broadcast" and math.min(unpack(counts)) ~= math.max(unpack(counts)) then return nil end
  for _ in each_batch(call, operator, counts, returned) do
    if effect then walker.run(call, operator) end
    local differs = effect and not copies.agree(effect)
    if differs and compares then return nil end
    walker.run(call, checks[1] or operator)
    if differs then overwrite_copies.run(call.session.dispatcher, operator.table, overwrite, places, written) end
    if stored then collections.add_all(keys, stored) end
  end
  if call.postponed_moves[1] then mover.move(call.session, call.postponed_moves) end
  if stored then generated_keys.keep_stored(call, operator.insert, keys) end
  local count = 0
  for i = 1, operator.kind == "broadcast" and 1 or #counts do count = count + counts[i] end
  return cursor.of({}, {}, count, ("INSERT 0 %d"):format(count))
end

local function may_not_read(failure)
  return errors.is(failure) and failure.sqlstate == errors.sqlstate.no_privilege
end

-- The table lock comes last, as in exec/locks/copies.lua. The statement has a weaker one by now, so two that both
-- asked for it would deadlock.
local function write_copies(call, chain, staging, walker)
  local dispatcher, operator = call.session.dispatcher, chain.write
  if operator.depends_on_rows and not dispatcher.transaction:keeps_snapshot() then
    local inbox = dispatcher.deadline.notices
    local earlier_notices = #(inbox or {})
    local answer = operator.effect and not operator.overwrite
      and attempt.undoably(dispatcher, may_not_read, write_and_check, call, chain, staging, walker, true)
    if answer then return answer end
    if inbox then inbox:drop_after(earlier_notices) end
    copies.lock(call)
  end
  local answer = write_and_check(call, chain, staging, walker)
  if not answer then errors.raise("serialization_failure", COPIES_DIFFER, operator.table.name) end
  return answer --[[@as moonshard.Cursor]]
end

---@param call moonshard.Execution of the INSERT with any one row
---@param staging moonshard.Staging
---@param walker moonshard.Walker
---@return moonshard.Cursor
function store.run(call, staging, walker)
  local dispatcher, chain = call.session.dispatcher, Chain.of(call.distributed.operator)
  if chain.write.kind == "broadcast" then return write_copies(call, chain, staging, walker) end
  local upsert = chain:find "on_conflict"
  local function is_conflict(failure)
    return upsert ~= nil and errors.is(failure) and collections.index_of(upsert.arbiters, failure.unique_key) ~= nil
  end
  local answer, failure = attempt.undoably(dispatcher, is_conflict, write_and_check, call, chain, staging, walker)
  if not answer then on_conflict.raise_for_staged(upsert, call, failure) end
  return answer
end

return store
