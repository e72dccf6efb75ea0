-- Notices that someone else has changed a table or a function since it was planned for.
-- A check goes ahead of the statement in its round trip, and fails if a definition is no longer as the plan assumes.
local bit = require "bit"
local catalog = require "moonshard.catalog"
local check_sql = require "moonshard.exec.catalog.check_sql"
local errors = require "moonshard.util.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local key_types = require "moonshard.exec.catalog.key_types"
local result = require "moonshard.pg.result"
local reuse = require "moonshard.exec.reuse"
local trust = require "moonshard.exec.trust"

local schema_check = {}

local PARTS, NONE = check_sql.parts, {}
local NO_SUCH_STATEMENT, NO_SUCH_COLUMN = "26000", "42703"
-- What a check or a statement says when a table, a column, a type or a function has gone.
local MISSING = { ["42P01"] = true, ["42703"] = true, ["42704"] = true, ["3F000"] = true, ["42883"] = true }

---What one statement must check, once on each source that it uses.
---@class moonshard.Checks
---@field [integer] moonshard.TableUse
---@field parts integer[] of each of those tables
---@field plan moonshard.Plan
---@field known moonshard.Catalog
---@field of_keys? table<moonshard.Relation, table<string, moonshard.Check>> of encrypted tables, by source
---@field on_replicas? boolean
---@field sent table<string, { source: string, check: moonshard.Check }>
local Checks = {}
Checks.__index = Checks

---The definitions whose change could explain a failure.
---@class moonshard.Suspects
---@field uses moonshard.TableUse[]
---@field functions? table<string, true>
---@field known moonshard.Catalog
---@field checks? moonshard.Checks

local function node_of(logical, nodes)
  for i = 1, table.maxn(nodes) do
    local node = nodes[i]
    if node and logical.nodes[node.index] == node then return node end
  end
end

-- By plan and source. A cached plan is never written to.
local function_checks = setmetatable({}, { __mode = "k" })

local function function_check(self, source)
  local made = function_checks[self.plan] or {}
  made[source] = made[source] or check_sql.of_code(self.plan, self.known, source)
  function_checks[self.plan] = made
  return made[source]
end

---@param unit moonshard.SourceSql
---@param connection moonshard.Connection
---@param dispatcher moonshard.Dispatcher
---@return integer queued
function Checks:queue(unit, connection, dispatcher)
  local queued, source = 0, unit.source
  -- Number 0 is the check of the functions.
  for i = self.plan.functions and 0 or 1, unit.nodes and #self or -1 do
    local node, key = i > 0 and node_of(self[i].table, unit.nodes), source .. "\0" .. i
    if (node or i == 0) and not self.sent[key] then
      local check = node and check_sql.of_table(self[i], node, self.parts[i]) or function_check(self, source)
      reuse.queue_lock(dispatcher, connection, check)
      reuse.queue_table_check(dispatcher, connection, check)
      self.sent[key], queued = { source = source, check = check }, queued + 1
      -- It follows the table's check, whose lock keeps the table as it is.
      local of_key = node and self.of_keys and (self.of_keys[self[i].relation] or NONE)[source]
      if of_key then
        reuse.queue_check(dispatcher, connection, of_key.sql)
        queued = queued + 1
      end
    end
  end
  return queued
end

-- How much of its columns a plan relies on. A write of several steps casts values to types such as varchar(10), a
-- merge needs every column's type, and a statement that is only routed needs those of the keys.
local function columns_needed(route)
  local distributed = route.distributed
  if distributed and route.plan.kind ~= "read" then return PARTS.MODIFIERS end
  local lists_columns = route.plan.by_position or route.call.lists_columns
  if lists_columns or distributed and (route.tier ~= "concat" or distributed.probe) then return PARTS.COLUMNS end
  return (route.plan.kind ~= "read" or route.call.streams) and PARTS.KEYS or 0
end

-- An INSERT into one known node gives its keys, so their defaults do not matter. A point UPDATE or DELETE relies on
-- no default at all.
local function defaults_needed(route)
  if route.places or route.distributed then return PARTS.DEFAULTS + PARTS.KEY_DEFAULTS end
  return route.plan.point and route.plan.kind == "write" and 0 or PARTS.DEFAULTS
