-- Answers EXPLAIN. A statement of one unit gets that server's own output. Any other gets its tree of operators, with
-- the servers' plans under the operators that send SQL.
--
-- A server gives either a query's rows or its EXPLAIN ANALYZE, and the operators need the rows. So ANALYZE asks the
-- servers for their estimated plans, and then runs the statement once in the ordinary way, measuring the operators.
local collections = require "moonshard.util.collections"
local cursor = require "moonshard.pg.cursor"
local errors = require "moonshard.util.errors"
local operators = require "moonshard.exec.operators"
local profile = require "moonshard.exec.explain.profile"
local report = require "moonshard.exec.explain.report"
local result = require "moonshard.pg.result"

local explain = {}

local NONE = {}

---@return moonshard.ExplainStep
local function steps_of(route)
  local call = route.call
  if not route.distributed then
    -- The router has placed the rows of an INSERT itself, so no operator stands for it.
    return { operator = { kind = "insert", inputs = NONE }, label = "Insert", units = route.units, inputs = NONE }
  end
  -- Explaining supplies holes, which a run must not find supplied. Generated keys stay, so both see the same nodes.
  local state = call.state
  call.state, call.is_explained = collections.copy(state), true
  operators.begin(call, route.distributed)
  local step = operators.explain(call, route.distributed.operator, call.session.generation.rules.default_source)
  call.state, call.is_explained = state, nil
  return step
end

-- The unit of a tree that does nothing but send it. Running a write's unit alone would skip the checks around it.
local function only_unit(step, must_be_root)
  if step.finish or step.inputs[2] or step.operator.kind == "spool" then return nil end
  if not step.inputs[1] then return step.units and not step.units[2] and step.units[1] or nil end
  return not (step.units or must_be_root) and only_unit(step.inputs[1]) or nil
end

-- SQL that holds spooled rows cannot be planned before they are there. Nor is it afterwards: a server's plan would
-- print the rows, and they may be values that a mask hides.
local function add_plannable(units, step, seen)
  if seen[step] then return units end
  seen[step] = true
  local has_rows = false
  for _, input in ipairs(step.inputs) do
    has_rows = has_rows or input.operator.kind == "spool"
    add_plannable(units, input, seen)
  end
  for _, unit in ipairs(not has_rows and step.units or NONE) do units[#units + 1] = unit end
  return units
end

local function prefixed(prefix, unit)
  return setmetatable({ sql = prefix .. unit.sql }, { __index = unit })
end

---@return table<moonshard.Unit, string[]> plans
---@return moonshard.ResultColumn[] columns
local function server_plans(session, step, plan)
  local units, asked, plans = add_plannable({}, step, {}), {}, {}
  for i, unit in ipairs(units) do asked[i] = prefixed(plan.estimate_prefix, unit) end
  -- An empty query has PostgreSQL check the options as they were typed, and name the result's column.
  local source = units[1] and units[1].source or session.generation.rules.default_source
  asked[#asked + 1] = { source = source, sql = plan.prefix .. "SELECT" }
  local answers = session.dispatcher:run(asked)
  for i, unit in ipairs(units) do plans[unit] = result.first_column(answers[i]) end
  return plans, answers[#answers].columns
end

local function analyze(route, step, execute, findings)
  local call = route.call
  local measuring = profile.new(call.session.generation.pools.host.now)
  local function run() return { execute(route) } end
  local start = measuring.now()
  call.profile = measuring
  local rows = (route.distributed and run() or measuring:run(run, step.operator, call))[1]
  local ok, failure = pcall(function() repeat until not rows:next() end)
  rows:close()
  if not ok then error(failure, 0) end
  findings.measures, findings.timing = measuring.measures, route.explains.timing
  findings.seconds = route.explains.summary and measuring.now() - start or nil
end

local function answer(route, execute, writes)
  local plan, session, step = route.explains, route.call.session, steps_of(route)
  local unit = only_unit(step, writes and route.plan.kind ~= "read")
  if unit then return session.dispatcher:run({ prefixed(plan.prefix, unit) }, writes)[1] end
  if plan.format == "xml" or plan.format == "yaml" then
    errors.refuse("a plan that spans nodes can be shown only as FORMAT TEXT or FORMAT JSON")
  end
  local plans, columns = server_plans(session, step, plan)
  local findings, rows = { plans = plans }, {}
  if plan.analyze then analyze(route, step, execute, findings) end
  for i, line in ipairs((plan.format == "json" and report.json or report.text)(step, findings)) do
    rows[i] = { line }
  end
  return cursor.of(columns, rows, #rows, "EXPLAIN")
end

---@param route moonshard.Route of the statement inside the EXPLAIN
---@param execute fun(route: moonshard.Route): moonshard.Cursor runs it as if there were no EXPLAIN
---@return moonshard.Cursor
function explain.run(route, execute)
  local writes = route.explains.analyze and (route.plan.kind ~= "read" or route.plan.may_write)
  local is_alone = not route.distributed and not route.units[2]
  if not writes or is_alone then return answer(route, execute, writes) end
  -- One transaction, so that no table can change between the checks that go with the EXPLAINs and the write.
  return route.call.session.dispatcher:atomically(answer, route, execute, writes)
end

return explain
