-- Runs the steps of a read that spans nodes, inputs first.
local catalog = require "moonshard.catalog"
local cursor = require "moonshard.pg.cursor"
local explain = require "moonshard.route.explain"
local finish = require "moonshard.exec.merge.finish"
local limit = require "moonshard.route.limit"
local lossless = require "moonshard.exec.lossless"
local merge = require "moonshard.exec.merge.ordered"
local render = require "moonshard.route.render"
local result = require "moonshard.pg.result"
local sorting = require "moonshard.exec.merge.sorting"
local spools = require "moonshard.exec.spool"
local targets = require "moonshard.route.targets"

local operators = {}

local FIRST_USER_OID = catalog.FIRST_USER_OID

local run

local function collect(call, rows, origin, label, memo)
  local session = call.session
  return spools.collect(rows, {
    dispatcher = session.dispatcher,
    limits = session.generation.rules.limits,
    spent = call.spent,
    label = label,
    origin = origin,
    collations = call.distributed.collations,
    domains = call.distributed.domains,
    memo = memo,
  })
end

local function fetch(call, input)
  if not call.state[input] then
    call.fetching = call.fetching + 1
    local rows, origin = run(call, input.operator, true)
    local fetched = collect(call, rows, origin, input.label, input.memo)
    call.state[input], call.fetching = { spool = fetched, source = origin.source }, call.fetching - 1
  end
  return call.state[input]
end

---Fetches the rows that a template needs before it can be written.
---@param call moonshard.Execution
---@param template moonshard.Template
function operators.supply(call, template)
  explain.each_input(template, function(input)
    local fetched = fetch(call, input)
    fetched.pieces = fetched.spool:select(input.names)
  end)
end

local function any_source(call)
  return call.distributed.function_source or call.session.generation.rules.default_source
end

local function evaluate(call, template)
  operators.supply(call, template)
  local unit = render.unit(template, call, { source = call.source or any_source(call) })
  local text = result.raw(call.session.dispatcher:run({ unit })[1]).rows[1][1]
  return type(text) == "string" and text or nil
end

local function merged(operator, cursors)
  if operator.tier == "concat" then return cursor.concat(cursors) end
  if operator.tier ~= "ordered" then return nil end
  local visible, keys = #cursors[1].columns - operator.hidden, {}
  for i, key in ipairs(operator.order) do
    local column = sorting.position(key, visible)
    keys[i] = { column = column, descending = key.descending, nulls_first = key.nulls_first, bytewise = key.bytewise }
  end
  return merge.ordered(cursors, keys)
end

local function run_rows(call, operator, streams)
  local dispatcher, plan = call.session.dispatcher, operator.scatter
  local list = targets.scattered(call, plan)
  call.source = call.source or list[1].source
  local cut = operator.page and limit.settle(call, operator.page, evaluate)
  operators.supply(call, plan.template)
  local units = render.units(plan.template, call, list)
  local is_final = operator == call.distributed.operator
  local is_sorted_here = operator.tier == "finish" or (operator.tier == "ordered" and not streams)
  local reprints = dispatcher.settings.inexact and (is_sorted_here or not is_final)
  local cursors = reprints and lossless.run(dispatcher, units, call.session.generation.rules.limits.rows)
    or (streams or operator.tier == "finish") and dispatcher:stream(units) or dispatcher:run(units)
  local rows = not (reprints and is_final) and merged(operator, cursors) or nil
  if not rows then
    operator.memo = operator.memo or {}
    local all = collect(call, cursor.concat(cursors), units[1], plan.driver.table.name, operator.memo)
    rows = sorting.run(dispatcher, units[1].source, operator, all, cut, reprints and is_final)
    if reprints then rows.exact_text = not is_final end
    return rows, units[1]
  end
  if cut then rows = cursor.slice(rows, cut.offset, cut.limit) end
  if operator.hidden > 0 then rows = cursor.project(rows, #rows.columns - operator.hidden) end
  return rows, units[1]
end

local function run_final(call, operator)
  local list, fetched, unit = {}, {}, nil
  explain.each_input(operator.template, function(input)
    local found = fetch(call, input)
    fetched[#fetched + 1] = found
    list[#fetched] = setmetatable({ spool = found.spool }, { __index = input })
  end)
  local source = operator.source or call.distributed.function_source or (fetched[1] and fetched[1].source)
  local place = { source = source or call.source or any_source(call) }
  local function write(pieces)
    for i, found in ipairs(fetched) do
      found.pieces = pieces[i]
    end
    return render.unit(operator.template, call, place)
  end
  local dispatcher, options = call.session.dispatcher, { source = place.source }
  if dispatcher.settings.inexact and operator ~= call.distributed.operator then
    options.exact_rows = call.session.generation.rules.limits.rows
  end
  local rows = finish.run(dispatcher, list, write, options)
  -- Whoever holds these rows in turn may probe their SQL, which must not need temporary tables by then.
  if operator ~= call.distributed.operator then
    operators.supply(call, operator.template)
    unit = render.unit(operator.template, call, place)
  end
  return rows, unit
end

---@param call moonshard.Execution
---@param operator moonshard.Operator
---@param streams? boolean
---@return moonshard.Cursor rows
---@return moonshard.Unit? origin SQL that gives the same columns; only for an input
function run(call, operator, streams)
  if operator.kind == "final" then return run_final(call, operator) end
  return run_rows(call, operator, streams)
end

local function parameter_types(call, distributed)
  if not distributed.types then
    local list = distributed.operator and distributed.operator.scatter
      and targets.scattered(call, distributed.operator.scatter)
    call.keeps_order = true
    local place = distributed.probe_place or { source = list and list[1].source or any_source(call) }
    local unit = render.unit(distributed.probe, call, place)
    local _, oids = call.session.dispatcher:describe(unit.source, unit.sql)
    local types = {}
    for new, old in ipairs(unit.order) do
      types[old] = oids[new] < FIRST_USER_OID and old <= #call.request.params and oids[new] or nil
    end
    distributed.types = types
  end
  return distributed.types
end

---Readies a call for the steps of a plan.
---@param call moonshard.Execution
---@param distributed moonshard.Plan
function operators.begin(call, distributed)
  call.distributed, call.spent, call.fetching = distributed, {}, 0
  if distributed.probe then call.types = call.types or parameter_types(call, distributed) end
end

operators.run = run

return operators
