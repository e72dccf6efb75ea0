-- Runs DDL: in one transaction where PostgreSQL allows that, and otherwise node by node.
local SchemaCache = require "moonshard.exec.catalog.schema_cache"
local add_column = require "moonshard.exec.add_column"
local analyze = require "moonshard.exec.analyze"
local attempt = require "moonshard.exec.locks.attempt"
local cursor = require "moonshard.pg.cursor"
local deferred_keys = require "moonshard.exec.unique.deferred"
local errors = require "moonshard.util.errors"
local fence = require "moonshard.exec.record.fence"
local key_dependencies = require "moonshard.exec.key_dependencies"
local lookup_upkeep = require "moonshard.exec.lookup_index.upkeep"
local namesakes = require "moonshard.exec.catalog.namesakes"
local new_keys = require "moonshard.exec.unique.new_keys"
local quote = require "moonshard.sql.quote"
local record_statements = require "moonshard.exec.record.statements"
local shells = require "moonshard.exec.catalog.shells"
local table_locks = require "moonshard.exec.locks.tables"
local widened_keys = require "moonshard.exec.widened_keys"

local ddl = {}

local function node_name(place)
  return place[1] and ("%s.%s"):format(place.source, place[1].table) or place.source
end

-- Outside a transaction, a setting would stay on whichever server PgBouncer lent, and the statement might get another.
local function check_poolers(dispatcher, units)
  for _, unit in ipairs(dispatcher.settings[1] and units or {}) do
    if dispatcher.pools:of(unit.source).source.pgbouncer then
      errors.refuse('data source "%s" is behind PgBouncer, where this statement cannot have the session\'s settings: '
        .. "run it in a session without any", unit.source)
    end
  end
end

local function node_by_node(dispatcher, units, places)
  check_poolers(dispatcher, units)
  local done, last = {}, nil
  for i, unit in ipairs(units) do
    local ok, answer = pcall(dispatcher.run_alone, dispatcher, unit)
    if not ok then
      if errors.is(answer) then
        answer.message = ("%s (it failed on %s, node %d of %d%s)"):format(answer.message, node_name(places[i]), i,
          #units, done[1] and "; it is done on " .. table.concat(done, ", ") or "")
      end
      error(answer, 0)
    end
    done[i], last = node_name(places[i]), answer
  end
  return last
end

local function create_function(dispatcher, units, checked_on)
  local function set_elsewhere(value)
    local others = {}
    for _, unit in ipairs(units) do
      local sql = "SET LOCAL check_function_bodies TO " .. value
      others[#others + 1] = unit.source ~= checked_on and { source = unit.source, sql = sql } or nil
    end
    dispatcher:run(others)
  end
  set_elsewhere "off"
  local answer = dispatcher:run(units, true)[1]
  set_elsewhere(quote.string(dispatcher.settings.value_of.check_function_bodies or "on"))
  return answer
end

local function on_all_nodes(route)
  local plan, dispatcher, shell_unit = route.plan, route.call.session.dispatcher, route.shell_unit
  return table_locks.with(dispatcher, plan.table_locks, route.holds_locks, function(milliseconds)
    if shell_unit then
      attempt.run(dispatcher, { shell_unit }, false, milliseconds)
      shells.note_change(dispatcher, shell_unit.source, shell_unit.can_prepare)
    end
    return attempt.run(dispatcher, route.units, plan.writes, milliseconds)[1]
  end)
end

local function goes_node_by_node(plan, dispatcher)
  if not plan.transactional then return true end
  if dispatcher.transaction then return false end
  if plan.analyze_command then return true end
  -- A read-only session may run ANALYZE t, but a commit on several sources would have to write its decision.
  local modes = dispatcher.settings.modes
  return plan.is_maintenance and modes ~= nil and modes.transaction_read_only == "on"
end

local function run_on_nodes(route)
  local plan, dispatcher = route.plan, route.call.session.dispatcher
  if goes_node_by_node(plan, dispatcher) then return node_by_node(dispatcher, route.units, plan.places) end
  if plan.analyze_command then return analyze.database(dispatcher, plan, route.units) end
  if plan.body_checked_on and route.units[2] then
    return dispatcher:atomically(create_function, dispatcher, route.units, plan.body_checked_on)
  end
  -- Outside a block, LOCK TABLE must reach a server as it is, to get its error.
  if (route.units[2] or route.shell_unit) and not plan.nowait and (plan.writes or dispatcher.transaction) then
    return dispatcher:atomically(on_all_nodes, route)
  end
  if dispatcher.settings.modes and plan.writes then
    return dispatcher:atomically(dispatcher.run, dispatcher, route.units, true)[1]
  end
  return dispatcher:run(route.units, plan.writes)[1]
end

local function change_tables(route)
  local plan, session = route.plan, route.call.session
  local answer = run_on_nodes(route)
  widened_keys.check(session.dispatcher, plan.widened_keys or {})
  add_column.renumber(route)
  fence.confirm_ddl(session.generation.records, session.dispatcher, plan, route.call.checked_at)
  return answer
end

-- A change of a table may have steps left before its commit, such as looking at the rows of all nodes.
-- REINDEX and CLUSTER have none, and no transaction can run them on a partitioned table.
local function apply(route)
  local plan, dispatcher = route.plan, route.call.session.dispatcher
  local is_change = plan.writes and plan.items[1] and not (plan.only_rebuilds or goes_node_by_node(plan, dispatcher))
  if is_change then return dispatcher:atomically(change_tables, route) end
  return run_on_nodes(route)
end

local function apply_and_check_keys(route)
  if route.plan.new_keys then return new_keys.around(route, apply) end
  return apply(route)
end

local function run(route)
  local session, plan = route.call.session, route.plan
  local dispatcher, rules = session.dispatcher, session.generation.rules
  for _, item in ipairs(plan.items) do deferred_keys.settle(dispatcher, rules, item.table) end
  route.holds_locks = dispatcher.transaction ~= nil and dispatcher.transaction.branches[1] ~= nil
  namesakes.check_drop(route.call)
  if plan.changed_objects then key_dependencies.check(dispatcher, rules, plan.changed_objects) end
  if plan.fillings then route.units = add_column.units(route) end
  -- Ahead of the statement's own transaction, which would keep a repaired shell locked while it waits for the nodes.
  route.shell_unit = plan.transactional and shells.before_ddl(route) or nil
  local answer = plan.changes_lookup_indexes and lookup_upkeep.run(route, apply_and_check_keys)
    or apply_and_check_keys(route)
  shells.after_ddl(route)
  return answer
end

---@param route moonshard.Route
---@return moonshard.Cursor
function ddl.run(route)
  local session, plan = route.call.session, route.plan --[[@as moonshard.DdlPlan]]
  local generation, open = session.generation, session.block
  if open and not plan.transactional then
    errors.raise("active_transaction", "this statement cannot run inside a transaction block")
  end
  session.dispatcher:unlock_streams()
  local guarded = record_statements.before_ddl(session, plan)
  local options = { guarded = guarded, leaves_session_state = plan.leaves_session_state or plan.changes_catalog }
  local ok, answer = session.dispatcher:try_with(options, run, route)
  if plan.changes_catalog and open then
    open.schema_cache = SchemaCache.new(generation.rules)
  elseif plan.changes_catalog then
    generation.schema_cache:forget()
  end
  if not ok then error(namesakes.explain(route.call, answer), 0) end
  if plan.changes_catalog and not open then record_statements.after_ddl(session, { plan.creates }) end
  answer = answer or cursor.empty("")
  answer.defines = true
  return answer
end

return ddl
