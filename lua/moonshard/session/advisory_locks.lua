-- Makes advisory locks last as long as they would on one server. They are all on the default data source.
-- A transaction's lock lasts until all its branches have committed. A session's lock pins its connection.
local block = require "moonshard.session.block"
local errors = require "moonshard.util.errors"
local pin = require "moonshard.pg.pin"
local result = require "moonshard.pg.result"

local advisory_locks = {}

local HOLDS_ANY = "SELECT EXISTS (SELECT FROM pg_catalog.pg_locks "
  .. "WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid())"

---@return string? reason why the session cannot keep a lock
local function obstacle(session, home)
  if not session.is_shared then
    return "engine:query has a new session for each call: use engine:session, or pg_advisory_xact_lock in a transaction"
  end
  return session.dispatcher.pools:of(home).source.pgbouncer
    and ('PgBouncer lends the connections of data source "%s" to others: use pg_advisory_xact_lock'):format(home) or nil
end

local function pin_connection(session, home)
  local dispatcher, reason = session.dispatcher, obstacle(session, home)
  if reason then errors.refuse("a session-level advisory lock cannot be kept, since %s", reason) end
  block.watch(session)
  local current = dispatcher.transaction
  local branch = current and (current.branch_on[home] or current.reserved and current.reserved[home])
  dispatcher.pin = pin.new(dispatcher.pools:of(home), session.thread, dispatcher.deadline, branch)
end

-- A statement that met a resharding's switch may have pinned a connection to the previous default source.
local function leave_other_source(dispatcher, home)
  local pinned = dispatcher.pin
  if not pinned or pinned.pool.source.name == home then return end
  if pinned.holds_locks or pinned.in_use then
    errors.refuse('this session keeps advisory locks on "%s", which is no longer the default data source: close it',
      pinned.pool.source.name)
  end
  dispatcher:unpin()
end

local function run_and_mark(route, execute, dispatcher, home)
  local answer = execute(route)
  local branch = dispatcher.transaction.branch_on[home]
  if branch then branch.commits_last = true end
  return answer
end

---Runs a statement whose plan has `advisory_locks`.
---@param route moonshard.Route
---@param execute fun(route: moonshard.Route): moonshard.Cursor
---@return moonshard.Cursor
function advisory_locks.run(route, execute)
  local call, kinds = route.call, assert(route.plan.advisory_locks)
  local session = call.session --[[@as moonshard.Session]]
  local dispatcher, home = session.dispatcher, session.generation.rules.default_source
  if call.hint and (call.hint.source or home) ~= home then
    errors.refuse('advisory locks are kept on data source "%s", so a hint cannot send them to another', home)
  end
  leave_other_source(dispatcher, home)
  -- A function may well free its lock before it returns, so it is not refused where no lock can be kept.
  if not dispatcher.pin and (kinds.session or kinds.session_in_code and not obstacle(session, home)) then
    pin_connection(session, home)
  end
  if dispatcher.pin and (kinds.session or kinds.session_in_code or kinds.release) then
    dispatcher.pin.may_have_changed = true
  end
  if not (dispatcher.transaction or route.distributed) then return execute(route) end
  return dispatcher:atomically(run_and_mark, route, execute, dispatcher, home)
end

local function holds_any(dispatcher)
  local unit = { source = dispatcher.pin.pool.source.name, sql = HOLDS_ANY }
  return result.first_column(dispatcher:run({ unit })[1])[1] == "t"
end

---Call after each statement of a session that has a pin, even a failed one: a rollback frees no session-level lock.
---It gives the connection back once that holds none, and never raises.
---@param dispatcher moonshard.Dispatcher
function advisory_locks.after(dispatcher)
  local pinned = assert(dispatcher.pin)
  if dispatcher.transaction then return end
  if pinned.may_have_changed then
    dispatcher.deadline:set(nil)
    local ok, holds = pcall(holds_any, dispatcher)
    -- With no answer, the caller may believe that it has a lock. The pin stays, and reports a lost connection.
    pinned.holds_locks, pinned.may_have_changed = not ok or holds, not ok
  end
  if not pinned.holds_locks then dispatcher:unpin() end
end

return advisory_locks
