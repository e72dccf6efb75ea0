-- Takes table locks on many nodes, all or none, as DDL must.
-- Transactions reach a table's nodes in any order. If ALTER TABLE held one node and waited for another, it would
-- deadlock with a transaction that holds the second and wants the first. So it waits only briefly, gives back what it
-- got, and tries again, until the user's own timeouts end that.
local attempt = require "moonshard.exec.locks.attempt"
local errors = require "moonshard.util.errors"
local notices = require "moonshard.exec.locks.notices"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local settings = require "moonshard.pg.settings"

local tables = {}

---Table locks that a statement will need.
---@class moonshard.TableLocks
---@field mode string such as "ACCESS EXCLUSIVE"
---@field first? moonshard.SourceSql[] take other locks, which each try gets before these and gives back with them
---@field [integer] { source: string, schema: string?, table: string, name: string } `name` is the logical table's

-- In milliseconds. Most tries are short, since traffic stands still during one. Every fourth is longer, to outlast
-- slow transactions, but stays below the second after which a deadlock would cost someone theirs.
local SHORT_WAIT, LONG_WAITS, LONG_EVERY = 20, { 50, 100, 200, 400, 800 }, 4
-- In seconds: how often `wait_visibly` runs, and how long it waits for each lock.
local VISIBLE_EVERY, VISIBLE_WAIT = 1.5, 3
-- In seconds: how long a statement tries before it asks the traffic to give way.
local NOTICE_AFTER = 0.2
local IS_WEAK = { ["ACCESS SHARE"] = true, ["ROW SHARE"] = true, ["ROW EXCLUSIVE"] = true }

local function lock_unit(node, mode)
  local name = quote.qualified(node.schema, node.table)
  return { source = node.source, sql = ("LOCK TABLE ONLY %s IN %s MODE"):format(name, mode) }
end

-- LOCK fails on a table that is missing, and needs other privileges than some DDL does. The statement then goes
-- without it, and gives its own answer.
local function is_lock_refused(failure)
  return errors.is(failure) and failure.source ~= nil and (failure.sqlstate:find "^42" or failure.sqlstate == "3F000")
end

local function is_expected(failure)
  return attempt.is_lock_timeout(failure) or is_lock_refused(failure)
end

local function patience(try)
  return try % LONG_EVERY == 0 and LONG_WAITS[(try / LONG_EVERY - 1) % #LONG_WAITS + 1] or SHORT_WAIT
end

-- The limits that the server would apply to one long wait, from the session, the role or its own configuration.
---@return number seconds
---@return moonshard.Error? failure to raise then, unless it is the lock timeout
local function users_limit(dispatcher, source)
  local answers = dispatcher:run {
    { source = source, sql = "SHOW lock_timeout" }, { source = source, sql = "SHOW statement_timeout" },
  }
  local limits = {}
  for i, answer in ipairs(answers) do
    local seconds = settings.seconds(result.first_column(answer)[1] --[[@as string]])
    limits[i] = seconds > 0 and seconds or math.huge
  end
  if limits[1] <= limits[2] then return limits[1] end
  return limits[2], errors.new(errors.sqlstate.timeout, "canceling statement due to statement timeout")
end

-- Two things happen only to a wait that lasts over a second: autovacuum gives way to it, and a deadlock is found in it.
-- So each lock is now and then waited for by itself, and given back. Only a transaction that holds other locks can be
-- in a real deadlock. Any other asks for autovacuum's own lock, which stops no traffic.
local function wait_visibly(dispatcher, locks, holds_locks, ends_at)
  local mode = (holds_locks or IS_WEAK[locks.mode]) and locks.mode or "SHARE UPDATE EXCLUSIVE"
  for _, node in ipairs(locks) do
    local seconds = math.min(VISIBLE_WAIT, ends_at - dispatcher.pools.host.now())
    local _, failure = attempt.undoably(dispatcher, is_expected, function()
      attempt.run(dispatcher, { lock_unit(node, mode) }, false, math.max(1, math.ceil(seconds * 1000)))
    end)
    if failure then return end
  end
end

local function keep_trying(dispatcher, locks, holds_locks, fn, notice)
  local host, units, is_locking = dispatcher.pools.host, { unpack(locks.first or {}) }, false
  for _, node in ipairs(locks) do units[#units + 1] = lock_unit(node, locks.mode) end
  local function lock_and_run(milliseconds)
    is_locking = true
    if units[1] then attempt.run(dispatcher, units, false, milliseconds) end
    is_locking = false
    notice:withdraw()
    return fn(milliseconds)
  end
  local function may_retry(failure)
    return attempt.is_lock_timeout(failure) or is_locking and is_lock_refused(failure)
  end
  local started = host.now()
  local visible_at, ends_at, final_failure = started + VISIBLE_EVERY, nil, nil
  for try = 1, math.huge do
    local wait = patience(try) / 1000
    if host.now() >= visible_at then
      wait_visibly(dispatcher, locks, holds_locks, ends_at or math.huge)
      if holds_locks and not units[1] then wait = VISIBLE_WAIT end
      visible_at = host.now() + VISIBLE_EVERY
    end
    local milliseconds = math.max(1, math.ceil(1000 * math.min(wait, (ends_at or math.huge) - host.now())))
    local answer, failure = attempt.undoably(dispatcher, may_retry, lock_and_run, milliseconds)
    if answer then return answer end
    if not attempt.is_lock_timeout(failure) then
      units = {}
    else
      if not ends_at then
        local seconds
        seconds, final_failure = users_limit(dispatcher, failure.source)
        ends_at = started + seconds
      end
      if host.now() >= ends_at then error(final_failure or failure, 0) end
      if host.now() >= started + NOTICE_AFTER then notice:post() end
      -- The table's holder may want this session's advisory lock, and no try waits long enough to start the search.
      if dispatcher.pin then dispatcher.pools.deadlocks:wake() end
      -- Lets the traffic that queued behind us through. The jitter keeps two DDL statements from colliding.
      host.sleep(SHORT_WAIT / 1000 * (0.25 + math.random()))
      local cancelled = dispatcher.deadline:failure()
      if cancelled then error(cancelled, 0) end
    end
  end
end

---Takes the locks, and then calls `fn`. Both start again, unseen, whenever a lock is not granted soon.
---@param dispatcher moonshard.Dispatcher with an open transaction
---@param locks moonshard.TableLocks taken first, so that no long work is done in vain; there may be none
---@param holds_locks boolean earlier statements of the transaction may have taken some
---@param fn fun(milliseconds: integer): any must wait no longer than this for any other lock, and return a value
---@return any answer of `fn`
function tables.with(dispatcher, locks, holds_locks, fn)
  local notice = notices.new(dispatcher.pools, locks)
  local ok, answer = pcall(keep_trying, dispatcher, locks, holds_locks, fn, notice)
  notice:withdraw()
  if not ok then error(answer, 0) end
  return answer
end

return tables
