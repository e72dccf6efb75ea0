-- Turns a call into what must run: its units, and how their answers combine.
local PlanCache = require "moonshard.plan.plan_cache"
local candidate_nodes = require "moonshard.route.candidate_nodes"
local canonical = require "moonshard.key.canonical"
local copy_from = require "moonshard.route.copy_from"
local errors = require "moonshard.util.errors"
local executions = require "moonshard.route.execution"
local hints = require "moonshard.route.hints"
local keys = require "moonshard.route.keys"
local layout = require "moonshard.topology.layout"
local lists = require "moonshard.route.lists"
local literal_text = require "moonshard.route.literal_text"
local quick = require "moonshard.route.quick"
local render = require "moonshard.route.render"
local rows = require "moonshard.route.rows"
local shape = require "moonshard.ffi.shape"
local splice = require "moonshard.ffi.splice"
local targets = require "moonshard.route.targets"

local router = {}

---@class moonshard.Route
---@field tier "relay"|"concat"|"ordered"|"finish"|"gather"|"copies"|"lookup"|"ddl"|"session"|"script"
---@field reason string
---@field unknown_types? string of a preview: the sharding columns whose type was guessed
---@field units? moonshard.Unit[] left to the executor when the plan has operators
---@field finish? moonshard.Unit[] the SQL that a server runs over the units' rows
---@field step? moonshard.ExplainStep of a preview: the tree of operators
---@field is_point? boolean its keys name one node
---@field places? moonshard.Place[] of an INSERT
---@field holds_locks? boolean of DDL, set by the executor: earlier statements of its transaction may have taken locks
---@field shell_unit? moonshard.ShellUnit of DDL, set by the executor
---@field distributed? moonshard.DistributedPlan
---@field explains? moonshard.ExplainPlan the EXPLAIN around the statement
---@field plan moonshard.Plan
---@field call moonshard.Execution the call as the last decorator left it

local ONE_NODE = "one node holds all the rows"
local NOWHERE = {}

local function relayed(call, plan, unit)
  return { tier = "relay", reason = ONE_NODE, units = { unit }, plan = plan, call = call }
end

-- A table in no rule is read where the hint says. A physical table is written there too.
local function hinted_place(call, plan)
  if not (call.hint and call.hint.source and (plan.kind == "read" or plan.physical)) then return nil end
  local place = { alone = true, source = call.hint.source }
  for _, found in ipairs(plan.tables) do place[found.index] = found.table.implicit and found.table.nodes[1] or nil end
  return place
end

local function relay(call, plan, store)
  local needed = not (call.hint and call.hint.source) and (plan.sequence_source or plan.function_source)
  local place = targets.single(call, plan.tables, needed or store.rules.default_source, hinted_place(call, plan))
  if place and needed and place.source ~= needed then return nil end
  return place and relayed(call, plan, render.unit(plan.template, call, place))
end

-- A transaction's time is that of the first source to join it.
local function has_the_time(call, source)
  local first = call.clock_source and call.clock_source(call)
  return not first or first == source
end

local function needs_shared_time(call, list)
  for _, place in ipairs(call.is_live and list or NOWHERE) do
    if place.source ~= list[1].source or not has_the_time(call, place.source) then return true end
  end
  return false
end

local function refuse_one_source(call, what)
  if call.hint and call.hint.source then errors.refuse("a hint cannot confine %s to one data source", what) end
end

-- A statement that spans nodes is a tree of operators. The executor walks it, so only a preview lists its units here.
local function by_operators(call, plan, store, catalog_for)
  local distributed = store:variant(call, catalog_for, "distributed")
  local root = distributed.operator
  local route = { tier = root.tier, reason = root.reason, distributed = distributed, plan = plan, call = call }
  -- Refuses a table that the hints leave no node of, even one that the last step would read in place.
  for _, use in ipairs(call.hint and plan.uses or NOWHERE) do candidate_nodes.hinted(call, use.table) end
  if distributed.writes_copies then refuse_one_source(call, "a write to a broadcast table") end
  function call.route_substatement(part) return router.route(part, store, catalog_for) end
  if call.is_live then return route end
  route.units, route.finish, route.step = call.preview(call, distributed, store.rules.default_source)
  if route.tier == "concat" and not route.units[2] then route.tier, route.reason = "relay", ONE_NODE end
  return route
end

local BY_KIND = {}

function BY_KIND.empty(call, plan)
  return { tier = "relay", reason = "there is no statement", units = {}, plan = plan, call = call }
end

function BY_KIND.session(call, plan)
  return { tier = "session", reason = "it acts on the session", units = {}, plan = plan, call = call }
end

