-- Routes and runs one call, and gives its answer as a cursor. It starts again if a table has changed under its plan.
local block = require "moonshard.exec.session.block"
local clock = require "moonshard.exec.session.clock"
local control = require "moonshard.exec.session.control"
local copies = require "moonshard.exec.copies"
local cursor = require "moonshard.exec.cursor"
local ddl = require "moonshard.exec.ddl"
local errors = require "moonshard.errors"
local explain = require "moonshard.exec.explain"
local freshness = require "moonshard.exec.catalog.freshness"
local hidden_triggers = require "moonshard.exec.catalog.hidden_triggers"
local introspect = require "moonshard.exec.catalog.introspect"
local key_check = require "moonshard.exec.encryption.key_check"
local later_tables = require "moonshard.exec.catalog.later_tables"
local lazy = require "moonshard.exec.merge.lazy"
local newer_syntax = require "moonshard.exec.newer_syntax"
local namesakes = require "moonshard.exec.catalog.namesakes"
local operators = require "moonshard.exec.merge.operators"
local parse = require "moonshard.ffi.parse"
local record_statements = require "moonshard.exec.record.statements"
local replicas = require "moonshard.exec.replicas"
local router = require "moonshard.route.router"
local script = require "moonshard.exec.session.script"
local stored_code = require "moonshard.exec.catalog.stored_code"
local transform = require "moonshard.exec.transform"
local writes = require "moonshard.exec.write"

local statement = {}

local NO_USES = {}
-- Each step of a statement may meet another node whose defaults or functions are its own.
local MAX_RETRIES = 8

local function knowledge_of(session)
  local all = session.block and session.block.knowledge or session.engine.knowledge
  local scope = session.link.settings.scope
  return scope and all:within(scope) or all
end

local function live_catalog(call)
  local session = call.session
  session.planned = true
  local live = introspect.catalog(session.link, session.engine.rules, call.knowledge.catalog, call.looked_up)
  ---@cast live moonshard.LiveCatalog
  function live.on_load(...) record_statements.check_table(session, ...) end
  live.code = stored_code.reader(session.link, call.knowledge.catalog, call.code_source)
  return live
end

local function route_call(call)
  call.clock, call.knowledge = clock.shared_time, knowledge_of(call.session)
  call.hint, call.find_later = call.hint or call.session.hints, later_tables.find_all
  call.session.planned = false
  return (router.route(call, call.knowledge.plans, live_catalog))
end

local function read(route)
  local call, link = route.call, route.call.session.link
  if route.wide then
    operators.begin(call, route.wide)
    return (operators.run(call, route.wide.operator, call.streams))
  end
  if copies.can_serve(route.plan) and not (call.hint and call.hint.source) then
    return copies.read(link, route, call.streams and link.stream or link.run)
  end
  return (call.streams and link:stream(route.units) or link:run(route.units, route.plan.may_write))[1]
end

local run_nested

local function execute(route)
  local plan, call = route.plan, route.call
  local link = call.session.link
  if route.explains then return explain.run(route, route.explains) end
  if plan.kind ~= "read" then return writes.run(route, run_nested) end
  -- A write inside the loop would wait for ever for the stream's row locks, and a loop that is left undoes writes.
  if plan.locks or plan.may_write then call.streams = nil end
  if plan.may_write and route.wide then return link:atomically(read, route) end
  return (read(route))
end

function run_nested(call)
  local route = route_call(call)
  return execute(route), route.call
end

local function execute_once(route)
  local link = route.call.session.link
  if link.transaction or not link.settings.modes then return (execute(route)) end
  route.call.streams = nil
  return link:atomically(execute, route)
end

local function execute_in_own_modes(route)
  if route.wide and route.wide.hazards then return lazy.run(route, execute_once, live_catalog) end
  return (execute_once(route))
end

---@return moonshard.Suspects
local function suspects_of(route, checks)
  local plan = route.plan
  return { uses = plan.uses, functions = plan.functions, known = route.call.knowledge.catalog, checks = checks }
end

-- In a block, a check runs under a savepoint, so that its failure need not end the transaction.
local function execute_checked(route, checks, now)
  local session = route.call.session
  local link, open = session.link, session.block
  local depth = open and block.savepoint(session)
  link.checks = checks
  local ok, answer = pcall(execute_in_own_modes, route)
  link.checks = nil
  if ok then
    if depth then block.release(session, depth) end
    -- Another connection would not see the block's own DDL.
    if checks and open and not open.knowledge then hidden_triggers.check(link, checks) end
    if checks then freshness.passed(checks, now, open and open.verified) end
    return true, answer
  end
  local is_suspect = freshness.may_explain(answer)
  if depth and is_suspect then
    is_suspect = pcall(block.rollback_to, session, depth, true)
    if is_suspect then block.release(session, depth) end
  end
  return false, answer, is_suspect and suspects_of(route, checks)
end

