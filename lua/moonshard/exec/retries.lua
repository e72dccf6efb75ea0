-- The one table of what is tried again after a failure. To retry something new, add a row to RETRIES.
local dynamic_nodes = require "moonshard.exec.catalog.dynamic_nodes"
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local key_check = require "moonshard.exec.encryption.key_check"
local replicas = require "moonshard.exec.replicas"
local schema_check = require "moonshard.exec.catalog.schema_check"
local snapshot = require "moonshard.txn.snapshot"

local retries = {}

---What was tried, and what the next try must do differently. One value lasts through all the tries.
---@class moonshard.Attempt
---@field options? moonshard.RunOptions those of the try that failed, if it got as far as running
---@field is_repeatable? boolean sending the units twice would do no harm
---@field call? moonshard.Execution
---@field route? moonshard.Route
---@field suspects? moonshard.Suspects the definitions whose change could explain the failure
---@field undo? fun(): boolean in a transaction block, takes back what the try did; false if it cannot
---@field is_outdated? boolean the statement was not run, since one of its tables is known to have changed
---@field changed_code? { source: string? } the statement was not run, since a function that it calls has changed
---@field can_move? boolean the data source that failed had no part in the transaction
---@field used? table<moonshard.Retry, integer> how often each row has been applied
---@field avoided? table<string, true>|"all" the replicas to leave out
---@field unpushed_after? moonshard.Error the failure for which the plan is to push nothing down
---@field analyse? fun(call: moonshard.Execution) raises if a server rejects the statement as it was typed
---@field mismatch? moonshard.Error the refusal of a valid statement whose plan has made two equal expressions differ
---@field fetches_after? moonshard.Error the failure for which a write is to fetch ahead all that it reads
---@field restricted_tries? integer how often the statement has had to find its rows under one snapshot first
---@field is_isolated? boolean outside a transaction block, the statement is to run at REPEATABLE READ
---@field code_source? string the data source to read functions from
---@field nodes_differ? boolean a node has defaults or functions of its own
---@field lookups? moonshard.Lookups
---@field ddl_pauses? integer how often it has waited for DDL that had reached only some nodes
---@field is_unprepared? boolean no unit is to run as a prepared statement

---What starts again: one round trip of the dispatcher, one read of broadcast tables, or the statement from routing on.
---@alias moonshard.RetryScope "exchange"|"broadcast"|"statement"

---@class moonshard.Retry
---@field scope moonshard.RetryScope
---@field times number the most in one attempt
---@field when fun(failure: moonshard.Error, attempt: moonshard.Attempt): any the row applies; it changes nothing
---@field prepare? fun(attempt: moonshard.Attempt, failure: moonshard.Error): any sets up the next try; false if futile

-- Each step of a statement may meet another node whose defaults or functions are its own.
local ONCE_PER_STEP = 8
local MOVE_RETRIES, MOVE_PAUSE_SECONDS = 20, 0.01
local DDL_PAUSES = { 0.01, 0.03, 0.09 }
-- The SQLSTATE classes of errors that rows cause: too many for a subquery, bad data, a domain's check, a function's.
local CAUSED_BY_ROWS = { ["21"] = true, ["22"] = true, ["23"] = true, ["2F"] = true, ["38"] = true, P0 = true }
-- An expression is not in GROUP BY; is not in DISTINCT; shares its name with another one.
local MISMATCHES = { ["42803"] = true, ["42P10"] = true, ["42702"] = true }
local MISMATCH = "an expression that GROUP BY, DISTINCT or ORDER BY must match is written in two ways, and the query "
  .. "spans nodes: write it in one way, or compute it in a subquery"

---Whether a server may have rejected SQL for taking two of its expressions to differ. ON CONFLICT and functions raise
---the same SQLSTATEs, but point to no place in the SQL.
---@param failure any
---@return boolean
function retries.is_mismatch(failure)
  return errors.is(failure) and MISMATCHES[failure.sqlstate] and failure.source and failure.position and true or false
end

local function send_unprepared(attempt)
  local options = attempt.options
  options.epoch = nil
  if options.checks then options.checks.sent = {} end
  return true
end

local function run_unprepared(attempt)
  attempt.is_unprepared = true
  return true
end

-- Random, so that two statements which keep meeting each other fall out of step.
local function pause(attempt)
  attempt.call.session.dispatcher.pools.host.sleep(math.random() * MOVE_PAUSE_SECONDS)
  return true
end

-- The plans whose nodes still differed after all the pauses. Their next statements fail at once.
local has_waited = setmetatable({}, { __mode = "k" })

local function await_other_nodes(attempt)
  local plan = attempt.route and attempt.route.plan
  if not plan or has_waited[plan] then return false end
  attempt.ddl_pauses = (attempt.ddl_pauses or 0) + 1
  local seconds = DDL_PAUSES[attempt.ddl_pauses]
  if seconds then attempt.call.session.dispatcher.pools.host.sleep(seconds) else has_waited[plan] = true end
  return seconds ~= nil
