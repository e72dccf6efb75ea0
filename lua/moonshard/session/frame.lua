-- What surrounds every call of a session: who may make it, which rules it uses, and what follows its failure.
local advisory_locks = require "moonshard.session.advisory_locks"
local block = require "moonshard.session.block"
local errors = require "moonshard.util.errors"
local logical_names = require "moonshard.exec.logical_names"
local redaction = require "moonshard.exec.redaction"
local slow_log = require "moonshard.metrics.slow_log"
local statement = require "moonshard.session.statement"

local frame = {}

---Takes up reloaded rules. A transaction, a stream or a session-level advisory lock ends on those that it began with.
---@param session moonshard.Session
function frame.follow_reload(session)
  if session.generation == session.owner.current then return end
  if session.dispatcher.transaction or session.dispatcher.pin or session.dispatcher:is_streaming() then return end
  session.generation = session.owner.current
  session.dispatcher.pools = session.generation.pools
end

---In nginx a session belongs to the request that first uses it.
---@param session moonshard.Session
---@return boolean is_foreign the caller is another request
function frame.is_foreign(session)
  local identify = session.is_shared and session.dispatcher.pools.host.request
  if not identify then return false end
  local request = identify()
  session.dispatcher.request = session.dispatcher.request or request
  return session.dispatcher.request ~= request
end

---Only nginx can end a thread in the middle of a call.
---@param session moonshard.Session
---@return boolean?
function frame.was_interrupted(session)
  local has_ended = type(session.busy) == "thread" and session.dispatcher.pools.host.has_ended
  return has_ended and has_ended(session.busy --[[@as thread]])
end

---Raises unless the caller may use the session now.
---@param session moonshard.Session
---@param level integer as the caller would give it to `error`
function frame.check_free(session, level)
  if frame.is_foreign(session) then error("the session belongs to another request: make one for each", level + 1) end
  if not session.busy then return end
  if frame.was_interrupted(session) then
    error("the session's thread was killed in a statement: close it", level + 1)
  end
  error("the session is already running a statement: each coroutine needs its own", level + 1)
end

-- Whatever goes wrong in a transaction block aborts it.
local function guarded(session, fn, ...)
  local deadline = session.dispatcher.deadline
  session.busy = coroutine.running() or true
  deadline:begin_call()
  local ok, answer = pcall(fn, ...)
  if session.dispatcher.pin then advisory_locks.after(session.dispatcher) end
  deadline:end_call()
  session.busy = false
  if not ok then
    errors.shorten(answer)
    session.generation.meter:failed(answer)
  end
  if not ok and session.block then
    local sqlstate = errors.is(answer) and answer.sqlstate
    block.fail(session, sqlstate == errors.sqlstate.deadlock)
    if sqlstate ~= errors.sqlstate.aborted_transaction then session.failure = answer end
  end
  return ok, answer
end

local function deliver_notices(session, sql)
  local inbox = session.dispatcher.deadline.notices
  if inbox then inbox:deliver(session.generation, sql) end
end

local function present_failure(rules, failure, sql)
  logical_names.apply(rules, failure, sql)
  redaction.apply(rules, failure, sql)
end

---Like `pcall(fn, ...)`, for a statement. Its failure gets the logical names, and it is logged and counted.
---@param session moonshard.Session
---@param sql string
---@param started number
---@param fn function
---@param ... any
---@return boolean ok
---@return any answer or failure
function frame.statement(session, sql, started, fn, ...)
  local generation = session.generation
  local ok, answer = guarded(session, fn, ...)
  if not ok then present_failure(generation.rules, answer, sql) end
  slow_log.note(generation, sql, started, not ok and answer)
  generation.meter:settle()
  deliver_notices(session, sql)
  return ok, answer
end

---Calls `fn` for work that is no statement of its own, such as a cursor's next fetch. A failure is raised.
---@param session moonshard.Session
---@param sql string the statement that it belongs to
---@param fn function
---@param argument any
---@return any answer
function frame.raising(session, sql, fn, argument)
  frame.check_free(session, 3)
  statement.start_clock(session)
  local ok, answer = guarded(session, fn, argument)
  deliver_notices(session, sql)
  if ok then return answer end
  present_failure(session.generation.rules, answer, sql)
  error(answer, 0)
end

return frame