end

local function parts_needed(route, use, is_due)
  local plan, relation, parts = route.plan, use.relation, 0
  if route.distributed or use.table.kind == "sharded" then
    parts = is_due and PARTS.MODIFIERS or columns_needed(route)
    if parts == 0 and not key_types.can_assert(use) then parts = PARTS.KEYS end
  end
  if plan.kind ~= "read" and (not plan.written or plan.written[relation]) then
    parts = parts + PARTS.TRIGGERS + (use.table.kind == "single" and 0 or defaults_needed(route))
  end
  return relation.kind == "v" and parts + PARTS.VIEW or parts
end

local function new_checks(route, on_replicas)
  return setmetatable({
    parts = {}, sent = {}, on_replicas = on_replicas, plan = route.plan, known = route.call.schema_cache.catalog,
  }, Checks)
end

-- The parts that a transaction has checked on all the sources where a statement may use a table.
local function parts_verified(route, use, parts_on)
  if not parts_on then return 0 end
  local parts = -1
  if route.units and not route.distributed then
    for _, unit in ipairs(route.units) do parts = bit.band(parts, parts_on[unit.source] or 0) end
  else
    for _, source in ipairs(use.table.sources) do parts = bit.band(parts, parts_on[source] or 0) end
  end
  return parts
end