end

local function forget_schema(session)
  session.generation.schema_cache:forget()
  if session.block and session.block.schema_cache then session.block.schema_cache:forget() end
  return true
end

---@return "changed"|"differs"|nil cause a definition has changed, or one node has its own
local function diagnose(call, failure, suspects)
  local session = call.session
  local accept = suspects.checks and schema_check.check_failed(failure)
    and schema_check.read_stamps(session.dispatcher, suspects.checks)
  if schema_check.has_changed(session, suspects) then return "changed" end
  if suspects.checks and key_check.has_changed(session, suspects.uses) then return "changed" end
  if failure.source and dynamic_nodes.find_all(call, suspects.uses) then return "changed" end
  return accept and accept() and "differs" or nil
end

---@type moonshard.Retry[] the first row that applies and can prepare wins
local RETRIES = {
  -- A resharding has switched over, or has tried to. session/switchover.lua has waited for that to end.
  { scope = "statement", times = math.huge, when = function(failure) return failure.met_switch end },

  -- An entry of a directory was missing in the middle of the statement, or a data source has found it out of date.
  { scope = "statement", times = MOVE_RETRIES,
    when = function(failure, attempt) return failure.directory_changed and attempt.lookups end,
    prepare = function(attempt, failure)
      local is_refuted = failure.source ~= nil
      -- If the entries stand, the copies differ, as they do while a commit is on its way from one to the next.
      if not attempt.lookups:fetch(is_refuted, failure.source) and is_refuted then pause(attempt) end
      return true
    end },

  -- A prepared statement has gone stale. The server refused it before it ran.
  { scope = "exchange", times = 1, prepare = send_unprepared,
    when = function(failure, attempt) return failure.can_retry and attempt.options.epoch end },

  -- A connection had died while it was idle in the pool.
  { scope = "exchange", times = 1, prepare = send_unprepared,
    when = function(failure, attempt) return failure.unanswered and attempt.is_repeatable end },

  -- The data source of a broadcast read is down.
  { scope = "broadcast", times = math.huge,
    when = function(failure, attempt) return attempt.can_move and health.is_down(failure) end },

  -- A commit got in between a read's snapshots, a table was rewritten after them, or the process paused at a gate.
  { scope = "statement", times = ONCE_PER_STEP,
    when = function(failure, attempt)
      return attempt.options and (failure.lost_snapshot or attempt.options.snapshots and snapshot.is_stale(failure))
    end,
    prepare = function(attempt)
      snapshot.distrust(attempt.call.session.dispatcher.pools)
      return true
    end },

  -- A read has turned out to need a transaction of its own, which exec/heavy_reads.lua has noted for its plan.
  { scope = "statement", times = 2, when = function(failure) return failure.is_heavy end },

  -- A stale prepared statement or a dead idle connection, in a read that must then take its snapshots again.
  { scope = "statement", times = 2,
    when = function(failure, attempt)
      local snapshots = attempt.options and attempt.options.snapshots
      return snapshots and failure.can_retry
        or snapshots == "transaction" and failure.unanswered and not attempt.is_unprepared
    end,
    prepare = run_unprepared },

  -- A prepared statement has gone stale in a transaction block, at a point where it can be undone.
  { scope = "statement", times = 1,
    when = function(failure, attempt)
      return failure.can_retry and attempt.options and attempt.options.block_run == "first"
        and not schema_check.check_failed(failure)
    end,
    prepare = run_unprepared },

  -- A part that was pushed down has failed on a row that PostgreSQL might never have given it. For example, the
  -- subquery in `CASE WHEN false THEN (SELECT 1 / n FROM t) END`. Fetch stored columns only, and let PostgreSQL decide.
  { scope = "statement", times = 1,
    when = function(failure, attempt)
      local route = attempt.options and attempt.route
      if not (route and route.distributed and route.distributed.may_fail_early) then return false end
      return failure.uncarried
        or failure.source and (route.call.fetching or 0) > 0 and CAUSED_BY_ROWS[failure.sqlstate:sub(1, 2)]
    end,
    prepare = function(attempt, failure)
      attempt.unpushed_after = failure
      return true
    end },

  -- Others committed while the nodes of `UPDATE a ... FROM b` read b. Fetch b first, under one snapshot.
  { scope = "statement", times = 1,
    when = function(failure) return failure.may_be_torn end,
    prepare = function(attempt, failure)
      attempt.fetches_after, attempt.restricted_tries = failure, attempt.restricted_tries or 1
      return true
    end },

  -- The nodes of an UPDATE, DELETE or FOR UPDATE may have found only some rows of another transaction.
  { scope = "statement", times = MOVE_RETRIES,
    when = function(failure) return failure.missed_rows end,
    prepare = function(attempt)
      attempt.restricted_tries = (attempt.restricted_tries or 0) + 1
      return true
    end },

  -- A commit came between steps that cannot share a snapshot. At REPEATABLE READ they can, but there a row that another
  -- transaction has changed meanwhile is an error, which the user did not ask for.
  { scope = "statement", times = MOVE_RETRIES,
    when = function(failure, attempt)
      return failure.overlapped or attempt.is_isolated and failure.sqlstate == errors.sqlstate.serialization_failure
    end,
    prepare = function(attempt)
      local session = attempt.call.session
      if attempt.is_isolated or session.block then pause(attempt) end
      attempt.is_isolated = not session.block
      return true
    end },

  -- A row was moving between nodes, and may have been missed. The pause lets its mover commit on every source.
  { scope = "statement", times = MOVE_RETRIES, when = function(failure) return failure.row_moved end, prepare = pause },

  -- A replica has failed. Another replica, or the primary, takes the read.
  { scope = "statement", times = math.huge,
    when = function(_, attempt) return attempt.options and attempt.options.members end,
    prepare = function(attempt, failure)
      local avoided = replicas.after_failure(assert(attempt.options.members), failure)
      attempt.avoided = avoided or attempt.avoided
      return avoided
    end },

  -- A function differs from the one that the plan was made for. Plan by the code of the source where it differs.
  { scope = "statement", times = ONCE_PER_STEP,
    when = function(_, attempt) return attempt.changed_code and not attempt.code_source end,
    prepare = function(attempt)
      attempt.code_source, attempt.nodes_differ = attempt.changed_code.source, nil
      return forget_schema(attempt.call.session)
    end },

  -- An inlined view has changed since the plan was made.
  { scope = "statement", times = ONCE_PER_STEP,
    when = function(failure) return failure.view_changed end,
    prepare = function(attempt) return forget_schema(attempt.call.session) end },

  -- The server lacks a check that was prepared, as behind a pooler. The next try prepares it again.
  { scope = "statement", times = ONCE_PER_STEP,
    when = function(failure, attempt) return attempt.suspects and schema_check.check_lost(failure) end },

  -- A table or a function may have changed since the plan was made. Read it again, and if so, plan again.
  { scope = "statement", times = ONCE_PER_STEP,
    when = function(failure, attempt)
      return attempt.suspects and (attempt.is_outdated or schema_check.may_explain(failure))
    end,
    prepare = function(attempt, failure)
      local asked, cause = pcall(diagnose, attempt.call, failure, attempt.suspects)
      if not (asked and cause) then return false end
      attempt.nodes_differ, attempt.code_source = cause == "differs", nil
      return cause == "differs" or forget_schema(attempt.call.session)
    end },

  -- A node differs from the first, which is as the plan assumes. Another host's DDL may be committing on the sources
  -- one after another, or a second change may have undone the first.
  { scope = "statement", times = math.huge, prepare = await_other_nodes,
    when = function(failure, attempt) return attempt.suspects and schema_check.check_failed(failure) end },

  -- PostgreSQL compares expressions after resolving them, and we compare their text. So the two sums in
  -- `SELECT DISTINCT sum(a) ... ORDER BY sum((a))` become two columns of partial sums. Fetch stored columns only.
  { scope = "statement", times = 1,
    when = function(failure, attempt) return attempt.analyse and retries.is_mismatch(failure) end,
    prepare = function(attempt)
      local is_valid, complaint = errors.try(attempt.analyse, attempt.call)
      if not is_valid and retries.is_mismatch(complaint) then error(complaint, 0) end
      attempt.mismatch = errors.new(errors.sqlstate.refused, MISMATCH)
      attempt.unpushed_after = attempt.mismatch
      return true
    end },

  -- Cached entries of a directory have led to a failure before a data source could confirm them. For example, the
  -- tenant's old source is down, or the hinted source is its new one.
  { scope = "statement", times = 1,
    when = function(failure, attempt) return attempt.lookups and attempt.lookups:may_explain(failure) end,
    prepare = function(attempt)
      local asked, differs = pcall(attempt.lookups.fetch, attempt.lookups, true)
      return asked and differs
    end },
}

---Decides whether to try again, and if so sets `attempt` up for that.
---@param scope moonshard.RetryScope
---@param attempt moonshard.Attempt
---@param failure any
---@return boolean
function retries.allow(scope, attempt, failure)
  if not errors.is(failure) then return false end
  local used = attempt.used or {}
  for _, row in ipairs(RETRIES) do
    if row.scope == scope and (used[row] or 0) < row.times and row.when(failure, attempt) then
      if attempt.undo and not attempt.undo() then return false end
      attempt.undo = nil
      if not row.prepare or row.prepare(attempt, failure) then
        attempt.used, used[row] = used, (used[row] or 0) + 1
        return true
      end
    end
  end
  return false
end

---@param attempt moonshard.Attempt
---@param failure any
---@return boolean applies some row of any scope might retry this failure
function retries.may_apply(attempt, failure)
  for _, row in ipairs(errors.is(failure) and RETRIES or {}) do
    if row.when(failure, attempt) then return true end
  end
  return false
end

return retries