-- With a session, each statement is routed when its turn comes.
function BY_KIND.script(call, plan, store, catalog_for)
  local route = { tier = "script", reason = "the statements run in order", units = {}, plan = plan, call = call }
  for _, text in ipairs(call.is_live and {} or plan.texts) do
    local routed = router.route(executions.derive(call, text, call.request.params), store, catalog_for)
    local units = assert(routed.units)
    route.unknown_types = route.unknown_types or routed.plan.untyped
    table.move(units, 1, #units, #route.units + 1, route.units)
  end
  return route
end

function BY_KIND.explain(call, plan, store, catalog_for)
  local explained = executions.derive(call, plan.text, call.request.params, nil, call.types)
  local route = router.route(explained, store, catalog_for)
  if route.tier == "session" then errors.refuse("EXPLAIN cannot show set_config") end
  route.explains = plan
  return route
end

function BY_KIND.rewrite(call, plan, store, catalog_for)
  -- The first pass lists the views at all depths.
  if plan.views and call.check_views and not call.request.decorator then call.check_views(call, plan.views) end
  local unit = render.unit(plan.template, call, NOWHERE)
  local rewritten = executions.derive(call, unit.sql, unit.params, plan.next, unit.types)
  rewritten.lists_columns, rewritten.transforms = call.lists_columns or plan.lists_columns, call.transforms
  if plan.transforms[1] then
    -- The result comes back through the decorators in reverse.
    local outer = call.transforms or NOWHERE
    rewritten.transforms = table.move(plan.transforms, 1, #plan.transforms, 1, {})
    table.move(outer, 1, #outer, #plan.transforms + 1, rewritten.transforms)
  end
  return router.route(rewritten, store, catalog_for)
end

function BY_KIND.read(call, plan, store, catalog_for)
  return not plan.always_distributed and relay(call, plan, store) or by_operators(call, plan, store, catalog_for)
end

function BY_KIND.write(call, plan, store, catalog_for)
  if not plan.inner then return (BY_KIND.read(call, plan, store, catalog_for)) end
  local list = rows.places(call, plan.inner)
  local fits = list and not list[2] and not (plan.reads_clock and needs_shared_time(call, list))
  local place = list and fits and targets.single(call, plan.tables, store.rules.default_source, list[1])
  if not place then return by_operators(call, plan, store, catalog_for) end
  return (relayed(call, plan, render.unit(plan.template, call, place)))
end

function BY_KIND.insert(call, plan, store, catalog_for)
  local list = not plan.always_distributed and rows.places(call, plan)
  if not list or (list[2] and plan.shares_params) or (plan.reads_clock and needs_shared_time(call, list)) then
    return by_operators(call, plan, store, catalog_for)
  end
  local route = { tier = "relay", reason = ONE_NODE, units = render.units(plan.template, call, list), plan = plan }
  if list[2] then route.tier, route.reason = "concat", "each node takes its own rows" end
  route.call, route.places = call, list
  return route
end

BY_KIND.copy_from = copy_from.route

function BY_KIND.ddl(call, plan)
  refuse_one_source(call, "DDL")
  local units = render.units(plan.template, call, plan.places)
  return { tier = "ddl", reason = "it runs wherever the object lives", units = units, plan = plan, call = call }
end

---@param rules moonshard.Rules
---@param max_bytes integer
---@return moonshard.PlanCache
function router.new_store(rules, max_bytes)
  local reader = { share = lists.share, elements = keys.elements, count = keys.count, text = literal_text.value,
    cell_text = literal_text.cell }
  return PlanCache.new(rules, max_bytes, reader)
end

-- What a strategy makes of one key of a point: a data source or a physical table. `number` is the key's parameter.
local function target_of(call, where, number)
  local column, value = where.column, where.value
  local key, type_name
  if number then
    key, type_name = keys.parameter(call, number, value, column, value.cast)
  else
    shape.ensure(call.request.text)
    key, type_name = keys.cell(call, shape.state.slots[where.slot].first_cell + where.offset, value, column, value.cast)
  end
  local kind = type(key)
  if kind ~= "number" and kind ~= "string" and kind ~= "cdata" then return nil end
  ---@cast type_name string
  if where.stored and not canonical.fits(key, type_name, column.typmod) then return nil end
  return (where.strategy.attempt(key, type_name))
end

local function point_node(call, point, known)
  if point.rows and not (known and known.one_row) then
    shape.ensure(call.request.text)
    if shape.state.slots[point.rows].count ~= 1 then return nil end
  end
  local source = point.database and target_of(call, point.database, known and known.database)
  if point.database and not source then return nil end
  return quick.node_at(point, source, point.within and target_of(call, point.within, known and known.within))
end

local function point_sql(call, plan, node)
  local cut = plan.point.cut
  if cut then
    shape.ensure(call.request.text)
    local slots, name = shape.state.slots, render.table_name(node) .. cut.alias
    return (splice.replace(slots[cut.from_slot].stop + cut.from, slots[cut.to_slot].stop + cut.to, name))
  end
  local place = { source = node.source, alone = true }
  for _, found in ipairs(plan.tables) do
    if found.table.kind ~= "broadcast" then place[found.index] = found.table.nodes[node.index] end
  end
  -- With types, the parameters would be renumbered.
  if call.types then call = executions.derive(call, call.request.text, call.request.params) end
  return render.unit(plan.template, call, (assert(targets.fill(place, plan.tables)))).sql
end

-- A point that `quick` declined: its text is new, or a key has a cast or a sign, as in `WHERE id = $1::int`.
-- Whatever is unusual or wrong is left to `general`, which reports it.
local function any_point(call, store)
  local plan, known = store:find(call)
  local point = plan and plan.point
  if not point or call.whole and (call.types or point.skips_checks) or call.hint and call.hint.source
    or plan.commented and hints.may_be_in(call.request.text) then
    return nil, nil, plan
  end
  local node = point_node(call, point, known)
  if not node or node.absent or plan.reads_clock and not has_the_time(call, node.source) then return nil, nil, plan end
  local sql = known and known.sql[node]
  if not sql then
    sql = point_sql(call, plan, node)
    if known then store:keep_sql(known, node, sql) end
  end
  return node, sql, plan
end

-- Rows whose tables are known to exist need no question to the data sources.
local function route_dynamic(call, plan, store, catalog_for)
  if plan.kind == "insert" and not plan.always_distributed then
    local ok, route = pcall(BY_KIND.insert, call, plan, store, catalog_for)
    if ok and route.places then return route end
  end
  call.find_dynamic_nodes(call, plan.uses)
  return (BY_KIND[plan.kind](call, plan, store, catalog_for))
end

local function general(call, store, catalog_for, plan)
  plan = plan or store:plan(call, catalog_for)
  if plan.is_point_alone then plan = store:variant(call, catalog_for, "full") end
  if plan.commented and not call.request.decorator then hints.read_comments(call, store.rules) end
  if call.hint and call.hint.source and not store.rules.source_named[call.hint.source] then
    errors.refuse('the hint names "%s", which is not a data source', call.hint.source)
  end
  if plan.physical and not (call.hint and call.hint.source) then errors.refuse("%s", plan.physical) end
  if call.request.staging and plan.kind ~= "rewrite" then
    if plan.has_dynamic_nodes then call.find_dynamic_nodes(call, plan.uses) end
    return (by_operators(call, plan, store, catalog_for))
  end
  if plan.has_dynamic_nodes and call.find_dynamic_nodes then return (route_dynamic(call, plan, store, catalog_for)) end
  return (BY_KIND[plan.kind](call, plan, store, catalog_for))
end

-- These run on a cache miss. If LuaJIT followed one into them, it would give up compiling the caller, for hits too.
jit.off(any_point)
jit.off(general)

---The first half of `route`. It never plans, and reports no failure.
---@param request moonshard.Request
---@param store moonshard.PlanCache
---@param call? moonshard.Execution
---@return moonshard.DataNode? node if the statement is a point
---@return string? sql
---@return moonshard.Plan? plan if it is cached
function router.point(request, store, call)
  local node, sql, plan
  if not (request.decorator or request.types or request.hint) then
    node, sql, plan = quick.find(store, request.text, request.params)
  end
  if not plan or plan.reads_clock then node, sql, plan = any_point(call or executions.new(request), store) end
  return node, sql, plan
end

---@param call moonshard.Execution
---@param store moonshard.PlanCache
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@return moonshard.Route
function router.route(call, store, catalog_for)
  local node, sql, plan = router.point(call.request, store, call)
  if not node or call.request.staging then return (general(call, store, catalog_for, plan)) end
  local unit = { source = node.source, sql = sql, params = call.request.params, types = call.types,
    nodes = call.is_live and layout.alone(node) }
  return { tier = "relay", reason = ONE_NODE, units = { unit }, plan = plan, call = call, is_point = true }
end

local function with_doubt(reason, untyped)
  return ("%s, but the type of %s is unknown, so a run may choose other nodes: name a `schema` file in the rules")
    :format(reason, untyped)
end

---Like `route`, for a route that is only shown, from a catalog that may lack tables.
---@param call moonshard.Execution
---@param store moonshard.PlanCache
---@param catalog_for fun(call: moonshard.Execution): moonshard.Catalog
---@return moonshard.Route
function router.preview(call, store, catalog_for)
  local route = router.route(call, store, catalog_for)
  local untyped = route.unknown_types or route.plan.untyped
  if untyped then route.unknown_types, route.reason = untyped, with_doubt(route.reason, untyped) end
  return route
end

local RELAY = { tier = "relay", reason = ONE_NODE }
local PACKED = {
  __index = function(route, field)
    if field == "units" then return { { source = route[1], sql = route[2], params = route[3] } } end
    local untyped = rawget(route, 4)
    if field == "unknown_types" then return untyped end
    return field == "reason" and untyped and with_doubt(ONE_NODE, untyped) or RELAY[field]
  end,
}

---A point's route in one small table, with the public fields made when they are read.
---Under LuaJIT's collector, three tables would cost more than routing did.
---@param source string
---@param sql string?
---@param params any[]
---@param untyped? string as in the plan
---@return moonshard.Route
function router.packed(source, sql, params, untyped)
  return (setmetatable({ source, sql, params, untyped }, PACKED)) --[[@as moonshard.Route]]
end

return router
