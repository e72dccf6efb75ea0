-- Routes and runs one call, and gives its answer as a cursor. It starts again if a table has changed under its plan.
local block = require "moonshard.session.block"
local broadcast_read = require "moonshard.exec.broadcast_read"
local clock = require "moonshard.session.clock"
local control = require "moonshard.session.control"
local cursor = require "moonshard.pg.cursor"
local ddl = require "moonshard.exec.ddl"
local dynamic_nodes = require "moonshard.exec.catalog.dynamic_nodes"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local explain = require "moonshard.exec.explain"
local hidden_triggers = require "moonshard.exec.catalog.hidden_triggers"
local introspect = require "moonshard.exec.catalog.introspect"
local key_check = require "moonshard.exec.encryption.key_check"
local namesakes = require "moonshard.exec.catalog.namesakes"
local newer_syntax = require "moonshard.exec.newer_syntax"
local operators = require "moonshard.exec.merge.operators"
local parse = require "moonshard.ffi.parse"
local record_statements = require "moonshard.exec.record.statements"
local replicas = require "moonshard.exec.replicas"
local retry_unpushed = require "moonshard.session.retry_unpushed"
local router = require "moonshard.route.router"
local schema_check = require "moonshard.exec.catalog.schema_check"
local script = require "moonshard.session.script"
local stored_code = require "moonshard.exec.catalog.stored_code"
local transform = require "moonshard.exec.transform"
local writes = require "moonshard.exec.write"

local statement = {}

local NO_USES = {}
-- Each step of a statement may meet another node whose defaults or functions are its own.
local MAX_RETRIES = 8

local function schema_cache_of(session)
  local all = session.block and session.block.schema_cache or session.generation.schema_cache
  local scope = session.dispatcher.settings.scope
  return scope and all:within(scope) or all
end

local function live_catalog(call)
  local session = call.session
  session.planned = true
  local live = introspect.catalog(session.dispatcher, session.generation.rules, call.schema_cache.catalog,
    call.looked_up)
  ---@cast live moonshard.LiveCatalog
  function live.on_load(...) record_statements.check_table(session, ...) end
  live.code = stored_code.reader(session.dispatcher, call.schema_cache.catalog, call.code_source)
  return live
end

local function route_call(call)
  call.is_live, call.clock, call.clock_source = true, clock.shared_time, clock.source
  call.find_later, call.worker_ids = dynamic_nodes.find_all, call.session.generation.worker_leases
  call.schema_cache = schema_cache_of(call.session)
  call.session.planned = false
  return (router.route(call, call.schema_cache.plans, live_catalog))
end

local function read(route)
  local call, dispatcher = route.call, route.call.session.dispatcher
  if route.distributed then
    operators.begin(call, route.distributed)
    return (operators.run(call, route.distributed.operator, call.streams))
  end
  if broadcast_read.can_serve(route.plan) and not (call.hint and call.hint.source) then
    return broadcast_read.read(dispatcher, route, call.streams and dispatcher.stream or dispatcher.run)
  end
  return (call.streams and dispatcher:stream(route.units) or dispatcher:run(route.units, route.plan.may_write))[1]
end

local run_nested

local function execute(route)
  local plan, call = route.plan, route.call
  local dispatcher = call.session.dispatcher
  if route.explains then return explain.run(route, route.explains) end
  if plan.kind ~= "read" then return writes.run(route, run_nested) end
  -- A write inside the loop would wait for ever for the stream's row locks, and a loop that is left undoes writes.
  if plan.locks or plan.may_write then call.streams = nil end
  if plan.may_write and route.distributed then return dispatcher:atomically(read, route) end
  return (read(route))
end

function run_nested(call)
  local route = route_call(call)
  return execute(route), route.call
end

local function execute_once(route)
  local dispatcher = route.call.session.dispatcher
  if dispatcher.transaction or not dispatcher.settings.modes then return (execute(route)) end
  route.call.streams = nil
  return dispatcher:atomically(execute, route)
end

local function execute_in_own_modes(route)
  if route.distributed and route.distributed.hazards then
    return retry_unpushed.run(route, execute_once, live_catalog)
  end
  return (execute_once(route))
