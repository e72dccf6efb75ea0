-- Finds a statement's result columns and parameter types without running it, and before it has values.
-- The decorators rewrite it first. The default source then analyses it against the shell tables, which fail only when
-- they are read. If that source cannot, one that has a node of every table is asked.
local FIRST_USER_OID = require("moonshard.catalog").FIRST_USER_OID
local Statement = require "moonshard.sql.statement"
local block = require "moonshard.session.block"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local explain = require "moonshard.plan.explain"
local hints = require "moonshard.route.hints"
local null = require "moonshard.util.null"
local physical_text = require "moonshard.plan.physical_text"
local planner = require "moonshard.plan.planner"
local planning = require "moonshard.session.planning"
local render = require "moonshard.route.render"
local resolve = require "moonshard.sql.resolve"
local session_plans = require "moonshard.plan.session"
local shape = require "moonshard.ffi.shape"
local switchover = require "moonshard.session.switchover"
local transform = require "moonshard.exec.transform"
local tree = require "moonshard.sql.tree"
local type_oids = require "moonshard.exec.type_oids"
local wire = require "moonshard.ffi.wire"

local describe = {}

---@class moonshard.Description
---@field columns? moonshard.ResultColumn[] nil if the statement gives no rows
---@field types integer[] of all its parameters
---@field plan? moonshard.Plan of a query or a write

local TEXT, TEXT_ARRAY, JSON, XML, UNKNOWN = 25, 1009, 114, 142, 705
local NOWHERE = {}
local ENDS_FAILURE = { commit = true, rollback = true, rollback_to = true }
-- The default source lacks a schema, a table, a function or a type.
local IS_MISSING = { ["3F000"] = true, ["42P01"] = true, ["42883"] = true, ["42704"] = true }

local function new_call(session, text, types)
  shape.ensure(text)
  local params = {}
  for i = 1, shape.state.max_param do params[i] = null end
  local call = executions.new({ text = text, params = params, vars = session.vars, hint = session.hints }, session)
  call.types, call.looked_up, call.is_described, call.keeps_order = types, {}, true, true
  planning.begin(call)
  return call
end

-- A rewrite may renumber parameters, add some and drop some. `numbers` has each one's number in the user's statement.
local function follow(numbers, unit)
  if not unit.order then return numbers end
  local followed = {}
  for new, old in ipairs(unit.order) do followed[new] = numbers[old] end
  return followed
end

local function decorate(call)
  local numbers, transforms, has_views = {}, {}, false
  for i = 1, #call.request.params do numbers[i] = i end
  local plan = call.schema_cache.plans:plan(call, planning.live_catalog)
  if plan.commented then hints.read_comments(call, call.session.generation.rules) end
  while plan.kind == "rewrite" do
    ---@cast plan moonshard.RewritePlan
    local unit = render.unit(assert(plan.template), call, NOWHERE)
    for i, step in ipairs(plan.transforms) do table.insert(transforms, i, step) end
    numbers, has_views = follow(numbers, unit), has_views or plan.views ~= nil
    call = executions.derive(call, unit.sql, unit.params, plan.next)
    call.types, call.is_described, call.keeps_order = unit.types, true, true
    plan = call.schema_cache.plans:plan(call, planning.live_catalog)
  end
  return call, plan, numbers, transforms, has_views
end

-- A failure leaves a transaction block usable.
local function try_on(session, source, sql, types)
  local depth = session.block and block.savepoint(session)
  local ok, answer = errors.try(session.dispatcher.describe_all, session.dispatcher,
    { { source = source, sql = sql, types = types } })
  if depth and not ok and not pcall(block.rollback_to, session, depth, true) then error(answer, 0) end
  if depth then block.release(session, depth) end
  return ok, ok and answer[1] or answer
end

local function on_nodes(call)
  local statement, rules = assert(Statement.parse(call.request.text)), call.session.generation.rules
  local catalog = planning.live_catalog(call)
  resolve.statement(statement, statement.root, rules, catalog)
  local template, place = physical_text.of(statement, rules, catalog)
  if not (template and place) then return nil end
  local unit = render.unit(template, call, place)
  for number, oid in pairs(unit.types or NOWHERE) do
    if oid >= FIRST_USER_OID then unit.types[number] = nil end
  end
  return unit
end

local function analyse(call, plan, numbers)
  local session = call.session --[[@as moonshard.Session]]
  local source = plan.physical and call.hint and call.hint.source or session.generation.rules.default_source
  if plan.uses and plan.uses[1] then planning.live_catalog(call):make_shells() end
  local ok, answer = try_on(session, source, call.request.text, call.types)
  if ok then return answer, source, numbers, source == session.generation.rules.default_source end
  local unit = (IS_MISSING[answer.sqlstate] or answer.sqlstate:find "^08") and on_nodes(call)
  if not unit then error(answer, 0) end
  ok, answer = try_on(session, unit.source, unit.sql, unit.types)
  if not ok then error(answer, 0) end
  return answer, unit.source, follow(numbers, unit)
