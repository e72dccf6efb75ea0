-- Turns a call into what must run: its units, and how their answers combine.
local Store = require "moonshard.plan.store"
local errors = require "moonshard.errors"
local keys = require "moonshard.route.keys"
local lists = require "moonshard.route.lists"
local outline = require "moonshard.route.outline"
local places = require "moonshard.route.places"
local point = require "moonshard.route.point"
local render = require "moonshard.route.render"
local rows = require "moonshard.route.rows"

local router = {}

---@class moonshard.Route
---@field tier "relay"|"concat"|"ordered"|"finish"|"gather"|"copies"|"ddl"
---@field reason string
---@field units? moonshard.Unit[] left to the executor when there are several steps
---@field finish? moonshard.Unit[] the SQL that a server runs over the units' rows
---@field wide? moonshard.Plan the steps
---@field plan moonshard.Plan
---@field call moonshard.Call the call as the last decorator left it

local ONE_NODE = "one node holds all the rows"
local NOWHERE = {}

local function relayed(call, plan, unit)
  return { tier = "relay", reason = ONE_NODE, units = { unit }, plan = plan, call = call }
end

local function relay(call, plan, store)
  local place = places.single(call, plan.tables, store.rules.default_source)
  return place and relayed(call, plan, render.unit(plan.template, call, place))
end

local function relay_point(call, plan, store, exact)
  local node = not call.types and point.node(call, plan.point, exact)
  if not node then return nil end
  local sql = exact and exact.sql[node.index]
  if not sql then
    sql = point.sql(call, plan, node)
    if exact then store:keep_sql(exact, node, sql) end
  end
  return (relayed(call, plan, { source = node.source, sql = sql, params = call.params }))
end

local function spread_over(list, template, call, plan, reason)
  local units = render.units(template, call, list)
  if not units[2] then return { tier = "relay", reason = ONE_NODE, units = units, plan = plan, call = call } end
  return { tier = "concat", reason = reason, units = units, plan = plan, call = call }
end

local BY_KIND = {}

function BY_KIND.empty(call, plan)
  return { tier = "relay", reason = "there is no statement", units = {}, plan = plan, call = call }
end

function BY_KIND.script()
  errors.refuse("several statements in one string are not supported")
end

function BY_KIND.rewrite(call, plan, store, catalog_for)
  local unit = render.unit(plan.template, call, NOWHERE)
  local rewritten = { text = unit.sql, params = unit.params, session = call.session, decorator = plan.next }
  rewritten.streams, rewritten.clock = call.streams, call.clock
  return router.route(rewritten, store, catalog_for)
end

function BY_KIND.read(call, plan, store, catalog_for)
  local route = relay(call, plan, store)
  if route then return route end
  local wide = store:wide_plan(call, catalog_for)
  local operator = wide.operator
  route = { tier = operator.tier, reason = operator.reason, wide = wide, plan = plan, call = call }
  if not call.session then
    local shown = outline.of(call, operator, store.rules.default_source)
    route.units, route.finish = shown.units, shown.finish
    if operator.tier == "concat" and not route.units[2] then route.tier, route.reason = "relay", ONE_NODE end
  end
  return route
end

function BY_KIND.write(call, plan, store)
  if plan.copies then
    local units = render.units(plan.template, call, places.copies(plan.copies, plan.tables))
    return { tier = "copies", reason = "every copy gets the same write", units = units, plan = plan, call = call }
  end
  local route = relay(call, plan, store)
  if route then return route end
  if not plan.scatter then errors.refuse("this write needs rows from other nodes than those that it changes") end
  return spread_over(places.scattered(call, plan.scatter), plan.template, call, plan, "each node changes its own rows")
end

function BY_KIND.insert(call, plan)
  return spread_over(rows.places(call, plan), plan.template, call, plan, "each node takes its own rows")
end

function BY_KIND.ddl(call, plan)
  local units = render.units(plan.template, call, plan.places)
  return { tier = "ddl", reason = "it runs wherever the object lives", units = units, plan = plan, call = call }
end

---@param rules moonshard.Rules
---@param max_bytes integer
---@return moonshard.PlanStore
function router.new_store(rules, max_bytes)
  return Store.new(rules, max_bytes, { share = lists.share, elements = keys.elements })
end

---@param call moonshard.Call
---@param store moonshard.PlanStore
---@param catalog_for fun(call: moonshard.Call): moonshard.Catalog
---@return moonshard.Route
function router.route(call, store, catalog_for)
  local plan, exact = store:find(call)
  local route = plan and plan.point and relay_point(call, plan, store, exact)
  if route then return route end
  plan = plan or store:plan(call, catalog_for)
  return (BY_KIND[plan.kind](call, plan, store, catalog_for))
end

return router