-- A read has only the assertion of its keys' types, with no savepoint. In a block, its failure is final.
local function execute_unchecked(route)
  local ok, answer = pcall(execute_in_own_modes, route)
  if ok or not freshness.may_explain(answer) then return ok, answer end
  if not route.call.session.block then return false, answer, answer.source and suspects_of(route) end
  freshness.distrust(route.plan.uses)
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
  session.link.may_linger = plan.may_linger or plan.changes_catalog
  if kind == "ddl" then return true, (ddl.run(route)) end
  session.link.epoch = not (plan.may_linger or route.explains) and route.call.knowledge.epoch or nil
  session.link.plan = plan
  local checks = freshness.checks_for(route, now, session.block and session.block.verified,
    session.link.members ~= nil)
  if checks then checks.of_keys = key_checks end
  if checks and freshness.is_outdated(session, route) then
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
  local link, members = route.call.session.link, { pool_of = {}, avoided = avoided }
  link.members = members
  local ran, ok, answer, suspects = pcall(run_route, route, now, key_checks)
  link.members = nil
  if not ran then ok, answer = false, ok end
  return ok, answer, suspects, not ok and replicas.after_failure(members, answer) or nil
end

local function afresh(call)
  return { text = call.text, params = call.params, session = call.session, streams = call.streams }
end

-- The statement is planned again, by the code of the source where that differed.
local function with_new_code(call, changed, source)
  if call.code_source then
    errors.refuse('the code of %s "%s" differs between the data sources: make it the same on all', changed.kind,
      changed.name)
  end
  local session, again = call.session, afresh(call)
  session.engine.knowledge:forget()
  if session.block and session.block.knowledge then session.block.knowledge:forget() end
  again.code_source = source
  return again
end

-- In a failed transaction only a syntax error comes before the refusal.
local function check_failed_block(call)
  local first = parse.statement(call.text)[1]
  if first and not first.stmt.TransactionStmt then call.session.link.transaction:check_usable() end
end

local function routing_suspects(call, failure)
  if not freshness.may_explain(failure) or failure.source then return nil end
  local plan = call.knowledge.plans:find(call)
  local uses = plan and plan.uses or call.looked_up.uses or NO_USES
  return { uses = uses, functions = failure.functions, known = call.knowledge.catalog }
end

---@return boolean ok
---@return any answer or failure
---@return any routed or suspects
local function try(call, avoided)
  local session = call.session
  local engine, link = session.engine, session.link
  local now = engine.pools.host.now()
  engine.knowledge:expire(now)
  if session.block and link.transaction.failed then check_failed_block(call) end
  link.may_linger, link.epoch, link.plan, link.guarded, call.looked_up = nil, nil, nil, nil, {}
  local routed, route = pcall(route_call, call)
  if not routed then return false, newer_syntax.explain(call, route), routing_suspects(call, route) end
  if route.tier == "script" then return true, script.run(call, route.plan.texts, statement.run) end
  local changed, source = stored_code.find_change(link, route, now, call.code_differs)
  if changed then return try(with_new_code(call, changed, source), avoided) end
  engine.meter:routed(route.tier, session.planned)
  record_statements.before(route, now)
  local key_checks = key_check.before(route)
  local may_use_replicas = link.pools.replica_sets and avoided ~= "all" and replicas.may_serve(route)
  local run = may_use_replicas and run_on_replicas or run_route
  local ok, answer, suspects, to_avoid = run(route, now, key_checks, avoided)
  link.guarded = nil
  if to_avoid then return try(afresh(call), to_avoid) end
  if ok and route.plan.defines then key_check.after_definition(route) end
  local transforms = ok and not route.explains and route.call.transforms
  if transforms then answer = transform.cursor(answer, transforms) end
  return ok, answer, ok and route.call or suspects
end

local function fail(failure)
  if freshness.check_failed(failure) then
    errors.raise("serialization_failure", 'data source "%s": the columns or triggers of a table differ from those '
      .. "of its first node, or have changed during this transaction", failure.source)
  end
  error(failure, 0)
end

---@return "changed"|"differs"|"lost"|nil cause a definition has changed, a node has its own, or a check was not there
local function diagnose(call, failure, suspects)
  if freshness.check_lost(failure) then return "lost" end
  local session = call.session
  local accept = suspects.checks and freshness.check_failed(failure)
    and freshness.read_stamps(session.link, suspects.checks)
  if freshness.has_changed(session, suspects) then return "changed" end
  if suspects.checks and key_check.has_changed(session, suspects.uses) then return "changed" end
  if failure.source and later_tables.find_all(call, suspects.uses) then return "changed" end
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
      session.engine.knowledge:forget()
      if session.block and session.block.knowledge then session.block.knowledge:forget() end
    end
    call = afresh(call)
    call.code_differs = cause == "differs"
    local ok, answer, routed = try(call)
    if ok then return answer, routed end
    failure, suspects = answer, routed
  end
  fail(namesakes.explain(call, failure))
end

---Gives a statement, or a stream's next fetch, its time from now.
---@param session moonshard.Session
function statement.start_clock(session)
  local link = session.link
  local seconds = link.settings.timeout or session.engine.rules.limits.statement_timeout / 1000
  link.alarm:set(seconds > 0 and seconds or nil)
end

---@param call moonshard.Call
---@return moonshard.Cursor cursor
---@return moonshard.Call routed
function statement.run(call)
  statement.start_clock(call.session)
  local ok, answer, routed = try(call)
  if ok then return answer, routed end
  return try_again(call, answer, routed)
end

return statement
