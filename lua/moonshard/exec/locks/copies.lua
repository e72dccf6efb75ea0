-- Keeps the copies of a broadcast table alike while many clients write to it.
-- Row locks are not enough: if an INSERT commits while `UPDATE product SET price = price + 1` has started on only one
-- copy, the others alone update the new row. So the written rows are compared. If they differ, the write is undone and
-- run again, and in the end under a table lock. That comes last because it holds up writers of other rows until commit.
local ask = require "moonshard.exec.ask"
local attempt = require "moonshard.exec.locks.attempt"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local table_locks = require "moonshard.exec.locks.tables"

local copies = {}

-- A transaction block would keep the table lock for long, so it tries harder to do without.
local UNLOCKED_TRIES, UNLOCKED_TRIES_IN_BLOCK = 2, 6
local MAY_LOCK = "SELECT pg_catalog.has_table_privilege($1, 'UPDATE, DELETE, TRUNCATE')"
local NO_PRIVILEGE, DEADLOCK = errors.sqlstate.no_privilege, errors.sqlstate.deadlock

local function sorted_text(rows)
  local texts = {}
  for n, row in ipairs(rows) do texts[n] = row[1] end
  table.sort(texts)
  return table.concat(texts)
end

---@param returned any[][][] for each copy, the text of each row that it wrote
---@return boolean
function copies.agree(returned)
  local expected = sorted_text(returned[1])
  for i = 2, #returned do
    if sorted_text(returned[i]) ~= expected then return false end
  end
  return true
end

---Refuses a write that would give the copies different values whenever it ran.
---@param returned any[][][]
---@param logical moonshard.Table
function copies.require_same(returned, logical)
  if copies.agree(returned) then return end
  errors.refuse("the copies of %s would get different values: the write must not depend on the order of rows, "
    .. "on a system column, on a time written as 'now', or on a clock or a random value in a trigger or a function",
    logical.name)
end

-- The broadcast tables that the statement writes or reads. EXCLUSIVE also waits for those who have locked a row.
---@return moonshard.TableLocks
local function locks_for(dispatcher, uses)
  local locks = { mode = "EXCLUSIVE" }
  for _, use in ipairs(uses) do
    local nodes, schema = use.table.nodes, use.relation.schema
    local params = { quote.qualified(schema, nodes[1].table) }
    if use.table.kind == "broadcast" and ask.value(dispatcher, nodes[1].source, MAY_LOCK, params) == "t" then
      for _, node in ipairs(nodes) do
        locks[#locks + 1] = { source = node.source, schema = schema, table = node.table, name = use.table.name }
      end
    end
  end
  return locks
end

---Keeps other writers off the statement's broadcast tables until the transaction ends.
---@param call moonshard.Execution
---@return boolean any were locked, which takes a privilege on the whole table
function copies.lock(call)
  local dispatcher = call.session.dispatcher
  local locks = locks_for(dispatcher, dispatcher.options.plan.uses)
  table_locks.with(dispatcher, locks, call.session.block ~= nil, function() return true end)
  return locks[1] ~= nil
end

---Runs a write whose effect depends on the rows that it finds.
---@param call moonshard.Execution
---@param can_compare boolean what it returns tells its whole effect
---@param write fun(compares: boolean): any, boolean sends it to all copies; gives the answer, and whether they agree
---@return any answer
---@return boolean agree
function copies.write(call, can_compare, write)
  local dispatcher, in_block = call.session.dispatcher, call.session.block ~= nil
  -- Under REPEATABLE READ, neither another try nor a table lock would change what the write sees.
  local keeps_snapshot = dispatcher.transaction:keeps_snapshot()
  local function may_retry(failure)
    local sqlstate = errors.is(failure) and failure.sqlstate
    -- The role may not read the rows back, or they are too many.
    return sqlstate == NO_PRIVILEGE or sqlstate == errors.sqlstate.limit_exceeded
      or sqlstate == DEADLOCK and not in_block
  end
  local function write_if_alike()
    local answer, agree = write(true)
    return agree and answer
  end
  for _ = 1, not can_compare and 0 or keeps_snapshot and 1 or in_block and UNLOCKED_TRIES_IN_BLOCK or UNLOCKED_TRIES do
    local answer, failure = attempt.undoably(dispatcher, may_retry, write_if_alike)
    if answer then return answer, true end
    if failure then
      can_compare = failure.sqlstate == DEADLOCK
      break
    end
  end
  if not keeps_snapshot then copies.lock(call) end
  return write(can_compare)
end

return copies
