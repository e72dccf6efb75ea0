-- The path of one statement: route it, verify what its plan relies on, and run it. The answer is a cursor.
-- After a failure, exec/retries.lua decides whether to start again.
local Lookups = require "moonshard.exec.directory.lookups"
local advisory_locks = require "moonshard.session.advisory_locks"
local block = require "moonshard.session.block"
local broadcast_read = require "moonshard.exec.broadcast_read"
local clock_words = require "moonshard.session.clock_words"
local consistent_read = require "moonshard.exec.consistent_read"
local control = require "moonshard.session.control"
local cursor = require "moonshard.pg.cursor"
local ddl = require "moonshard.exec.ddl"
local declared_types = require "moonshard.session.declared_types"
local describe = require "moonshard.session.describe"
local directory = require "moonshard.topology.directory"
local do_block = require "moonshard.session.do_block"
local drop_sequence = require "moonshard.session.drop_sequence"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local explain = require "moonshard.exec.explain"
local fence = require "moonshard.exec.record.fence"
local hidden_triggers = require "moonshard.exec.catalog.hidden_triggers"
local key_check = require "moonshard.exec.encryption.key_check"
local materialize = require "moonshard.session.materialize"
local lookup_read = require "moonshard.exec.lookup_index.read"
local lookup_upkeep = require "moonshard.exec.lookup_index.upkeep"
local move_log = require "moonshard.exec.moves.log"
local namesakes = require "moonshard.exec.catalog.namesakes"
local newer_syntax = require "moonshard.exec.newer_syntax"
local operators = require "moonshard.exec.operators"
local overlap = require "moonshard.exec.overlap"
local own_writes = require "moonshard.exec.own_writes"
local parse = require "moonshard.ffi.parse"
local planning = require "moonshard.session.planning"
local prepared_in_block = require "moonshard.session.prepared_in_block"
local record_statements = require "moonshard.exec.record.statements"
local replicas = require "moonshard.exec.replicas"
local retries = require "moonshard.exec.retries"
local router = require "moonshard.route.router"
local schema_check = require "moonshard.exec.catalog.schema_check"
local script = require "moonshard.session.script"
local sequences = require "moonshard.session.sequences"
local snapshot = require "moonshard.txn.snapshot"
local statement_snapshot = require "moonshard.exec.statement_snapshot"
local stored_code = require "moonshard.exec.catalog.stored_code"
local switchover = require "moonshard.session.switchover"
local transform = require "moonshard.exec.transform"
local write = require "moonshard.exec.write"

local statement = {}

local NO_USES = {}
local HAS_SUBSTATEMENTS = { modifying_cte = true, substatement = true, merge = true }
local CODE_DIFFERS = 'the code of %s "%s" differs between the data sources: make it the same on all'
local TABLE_DIFFERS = 'data source "%s": the columns or triggers of a table differ from those of its first node, '
  .. "or have changed during this transaction"

local live_catalog = planning.live_catalog

local function route_call(call)
  planning.begin(call)
  local plans = call.schema_cache.plans
  if plans.rules.directories then return Lookups.settle(router.route, call, plans, live_catalog) end
  return (router.route(call, plans, live_catalog))
end

local run_nested

local function run_operators(route)
  local call = route.call
  call.run_substatement = run_nested
  operators.begin(call, route.distributed)
  local staging = call.request.staging
  local rows = staging and staging:run(call, operators)
    or operators.rows(call, route.distributed.operator, { streams = call.streams })
  statement_snapshot.release(call)
  return rows
end

local function read(route)
  local call, dispatcher = route.call, route.call.session.dispatcher
  if route.distributed then return run_operators(route) end
  if broadcast_read.can_serve(route.plan) and not (call.hint and call.hint.source) then
    return broadcast_read.read(dispatcher, route, call.streams and dispatcher.stream or dispatcher.run)
  end
  return (call.streams and dispatcher:stream(route.units) or dispatcher:run(route.units, route.plan.may_write))[1]
end