end

---@return moonshard.Suspects
local function suspects_of(route, checks)
  local plan = route.plan
  return { uses = plan.uses, functions = plan.functions, known = route.call.schema_cache.catalog, checks = checks }
end

-- In a block, a check runs under a savepoint, so that its failure need not end the transaction.
local function execute_checked(route, checks, now)
  local session = route.call.session
  local dispatcher, open = session.dispatcher, session.block
  local depth = open and block.savepoint(session)
  dispatcher.checks = checks
  local ok, answer = pcall(execute_in_own_modes, route)
  dispatcher.checks = nil
  if ok then
    if depth then block.release(session, depth) end
    -- Another connection would not see the block's own DDL.
    if checks and open and not open.schema_cache then hidden_triggers.check(dispatcher, checks) end
    if checks then schema_check.passed(checks, now, open and open.verified) end
    return true, answer
  end
  local is_suspect = schema_check.may_explain(answer)
  if depth and is_suspect then
    is_suspect = pcall(block.rollback_to, session, depth, true)
    if is_suspect then block.release(session, depth) end
  end
  return false, answer, is_suspect and suspects_of(route, checks)
end

-- A read has only the assertion of its keys' types, with no savepoint. In a block, its failure is final.
local function execute_unchecked(route)
  local ok, answer = pcall(execute_in_own_modes, route)
  if ok or not schema_check.may_explain(answer) then return ok, answer end
  if not route.call.session.block then return false, answer, answer.source and suspects_of(route) end
  schema_check.distrust(route.plan.uses)
  return false, answer
end

---@return boolean ok
---@return any answer or failure
---@return moonshard.Suspects|false|nil suspects of a failure that has changed nothing
local function run_route(route, now, key_checks)
  local plan, session = route.plan, route.call.session
  local kind = plan.kind
  if kind == "session" then return true, (control.run(route.call, plan)) end
  if kind == "empty" then return true, (cursor.empty("")) end
  session.dispatcher.leaves_session_state = plan.leaves_session_state or plan.changes_catalog
  if kind == "ddl" then return true, (ddl.run(route)) end
  session.dispatcher.epoch = not (plan.leaves_session_state or route.explains) and route.call.schema_cache.epoch or nil
  session.dispatcher.plan = plan
  local checks = schema_check.checks_for(route, now, session.block and session.block.verified,
    session.dispatcher.members ~= nil)
  if checks then checks.of_keys = key_checks end
  if checks and schema_check.is_outdated(session, route) then
    return false, errors.new(errors.sqlstate.serialization_failure, "a table is being changed"), suspects_of(route)
  end
  -- A later table may have been dropped since it was last seen.
  if checks or plan.grows and not session.block then return execute_checked(route, checks, now) end
  return execute_unchecked(route)
end

---@return boolean ok
---@return any answer or failure
---@return any suspects
---@return table<string, true>|"all"|nil avoided the replicas that another attempt should leave out
local function run_on_replicas(route, now, key_checks, avoided)
  local dispatcher, members = route.call.session.dispatcher, { pool_of = {}, avoided = avoided }
  dispatcher.members = members
  local ran, ok, answer, suspects = pcall(run_route, route, now, key_checks)
  dispatcher.members = nil
  if not ran then ok, answer = false, ok end
  return ok, answer, suspects, not ok and replicas.after_failure(members, answer) or nil
end

local function afresh(call)
  return executions.new(call.request, call.session)
end

-- The statement is planned again, by the code of the source where that differed.
local function with_new_code(call, changed, source)
  if call.code_source then
    errors.refuse('the code of %s "%s" differs between the data sources: make it the same on all', changed.kind,
      changed.name)
  end
  local session, again = call.session, afresh(call)
  session.generation.schema_cache:forget()
  if session.block and session.block.schema_cache then session.block.schema_cache:forget() end
  again.code_source = source
  return again
end

-- In a failed transaction only a syntax error comes before the refusal.
local function check_failed_block(call)
  local first = parse.statement(call.request.text)[1]
  if first and not first.stmt.TransactionStmt then call.session.dispatcher.transaction:check_usable() end
end

