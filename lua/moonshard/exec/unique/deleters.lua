-- A value is not taken if the row that has it is being deleted or changed. So, like one server, we wait for the
-- transaction that has marked the row (its xmax), and then look again.
local array = require "moonshard.sql.array"
local attempt = require "moonshard.exec.locks.attempt"
local batches = require "moonshard.exec.unique.batch"
local errors = require "moonshard.util.errors"

local deleters = {}

-- The marked row may be one that the statement itself wrote. It is then gone after each rollback and back in each try.
local MOST_TRIES_PER_VALUE = 3

---@class moonshard.MarkedRow
---@field key moonshard.UniqueKey
---@field node moonshard.DataNode
---@field row moonshard.UniqueValue

-- A role that may not lock rows cannot wait for them.
local function may_not_lock(failure)
  return errors.is(failure) and failure.sqlstate == errors.sqlstate.no_privilege
end

---Waits for whoever is deleting or changing a row. Its lock is given back at once.
---@param dispatcher moonshard.Dispatcher in a transaction
---@param marked moonshard.MarkedRow
---@return boolean gone the node no longer has the value
function deleters.await(dispatcher, marked)
  local probe = batches.probes({ key = marked.key, rows = { { unpack(marked.row) } }, nodes = { marked.node } })[1]
  local is_gone = false
  probe.sql = probe.sql .. " FOR SHARE OF t"
  attempt.undoably(dispatcher, may_not_lock, function() is_gone = dispatcher:run({ probe })[1].count == 0 end)
  return is_gone
end

local function met_marked_row(failure)
  return errors.is(failure) and failure.marked ~= nil
end

---Calls `fn`, which checks unique keys. If it meets a marked row, it is undone for the wait: its locks would stop a
---rival that runs `DELETE ... WHERE email = 'a'` and then inserts 'a' again.
---@param dispatcher moonshard.Dispatcher in a transaction
---@param fn function
---@return any answer what `fn` returns
function deleters.outlast(dispatcher, fn)
  local tries = {}
  local function run() return fn() or true end
  while true do
    local answer, failure = attempt.undoably(dispatcher, met_marked_row, run)
    if answer then return answer end
    local marked, is_free = failure.marked, false
    local value = array.format(marked[1].row)
    failure.marked, tries[value] = nil, (tries[value] or 0) + 1
    for _, each in ipairs(marked) do is_free = is_free or deleters.await(dispatcher, each) end
    if not is_free or tries[value] > MOST_TRIES_PER_VALUE then error(failure, 0) end
  end
end

return deleters