local function read_or_write(route)
  local plan, call = route.plan, route.call
  local dispatcher = call.session.dispatcher
  if call.copy then return dispatcher:run(route.units, true)[1] end
  local watched = route.distributed and route.distributed.watched_sources
  if watched then return dispatcher:atomically(overlap.guard, dispatcher, watched, run_operators, route) end
  if plan.kind ~= "read" then return route.distributed and run_operators(route) or write.run_units(route) end
  -- Streamed, SELECT ... FOR UPDATE would block a write inside the caller's loop for ever. And leaving the loop early
  -- would roll back what the query's functions wrote.
  if plan.locks or plan.may_write then call.streams = nil end
  if (plan.locks or plan.may_write) and route.distributed then return dispatcher:atomically(read, route) end
  return (read(route))
end

local function with_sequences(route)
  return (sequences.run(route, read_or_write))
end

local function execute(route)
  local run = route.plan.sequence_effects and with_sequences or read_or_write
  if route.plan.advisory_locks then return (advisory_locks.run(route, run)) end
  return (run(route))
end

local function run_ddl(route)
  return route.plan.advisory_locks and advisory_locks.run(route, ddl.run) or ddl.run(route)
end

local function fetch_all(route)
  if route.distributed and route.distributed.joins_in_place then
    route.distributed = route.call.schema_cache.plans:variant(route.call, live_catalog, "fetches_all")
  end
  route.call.fetches_all = true
end

local function push_nothing(route)
  route.distributed = route.call.schema_cache.plans:variant(route.call, live_catalog, "unpushed")
end

-- A logical statement that is one step of a write.
function run_nested(call)
  local route = route_call(call)
  if call.whole.keeps_expressions and route.distributed and route.distributed.matches_expressions then
    push_nothing(route)
  end
  if call.whole.fetches_all then fetch_all(route) end
  return execute(route), route.call
end

local function execute_or_explain(route)
  consistent_read.before_statement(route)
  return ((route.explains and explain.run or execute)(route, execute))
end

-- After SET default_transaction_isolation and the like, even a lone statement needs a BEGIN that carries the modes.
local function execute_in_session_modes(route)
  local dispatcher = route.call.session.dispatcher
  if route.plan.changes_lookup_indexes then return lookup_upkeep.run(route, execute_or_explain) end
  if route.call.is_isolated and not dispatcher.transaction then
    return consistent_read.run_isolated(route, execute_or_explain)
  end
  local looked_up = route.plan.indexed_read and lookup_read.try(route, execute)
  if looked_up then return looked_up end
  if consistent_read.applies(route) then return consistent_read.run(route, execute_or_explain) end
  if dispatcher.transaction or not (dispatcher.settings.modes or consistent_read.needs_transaction(route)) then
    return execute_or_explain(route)
  end
  route.call.streams = nil
  return dispatcher:atomically(execute_or_explain, route)
end

local function route_attempt(attempt)
  local call = attempt.call
  call.looked_up, call.code_source = {}, attempt.code_source
  local route = route_call(call)
  if attempt.unpushed_after and route.distributed then push_nothing(route) end
  if attempt.mismatch then route.call.keeps_expressions = true end
  if attempt.fetches_after then fetch_all(route) end
  route.call.restricted_tries, route.call.is_isolated = attempt.restricted_tries, attempt.is_isolated
  return route
end

-- In a failed transaction block, PostgreSQL reports a syntax error first, and only then the aborted transaction.
local function check_failed_block(call)
  local first = parse.statement(call.request.text)[1]
  if first and not first.stmt.TransactionStmt then call.session.dispatcher.transaction:check_usable() end
end

-- The planner may have refused because it knows an old definition of a table.
---@return moonshard.Suspects?
local function routing_suspects(call, failure)
  if not schema_check.may_explain(failure) or failure.source then return nil end
  local plan = call.schema_cache.plans:find(call)
  local uses = plan and plan.uses or call.looked_up.uses or NO_USES
  return { uses = uses, functions = failure.functions, known = call.schema_cache.catalog }
end

---@return moonshard.Suspects
local function suspects_of(route, checks)
  local plan = route.plan
  return { uses = plan.uses, functions = plan.functions, known = route.call.schema_cache.catalog, checks = checks }
end

