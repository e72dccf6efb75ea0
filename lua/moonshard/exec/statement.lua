-- Runs one routed statement and gives its answer as a cursor.
local clock = require "moonshard.exec.clock"
local cursor = require "moonshard.exec.cursor"
local introspect = require "moonshard.exec.introspect"
local operators = require "moonshard.exec.operators"
local router = require "moonshard.route.router"
local writes = require "moonshard.exec.writes"

local statement = {}

local function run_ddl(route, session)
  local plan, link = route.plan, session.link
  link:unlock_streams()
  local ok, answer = pcall(function()
    if plan.transactional then return link:run(route.units, plan.writes)[1] end
    local last
    for _, unit in ipairs(route.units) do
      last = link:run({ unit }, false)[1]
    end
    return last
  end)
  if plan.changes_catalog then session.engine.knowledge:forget() end
  if not ok then error(answer, 0) end
  return answer or cursor.empty("")
end

local function live_catalog(call)
  local session = call.session
  return introspect.catalog(session.link, session.engine.rules, session.engine.knowledge.catalog)
end

---@param call moonshard.Call
---@return moonshard.Cursor cursor
---@return moonshard.Call routed
function statement.run(call)
  local session = call.session --[[@as moonshard.Session]]
  call.clock = clock.shared_time
  local route = router.route(call, session.engine.knowledge.plans, live_catalog)
  if route.tier == "ddl" then return run_ddl(route, session), route.call end
  if route.plan.kind == "write" or route.plan.kind == "insert" then return writes.run(route, statement.run), route.call end
  -- A write inside the loop would wait for ever for the stream's row locks.
  if route.plan.locks then call.streams = nil end
  if route.wide then
    operators.begin(route.call, route.wide)
    return (operators.run(route.call, route.wide.operator, call.streams)), route.call
  end
  if not route.units[1] then return cursor.empty(""), route.call end
  return (call.streams and session.link:stream(route.units) or session.link:run(route.units))[1], route.call
end

return statement