local function routing_suspects(call, failure)
  if not schema_check.may_explain(failure) or failure.source then return nil end
  local plan = call.schema_cache.plans:find(call)
  local uses = plan and plan.uses or call.looked_up.uses or NO_USES
  return { uses = uses, functions = failure.functions, known = call.schema_cache.catalog }
end

---@return boolean ok
---@return any answer or failure
---@return any routed or suspects
local function try(call, avoided, code_differs)
  local session = call.session
  local engine, dispatcher = session.generation, session.dispatcher
  local now = engine.pools.host.now()
  engine.schema_cache:expire(now)
  if session.block and dispatcher.transaction.failed then check_failed_block(call) end
  dispatcher.leaves_session_state, dispatcher.epoch, dispatcher.plan, dispatcher.guarded, call.looked_up = nil, nil,
    nil, nil, {}
  local routed, route = pcall(route_call, call)
  if not routed then return false, newer_syntax.explain(call, route), routing_suspects(call, route) end
  if route.tier == "script" then return true, script.run(call, route.plan.texts, statement.run) end
  local changed, source = stored_code.find_change(dispatcher, route, now, code_differs)
  if changed then return try(with_new_code(call, changed, source), avoided) end
  engine.meter:routed(route.tier, session.planned)
  record_statements.before(route, now)
  local key_checks = key_check.before(route)
  local may_use_replicas = dispatcher.pools.replica_sets and avoided ~= "all" and replicas.may_serve(route)
  local run = may_use_replicas and run_on_replicas or run_route
  local ok, answer, suspects, to_avoid = run(route, now, key_checks, avoided)
  dispatcher.guarded = nil
  if to_avoid then return try(afresh(call), to_avoid) end
  if ok and route.plan.defines then key_check.after_definition(route) end
  local transforms = ok and not route.explains and route.call.transforms
  if transforms then answer = transform.cursor(answer, transforms) end
  return ok, answer, ok and route.call or suspects
end

local function fail(failure)
  if schema_check.check_failed(failure) then
    errors.raise("serialization_failure", 'data source "%s": the columns or triggers of a table differ from those '
      .. "of its first node, or have changed during this transaction", failure.source)
  end
  error(failure, 0)
end

---@return "changed"|"differs"|"lost"|nil cause a definition has changed, a node has its own, or a check was not there
local function diagnose(call, failure, suspects)
  if schema_check.check_lost(failure) then return "lost" end
  local session = call.session
  local accept = suspects.checks and schema_check.check_failed(failure)
    and schema_check.read_stamps(session.dispatcher, suspects.checks)
  if schema_check.has_changed(session, suspects) then return "changed" end
  if suspects.checks and key_check.has_changed(session, suspects.uses) then return "changed" end
  if failure.source and dynamic_nodes.find_all(call, suspects.uses) then return "changed" end
  return accept and accept() and "differs" or nil
end

local function try_again(call, failure, suspects)
  local session, has_replanned = call.session, false
  for _ = 1, MAX_RETRIES do
    if not suspects then break end
    local asked, cause = pcall(diagnose, call, failure, suspects)
    if not (asked and cause) or cause == "changed" and has_replanned then break end
    if cause == "changed" then
      has_replanned = true
      session.generation.schema_cache:forget()
      if session.block and session.block.schema_cache then session.block.schema_cache:forget() end
    end
    call = afresh(call)
    local ok, answer, routed = try(call, nil, cause == "differs")
    if ok then return answer, routed end
    failure, suspects = answer, routed
  end
  fail(namesakes.explain(call, failure))
end

---Gives a statement, or a stream's next fetch, its time from now.
---@param session moonshard.Session
function statement.start_clock(session)
  local dispatcher = session.dispatcher
  local seconds = dispatcher.settings.timeout or session.generation.rules.limits.statement_timeout / 1000
  dispatcher.alarm:set(seconds > 0 and seconds or nil)
end

---@param call moonshard.Execution
---@return moonshard.Cursor cursor
---@return moonshard.Execution routed
function statement.run(call)
  statement.start_clock(call.session)
  local ok, answer, routed = try(call)
  if ok then return answer, routed end
  return try_again(call, answer, routed)
end

return statement