end

local function has_rows(statement)
  return statement.root.tag == "SelectStmt" or statement.root.returningList ~= nil
end

---@return moonshard.Description
local function of_query(session, statement, declared)
  local first = new_call(session, statement.text, declared)
  local call, plan, numbers, transforms, has_views = decorate(first)
  if plan.physical and not (call.hint and call.hint.source) then errors.refuse("%s", plan.physical) end
  local reply, source, numbered, is_of_shells = analyse(call, plan, numbers)
  local types = {}
  -- A decorator may replace a parameter by a value of its own. It reads that as text, or in `= ANY ($1)` as an array.
  for i = 1, #first.request.params do types[i] = TEXT end
  tree.walk(statement.root, function(node)
    local list = (node.kind == "AEXPR_OP_ANY" or node.kind == "AEXPR_OP_ALL") and node.rexpr
    while list and list.tag == "TypeCast" do list = list.arg end
    if list and list.tag == "ParamRef" then types[list.number] = TEXT_ARRAY end
  end)
  for i, oid in ipairs(reply.param_types) do
    if numbered[i] then types[numbered[i]] = type_oids.translate(session, source, oid) end
  end
  local columns = transform.cursor(cursor.of(reply.columns, {}), transforms).columns
  local shown = has_rows(statement) and type_oids.columns(session, columns) or nil
  -- PostgreSQL names a view as the origin of its columns, but an inlined one is gone from the text.
  for i, origin in ipairs(shown and is_of_shells and not has_views and wire.origins(reply.columns) or NOWHERE) do
    local column = assert(shown)[i]
    -- A decrypted or masked column is not the stored one.
    if columns[i] == reply.columns[i] then
      shown[i] = { name = column.name, type = column.type, typmod = column.typmod, origin = origin }
    end
  end
  return { columns = shown, types = types, plan = plan }
end

local function as_typed(session, text, declared)
  local columns, types = session.dispatcher:describe(session.generation.rules.default_source, text, declared)
  return { columns = type_oids.columns(session, columns), types = types }
end

local BY_ACTION = {}

function BY_ACTION.show(session, _, text, declared)
  return as_typed(session, text, declared)
end

BY_ACTION.set_config = BY_ACTION.show

function BY_ACTION.explain(session, plan, _, declared)
  local oid = plan.format == "json" and JSON or plan.format == "xml" and XML or TEXT
  return { columns = { { name = "QUERY PLAN", type = oid, typmod = -1 } },
    types = describe.statement(session, plan.text, declared).types }
end

function BY_ACTION.declare(session, plan, _, declared)
  return { types = describe.statement(session, plan.text, declared).types }
end

function BY_ACTION.fetch(session, plan)
  local portal = not plan.moves and session.portals[plan.name]
  return { columns = portal and portal.columns and type_oids.columns(session, portal.columns) or nil, types = {} }
end

function BY_ACTION.execute(session, plan)
  local prepared = session.prepared[plan.name]
  return { columns = prepared and prepared.columns, types = {} }
end

local function by_kind(session, text, declared)
  shape.ensure(text)
  if shape.state.statements > 1 then planner.script(text, 1) end
  local statement = Statement.parse(text)
  local plan = statement and (statement.root.tag == "ExplainStmt" and explain.plan(statement, statement.root)
    or session_plans.plan(statement)) --[[@as moonshard.SessionPlan?]]
  if statement and session.block and not (plan and ENDS_FAILURE[plan.action]) then
    session.dispatcher.transaction:check_usable()
  end
  local describer = plan and BY_ACTION[plan.action or plan.kind]
  if describer then return describer(session, plan, text, declared) end
  if statement and resolve.is_query(statement.root) and not statement.root.intoClause then
    return of_query(session, statement, declared)
  end
  local fills_table = statement and statement.has_params
    and (statement.root.tag == "CreateTableAsStmt" or statement.root.intoClause)
  return { types = fills_table and as_typed(session, text, declared).types or {} }
end

---Types have the OIDs of the default source.
---@param session moonshard.Session
---@param text string
---@param given? table<integer, integer> the declared types; a parameter with none has nil or 0
---@return moonshard.Description
function describe.statement(session, text, given)
  local declared = {}
  for number, oid in pairs(given or NOWHERE) do declared[number] = oid ~= 0 and oid ~= UNKNOWN and oid or nil end
  switchover.follow(session)
  session.generation.schema_cache:expire(session.generation.pools.host.now())
  local found = by_kind(session, text, next(declared) and declared or nil)
  for i = 1, math.max(#found.types, table.maxn(given or NOWHERE)) do
    found.types[i] = declared[i] or found.types[i]
      or errors.raise("indeterminate_type", "could not determine data type of parameter $%d", i)
  end
  return found
end

return describe
