-- Runs the engine's work on sequences outside the session's transaction. nextval gives its transaction an id now and
-- then, so a draw on the default source would turn a write to another source into a two-phase commit.
local dispatchers = require "moonshard.exec.dispatcher"

local outside = {}

local NO_OPTIONS = {}

---Whether a connection of its own is safe. The transaction's must be used if that may have made, changed or locked the
---sequence, or if waiting for a second connection of the same pool could be a deadlock.
---@param dispatcher moonshard.Dispatcher
---@param source string
---@return boolean
function outside.is_possible(dispatcher, source)
  -- This frees a connection if the session's own streams hold them all.
  dispatcher:pool_for(source)
  local current = dispatcher.transaction
  local branch = current and (current.branch_on[source] or current.reserved and current.reserved[source])
  if not branch then return true end
  return not (branch.wrote or branch.changed_shells or dispatcher.pin) and branch.pool.idle[1] ~= nil
end

---Calls `fn`, whose SQL has the session's settings but none of the running statement's checks.
---@param dispatcher moonshard.Dispatcher
---@param is_outside boolean false to stay in the transaction
---@param fn fun(dispatcher: moonshard.Dispatcher): any
---@return any
function outside.run(dispatcher, is_outside, fn)
  local used = dispatcher
  if is_outside and dispatcher.transaction then
    dispatcher.transaction:check_usable()
    -- With the same deadline, the statement's timeout holds, and the deadlock detector sees one session.
    used = dispatchers.new(dispatcher.pools)
    used.settings, used.deadline, used.pin = dispatcher.settings, dispatcher.deadline, dispatcher.pin
  end
  local ok, answer = used:try_with(NO_OPTIONS, fn, used)
  if not ok then error(answer, 0) end
  return answer
end

return outside