---@return moonshard.RunOptions
local function options_for(route, now, attempt)
  local plan, session, avoided = route.plan, route.call.session, attempt.avoided
  local lookups = attempt.lookups and attempt.lookups:concerns(plan) and attempt.lookups or nil
  local guarded, key_checks = record_statements.before(route, now), key_check.before(route)
  local on_replicas = session.dispatcher.pools.replica_sets and avoided ~= "all" and replicas.may_serve(route)
    and not (lookups or fence.applies(session.generation.records.watch, plan))
  local checks = schema_check.checks_for(route, now, session.block and session.block.verified, on_replicas)
  if checks then checks.of_keys = key_checks end
  return {
    plan = plan, guarded = guarded, checks = checks, leaves_session_state = plan.leaves_session_state,
    records = guarded and session.generation.records, started = now, lookups = lookups,
    members = on_replicas and { pool_of = {}, avoided = avoided, session = session } or nil,
    epoch = not (plan.leaves_session_state or route.explains) and route.call.schema_cache.epoch or nil,
  }
end

local function undoing(session, depth, new_source)
  return function() return block.undo_statement(session, depth, new_source) end
end

local function analyse(call)
  describe.statement(call.session, call.request.text, call.request.types)
end

local function may_be_replanned(plan, whole)
  return plan and (move_log.may_interfere(whole) or plan.finds_rows or plan.matches_expressions
    or plan.may_fail_early or plan.joins_in_place or HAS_SUBSTATEMENTS[plan.operator.kind])
end

---Runs a read or a write, with the checks that its tables are still as the plan assumes.
local function run_checked(attempt, route, now)
  local plan, session = route.plan, route.call.session
  local dispatcher, open = session.dispatcher, session.block
  clock_words.check(route, live_catalog)
  local is_ready, options = pcall(options_for, route, now, attempt)
  if not is_ready then return false, options end
  local checks = options.checks
  if attempt.is_unprepared then options.epoch = nil end
  if checks and schema_check.is_outdated(session, route) then
    attempt.suspects, attempt.is_outdated = suspects_of(route), true
    return false, errors.new(errors.sqlstate.serialization_failure, "a table is being changed")
  end
  options.block_run = open and options.epoch and prepared_in_block.choose(route, open, checks) or nil
  -- A savepoint costs the server two statements, so it is taken only where a retry is likely to help.
  local new_source = options.block_run == "first" and prepared_in_block.new_source(route) or nil
  local depth = open and not new_source
    and (checks or options.lookups or options.block_run == "first" or may_be_replanned(route.distributed, plan))
    and block.savepoint(session)
  local ok, answer = dispatcher:try_with(options, execute_in_session_modes, route)
  if options.lookups then ok, answer = options.lookups:judge(ok, answer) end
  if not ok then
    attempt.options, attempt.undo = options, open and undoing(session, depth, new_source)
    attempt.analyse = route.distributed and analyse
    -- A dynamic node may have been dropped since it was last seen.
    if checks or not open and (plan.has_dynamic_nodes or errors.is(answer) and answer.source) then
      attempt.suspects = suspects_of(route, checks)
    elseif open and schema_check.may_explain(answer) then
      schema_check.distrust(plan.uses)
    end
    return false, answer
  end
  if depth then block.release(session, depth) end
  if open and options.block_run == "first" then prepared_in_block.passed(route, open) end
  if checks and open then hidden_triggers.check(dispatcher, checks, open.schema_cache ~= nil) end
  if checks then schema_check.passed(checks, now, open and open.verified) end
  local transforms = not route.explains and route.call.transforms
  return true, transforms and transform.cursor(answer, transforms) or answer, route.call
end

