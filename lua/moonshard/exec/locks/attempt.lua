-- Work that gives its locks back when it cannot get them all: it runs under a savepoint and a short lock_timeout.
local errors = require "moonshard.util.errors"
local settings = require "moonshard.pg.settings"

local attempt = {}

---@param failure any
---@return boolean
function attempt.is_lock_timeout(failure)
  return errors.is(failure) and failure.sqlstate == "55P03"
end

---Like `dispatcher:run` in a transaction, but no lock is waited for longer than `milliseconds`. The limit is set and
---taken back in the same round trip.
---@param dispatcher moonshard.Dispatcher
---@param units moonshard.SourceSql[]
---@param writes boolean
---@param milliseconds integer
---@return moonshard.Cursor[]
function attempt.run(dispatcher, units, writes, milliseconds)
  local all, seen, limit = {}, {}, "SET LOCAL lock_timeout TO " .. milliseconds
  for _, unit in ipairs(units) do
    if not seen[unit.source] then all[#all + 1], seen[unit.source] = { source = unit.source, sql = limit }, true end
  end
  local sources, restore = #all, settings.command("lock_timeout", dispatcher.settings.value_of.lock_timeout)
  table.move(units, 1, #units, sources + 1, all)
  for i = 1, sources do all[#all + 1] = { source = all[i].source, sql = restore } end
  return table.move(dispatcher:run(all, writes), sources + 1, sources + #units, 1, {})
end

-- The schema checks lose their locks with the work that is undone, so they must be sent again.
local function forget_checks(dispatcher)
  if dispatcher.options.checks then dispatcher.options.checks.sent = {} end
end

local function run_undoably(stays_open, dispatcher, is_expected, fn, ...)
  local transaction = assert(dispatcher.transaction)
  transaction:check_usable()
  local savepoint = transaction:savepoint()
  local ok, answer = pcall(fn, ...)
  if not ok and not is_expected(answer) then error(answer, 0) end
  if not (ok and answer) then
    transaction:rollback_to(savepoint)
    forget_checks(dispatcher)
  end
  if not (stays_open and ok and answer) then transaction:release(savepoint) end
  if ok then return answer end
  return nil, answer
end

---Calls `fn` under a savepoint. If it returns nothing, or raises a failure that `is_expected`, all that it did is
---undone and the transaction goes on. Any other failure is raised.
---@param dispatcher moonshard.Dispatcher with an open transaction
---@param is_expected fun(failure: any): boolean
---@param fn function
---@param ... any
---@return any answer what `fn` returned
---@return any failure
function attempt.undoably(dispatcher, is_expected, fn, ...)
  return run_undoably(false, dispatcher, is_expected, fn, ...)
end

---Like `undoably`, within a statement that may itself be undone. After a success the savepoint ends only with the
---statement. Once a savepoint is released, those who wait for its rows wait for the whole transaction, even if the
---statement's rollback frees the rows. Its next try would then deadlock with them.
---@param dispatcher moonshard.Dispatcher with an open transaction
---@param is_expected fun(failure: any): boolean
---@param fn function
---@param ... any
---@return any answer what `fn` returned
---@return any failure
function attempt.provisionally(dispatcher, is_expected, fn, ...)
  return run_undoably(true, dispatcher, is_expected, fn, ...)
end

local function expects_no_failure()
  return false
end

---Like `undoably`, but every failure is raised. The first work of a statement's own transaction needs no savepoint.
---@param dispatcher moonshard.Dispatcher with an open transaction
---@param fn function
---@param ... any
---@return any answer what `fn` returned
function attempt.tentatively(dispatcher, fn, ...)
  local transaction = assert(dispatcher.transaction)
  if transaction.branches[1] or transaction.is_users or transaction:keeps_snapshot() then
    return (run_undoably(false, dispatcher, expects_no_failure, fn, ...))
  end
  local answer = fn(...)
  if not answer then
    transaction:restart()
    forget_checks(dispatcher)
  end
  return answer
end

return attempt