---@param route moonshard.Route
---@param now number
---@param verified? table<moonshard.Relation, table<string, integer>> the parts that the transaction has locked
---@param on_replicas? boolean a replica may lag, so a check that passes there counts only for reads on replicas
---@return moonshard.Checks?
function schema_check.checks_for(route, now, verified, on_replicas)
  -- No lock keeps a function as it is, so every statement of a transaction checks it.
  local checks = route.plan.functions and new_checks(route, on_replicas)
  for _, use in ipairs(route.plan.uses or NONE) do
    local relation = use.relation
    local checked_at = on_replicas and relation.replica_checked_at or relation.checked_at
    local parts = parts_needed(route, use, not trust.holds(checked_at, now))
    if bit.band(parts, bit.bnot(parts_verified(route, use, verified and verified[relation]))) ~= 0 then
      checks = checks or new_checks(route, on_replicas)
      checks[#checks + 1] = use
      checks.parts[#checks] = parts
    end
  end
  return checks
end

---@param plan moonshard.Plan of a point on one table
---@return integer parts those that a call must check while the table's last full check is trusted
function schema_check.parts_of_point(plan)
  return parts_needed({ plan = plan, call = NONE }, plan.uses[1], false)
end

---@param plan moonshard.Plan of a read that one node answers
---@param now number
---@return boolean trusted it needs no check but the assertion of its keys' types
function schema_check.is_trusted(plan, now)
  local uses = plan.uses
  if plan.functions or not (uses and uses[1]) then return false end
  -- Most plans have one table, and a loop would end the caller's trace.
  if not uses[2] then return trust.is_usable(uses[1].relation.checked_at, now) and key_types.can_assert(uses[1]) end
  for _, use in ipairs(uses) do
    local is_due = use.table.kind == "sharded" and not trust.is_usable(use.relation.checked_at, now)
    if is_due or not key_types.can_assert(use) then return false end
  end
  return true
end

---Notes that a transaction has checked parts of a table on a source. Its lock keeps them as they are.
---@param verified table<moonshard.Relation, table<string, integer>>
---@param relation moonshard.Relation
---@param source string
---@param parts integer
function schema_check.note_verified(verified, relation, source, parts)
  local parts_on = verified[relation] or {}
  verified[relation], parts_on[source] = parts_on, bit.bor(parts, parts_on[source] or 0)
end

---@param checks moonshard.Checks of a statement that succeeded
---@param now number
---@param verified? table<moonshard.Relation, table<string, integer>>
function schema_check.passed(checks, now, verified)
  for i, use in ipairs(checks) do
    local parts = checks.parts[i]
    if bit.band(parts, PARTS.MODIFIERS) == PARTS.MODIFIERS then
      use.relation[checks.on_replicas and "replica_checked_at" or "checked_at"] = now
    end
    for _, source in ipairs(verified and use.table.sources or NONE) do
      if verified and checks.sent[source .. "\0" .. i] then
        schema_check.note_verified(verified, use.relation, source, parts)
      end
    end
  end
end

---Has the next statement on these tables check them in full.
---@param uses moonshard.TableUse[]?
function schema_check.distrust(uses)
  for _, use in ipairs(uses or NONE) do use.relation.checked_at, use.relation.replica_checked_at = -math.huge, nil end
end

---@param failure any
---@return boolean
function schema_check.check_failed(failure)
  if not (errors.is(failure) and failure.source) then return false end
  return failure.message:find(check_sql.MARK, 1, true) ~= nil or key_types.has_failed(failure)
    or failure.sqlstate == NO_SUCH_COLUMN and failure.message:find(check_sql.ROW .. ".", 1, true) ~= nil
end

---@param failure any
---@return boolean lost the server lacks a check that was prepared, as behind a pooler; the next try prepares it again
function schema_check.check_lost(failure)
  return errors.is(failure) and failure.can_retry == true and failure.sqlstate == NO_SUCH_STATEMENT
end

---@param failure any
---@return boolean suspect a changed definition could be its cause
function schema_check.may_explain(failure)
  if not errors.is(failure) then return false end
  local sqlstate = failure.sqlstate
  if failure.source then
    return MISSING[sqlstate] or schema_check.check_failed(failure) or schema_check.check_lost(failure)
  end
  return sqlstate:find "^2[23]" ~= nil or sqlstate:find "^42" ~= nil or sqlstate == errors.sqlstate.refused
end

---Reads tables and functions again.
---@param session moonshard.Session
---@param suspects moonshard.Suspects
---@return boolean changed
function schema_check.has_changed(session, suspects)
  local store = catalog.new()
  -- So that only the functions that are asked for are read.
  store.has_routines = true
  local live = introspect.catalog(session.dispatcher, session.generation.rules, store)
  for _, use in ipairs(suspects.uses) do
    local new = live:get(use.schema, use.relation.name)
    if not new or new.text ~= use.relation.text then return true end
  end
  for name in pairs(suspects.functions or NONE) do
    if (live:routine(name) or NONE).stamp ~= (suspects.known:routine(name) or NONE).stamp then return true end
  end
  return false
end

---After a failed check, asks each node for its own defaults and function bodies, which may differ from the first's.
---Call the result once `has_changed` has then found the first node unchanged.
---@param dispatcher moonshard.Dispatcher
---@param checks moonshard.Checks
---@return fun(): boolean accept makes the checks expect those, and tells whether that changed any
function schema_check.read_stamps(dispatcher, checks)
  local asked, units = {}, {}
  for _, sent in pairs(checks.sent) do
    if sent.check.stamp then
      table.insert(asked, sent.check)
      table.insert(units, { source = sent.source, sql = "SELECT " .. sent.check.stamp })
    end
  end
  local answers = units[1] and dispatcher:run(units)
  return function()
    local differs = false
    for i, check in ipairs(asked) do
      local before = check.sql
      check.expect(result.first_column(answers[i])[1])
      if check.sql ~= before then
        differs = true
        if check.relation then check.relation.nodes_differ = true end
      end
    end
    return differs
  end
end

---The engine evaluates the first node's defaults. Halfway through a migration that is run node by node, other nodes
---have other defaults, and their checks say nothing about the first one's. So such a table is read again.
---@param session moonshard.Session
---@param route moonshard.Route
---@return boolean
function schema_check.is_outdated(session, route)
  for _, use in ipairs(route.distributed and route.plan.kind ~= "read" and route.plan.uses or NONE) do
    if use.relation.nodes_differ and schema_check.has_changed(session, { uses = { use }, known = catalog.new() }) then
      return true
    end
  end
  return false
end

return schema_check
