-- Says when a session's statements have their tables compared with the records.
local catalog = require "moonshard.catalog"
local default_marks = require "moonshard.exec.record.default_marks"
local errors = require "moonshard.util.errors"
local fence = require "moonshard.exec.record.fence"
local filter = require("moonshard.util.collections").filter
local introspect = require "moonshard.exec.catalog.introspect"
local namesakes = require "moonshard.exec.catalog.namesakes"
local notices = require "moonshard.exec.locks.notices"
local physical = require "moonshard.topology.physical"
local unlisted_copies = require "moonshard.exec.record.unlisted_copies"

local statements = {}

local NO_USES = {}

local function is_system(schema, name)
  return (schema or name):find "^pg_" ~= nil or schema == "information_schema"
end

local function schema_of(session, schema, relation)
  return schema or session.dispatcher.settings.scope and relation and relation.schema or nil
end

-- Records are read on another connection. There, a table that this transaction has dropped still exists and is
-- locked, so reading it would wait for ourselves.
local function is_exempt(session, logical, schema)
  local dropped = session.block and session.block.dropped
  return logical.implicit and is_system(schema, logical.name) or dropped and dropped[logical]
end

local function copies_refusal(session, schema, logical, relation)
  -- A later table, such as the one in CREATE TABLE t_202503 (LIKE t_202502), may well be on every source.
  if not logical.implicit or physical.owner(session.generation.rules, schema, logical.name) then return nil end
  return unlisted_copies.refusal(session.dispatcher, session.generation.rules, logical,
    schema_of(session, schema, relation))
end

-- The sources that have a user's cast or operator, if only some do. A table's definition is read from one source, and
-- so would not show a CREATE CAST that was run by hand on another.
local function lone_code_sources(guard, logical)
  local sources = filter(logical.sources, function(source)
    return guard.primaries[source] and guard.primaries[source].has_unnamed_code
  end)
  return sources[1] and #sources < #logical.sources and sources or nil
end

---Call when the planner first looks a table up.
---@param session moonshard.Session
---@param schema string|nil
---@param logical moonshard.Table
---@param relation moonshard.Relation|false|nil
---@return string? key of its approval
function statements.check_table(session, schema, logical, relation)
  if is_exempt(session, logical, schema) then return end
  namesakes.check_bare_name(session.generation.rules, schema, logical, relation)
  local guard = session.generation.records
  local ok, outcome = pcall(guard.check, guard, session.dispatcher, logical, schema_of(session, schema, relation))
  if ok then
    if relation then
      relation.record_key, relation.needs_hint = outcome, copies_refusal(session, schema, logical, relation)
      relation.unnamed_code_on = lone_code_sources(guard, logical)
    end
    return outcome
  end
  -- archive.t may just be a plain table that shares its name with a sharded one, which has a simpler way out.
  if schema and errors.is(outcome) and (outcome --[[@as moonshard.Error]]).sqlstate == errors.sqlstate.refused then
    namesakes.check(session, schema, logical.name)
  end
  error(outcome, 0)
end

---Call before a query or a write runs. Another host may have changed a record since the plan was made.
---@param route moonshard.Route
---@param now number
---@return moonshard.TableUse[]? guarded for the dispatcher's options
function statements.before(route, now)
  local session, uses = route.call.session --[[@as moonshard.Session]], route.plan.uses or NO_USES
  local needs_default = route.plan.sequence_source or route.plan.advisory_locks
  if not (uses[1] or needs_default or route.plan.stored_code and route.plan.stored_code[1]) then return end
  local guard, dispatcher = session.generation.records, session.dispatcher
  if needs_default then guard:review_default(dispatcher, now) end
  if route.units and route.units[1] and not route.distributed then
    for _, unit in ipairs(route.units) do guard:review(dispatcher, unit.source, now) end
  else
    for _, use in ipairs(uses) do
      for _, source in ipairs(use.table.sources) do guard:review(dispatcher, source, now) end
    end
  end
  if route.plan.uses_unknown_tables then guard:check_switched_tables(dispatcher, now) end
  fence.check(guard.watch, route.plan, now)
  guard:check_default(dispatcher)
  default_marks.check_plan(session, route.plan)
  -- `WHERE id = 7` cannot miss a row: its key has a node under our rules, and rules that move that key stop this host.
  if not route.is_point then guard:look_for_missed_rows(dispatcher, uses) end
  notices.give_way(route, guard.notices)
  guard:check_refusals(uses)
  return uses
end

-- Under a search_path that the session has set, only its own connection can tell which schema a bare name is in.
local function resolve(session, item)
  local rules = session.generation.rules
  if item.schema or not (session.dispatcher.settings.scope or rules:is_ruled_in_a_schema(item.name)) then return nil end
  return introspect.catalog(session.dispatcher, rules, catalog.new()):get(nil, item.name)
end

---Raises if a resharding stands in the way of DDL.
---@param route moonshard.Route
---@param now number
function statements.check_resharding(route, now)
  local session, plan = route.call.session --[[@as moonshard.Session]], route.plan --[[@as moonshard.DdlPlan]]
  local guard = session.generation.records
  guard:review_default(session.dispatcher, now)
  for _, place in ipairs(plan.places) do guard:review(session.dispatcher, place.source, now) end
  if plan.runs_code then guard:check_switched_tables(session.dispatcher, now) end
  fence.check_ddl(guard.watch, plan, route.call.request.text)
  guard:check_default(session.dispatcher)
  default_marks.check_plan(session, route.plan)
  route.call.checked_at = now
end

---@param session moonshard.Session
---@param plan moonshard.DdlPlan
---@return table[] guarded for the dispatcher's options
function statements.before_ddl(session, plan)
  local open, guarded = session.block, {}
  for _, item in ipairs(plan.items) do
    local relation = resolve(session, item)
    namesakes.check_bare_name(session.generation.rules, item.schema, item.table, relation)
    if relation ~= false and not plan.drops_tables then
      local key = statements.check_table(session, item.schema, item.table, relation)
      local refusal = key and copies_refusal(session, item.schema, item.table, relation)
      if refusal then errors.refuse("%s", refusal) end
      guarded[#guarded + 1] = { relation = { record_key = key } }
    elseif relation ~= false and not is_exempt(session, item.table, item.schema) then
      session.generation.records:check_drop(session.dispatcher, item.table, schema_of(session, item.schema, relation))
    end
    if open and plan.drops_tables then
      open.dropped = open.dropped or {}
      open.dropped[item.table] = true
    end
  end
  if open and plan.creates then
    open.created = open.created or {}
    table.insert(open.created, plan.creates)
  end
  return guarded
end

---Records the tables that a committed CREATE TABLE has made, so that they are guarded before they have rows.
---@param session moonshard.Session
---@param created? moonshard.DdlItem[]
function statements.after_ddl(session, created)
  session.generation.records:expire()
  for _, item in ipairs(created or {}) do
    -- The DDL is already committed. After a failure, the table's first use compares again, and reports the fault.
    if item.table.kind ~= "single" then
      errors.try(function() statements.check_table(session, item.schema, item.table, resolve(session, item)) end)
    end
  end
end

return statements