---One try. It returns the failures that a retry may mend, and raises the others.
---@param attempt moonshard.Attempt
---@return boolean ok
---@return any answer or failure
---@return any routed the Execution of the statement as the last decorator left it
local function try(attempt)
  local call = assert(attempt.call)
  local session = call.session
  switchover.follow(session)
  local generation, dispatcher = session.generation, session.dispatcher
  local now = generation.pools.host.now()
  generation.schema_cache:expire(now)
  if session.block and dispatcher.transaction.failed then check_failed_block(call) end

  local is_routed, route = pcall(route_attempt, attempt)
  if not is_routed then
    attempt.undo = session.block and dispatcher.transaction.failed and undoing(session) or nil
    local failure = newer_syntax.explain(call, route)
    attempt.suspects = routing_suspects(call, route)
    return false, failure
  end
  if route.plan.trial then
    return true, do_block.run(call, route.plan --[[@as moonshard.DoBlockPlan]], statement.run), route.call
  end
  if route.tier == "script" then return true, script.run(call, route.plan.texts, statement.run) end

  local changed, source = stored_code.find_change(dispatcher, route, now, attempt.nodes_differ)
  if changed then
    attempt.changed_code = { source = source }
    return false, errors.new(errors.sqlstate.refused, CODE_DIFFERS:format(changed.kind, changed.name))
  end
  if not attempt.route then generation.meter:routed(route.tier, session.planned) end
  attempt.route = route

  if dispatcher.pools.replica_sets then own_writes.note(session, route.plan) end
  local kind = route.plan.kind
  if kind == "session" then
    return true, control.run(route.call, route.plan --[[@as moonshard.SessionPlan]], statement.run), route.call
  end
  if kind == "empty" then return true, cursor.empty(""), route.call end
  if kind ~= "ddl" then return run_checked(attempt, route, now) end
  local is_allowed, refusal = pcall(record_statements.check_resharding, route, now)
  if not is_allowed then return false, refusal end
  consistent_read.before_statement(route)
  local answer = route.plan.from_query and materialize.run(route, statement.run)
    or (route.plan --[[@as moonshard.DdlPlan]]).dropped_sequences and drop_sequence.run(route, statement.run, run_ddl)
    or sequences.run_ddl(route, run_ddl)
  if route.plan.defines then key_check.after_definition(route) end
  return true, answer, route.call
end

-- The failure that the caller sees once nothing is retried.
local function final_failure(attempt, failure)
  local sqlstate = errors.is(failure) and failure.sqlstate
  -- If the statement cannot run without the pushdown either, the server's own error says more than our refusal.
  if sqlstate == errors.sqlstate.refused or sqlstate == errors.sqlstate.limit_exceeded then
    failure = attempt.unpushed_after or attempt.fetches_after or failure
  end
  if attempt.mismatch and retries.is_mismatch(failure) then return attempt.mismatch end
  failure = namesakes.explain(attempt.call, failure)
  if snapshot.is_stale(failure) then return snapshot.explain(failure) end
  if not schema_check.check_failed(failure) then return failure end
  return errors.new(errors.sqlstate.serialization_failure, TABLE_DIFFERS:format(failure.source))
end

---Starts the statement timeout, for a statement or for a stream's next fetch.
---@param session moonshard.Session
function statement.start_clock(session)
  local dispatcher = session.dispatcher
  local seconds = dispatcher.settings.timeout or session.generation.rules.limits.statement_timeout / 1000
  local limit = session.time_limit
  if limit and (seconds == 0 or limit < seconds) then seconds = limit end
  dispatcher.deadline:set(seconds > 0 and seconds or nil)
end

local function run_attempt(attempt, session, depth)
  local request = attempt.call.request
  local inbox = session.dispatcher.deadline.notices
  local earlier_notices = inbox and #inbox or 0
  local ok, answer, routed = try(attempt)
  while not ok do
    answer = switchover.after_failure(session, attempt, answer, depth)
    if not retries.allow("statement", attempt, answer) then error(final_failure(attempt, answer), 0) end
    attempt.call = executions.new(request, session)
    if inbox then inbox:drop_after(earlier_notices) end
    attempt.options, attempt.suspects, attempt.is_outdated, attempt.changed_code = nil, nil, nil, nil
    attempt.analyse = nil
    ok, answer, routed = try(attempt)
  end
  return answer, routed
end

---@param call moonshard.Execution
---@return moonshard.Cursor cursor
---@return moonshard.Execution routed that of the statement as the last decorator left it
function statement.run(call)
  local session = call.session --[[@as moonshard.Session]]
  if not call.request.keeps_clock then statement.start_clock(session) end
  if call.request.types then call = declared_types.apply(call) end
  local depth = session.block and switchover.is_untouched(session) and #session.block.savepoints or nil
  local attempt = { call = call } ---@type moonshard.Attempt
  -- During a resharding, the statement may be run under either of two rules.
  local generation = session.generation
  if not (generation.rules.directories or generation.switchover) then return run_attempt(attempt, session, depth) end
  attempt.lookups = Lookups.new(session)
  return directory.within(attempt.lookups, run_attempt, attempt, session, depth)
end

return statement
