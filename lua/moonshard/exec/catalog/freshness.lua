-- Notices that someone else has changed a table since it was planned for.
-- A check goes ahead of the statement in its round trip, and fails if the table is no longer as the plan assumes.
local catalog = require "moonshard.catalog"
local errors = require "moonshard.errors"
local introspect = require "moonshard.exec.catalog.introspect"
local placement = require "moonshard.placement"
local queries = require "moonshard.exec.catalog.introspect_sql"
local quote = require "moonshard.sql.quote"
local reuse = require "moonshard.exec.reuse"

local freshness = {}

-- How long a table may go without the deepest check.
local TRUSTED_SECONDS = 1
local MARK = "moonshard: changed table"
-- What a check or a statement says when a table, a column or a type has gone.
local MISSING = { ["42P01"] = true, ["42703"] = true, ["42704"] = true, ["3F000"] = true }

-- The WITH query is never run, but parsing it locks the table until the transaction ends.
local CHECK = "WITH held AS (SELECT FROM %s) SELECT FROM (SELECT (NULL::%s).*) t "
  .. "WHERE (CASE WHEN %s THEN 'f' ELSE '" .. MARK .. "' END)::pg_catalog.bool"
local COLLATABLE = { text = true, varchar = true, bpchar = true }

-- Each depth implies those before it. The first two look only at the row type: they scan nothing, and no snapshot
-- hides a change from them.
local KEYS, COLUMNS, MODIFIERS = 1, 2, 3
local CONDITIONS = {}

local function joined(expressions, expected)
  return ([[pg_catalog.array_to_string(ARRAY[%s]::pg_catalog.text[], ',') = %s COLLATE pg_catalog."C"]]):format(
    table.concat(expressions, ", "), quote.string(table.concat(expected, ",")))
end

local function types_are(relation, names)
  local found, expected = {}, {}
  for _, name in ipairs(names) do
    local column, value = relation.column_named[name], "t." .. quote.name(name)
    if column then
      table.insert(found, ("pg_catalog.pg_typeof(%s)"):format(value))
      table.insert(expected, relation.declared_types[name])
    end
    if column and COLLATABLE[column.type] then
      -- The cast keeps the collation. Without it, a new type that has none would fail the check with another error.
      table.insert(found, ("pg_catalog.pg_collation_for(%s::pg_catalog.text)"):format(value))
      table.insert(expected, column.collation or '"default"')
    end
  end
  return joined(found, expected)
end

CONDITIONS[KEYS] = function(use)
  return types_are(use.relation, placement.of(use.table).columns)
end

CONDITIONS[COLUMNS] = function(use)
  local names = {}
  for i, column in ipairs(use.relation.columns) do names[i] = column.name end
  return types_are(use.relation, names)
    .. " AND pg_catalog.row_to_json(t.*)::pg_catalog.text = " .. quote.string(use.relation.null_row)
end

CONDITIONS[MODIFIERS] = function(use, name)
  local stamp = queries.stamp:format(quote.string(name) .. "::pg_catalog.regclass")
  -- A table that is newer than the transaction's snapshot shows no columns there, and is judged by its row type.
  return ("%s AND %s IN (%s, '{}')"):format(CONDITIONS[COLUMNS](use), stamp, quote.string(use.relation.stamp))
end

local function check_sql(use, node, depth)
  local relation = use.relation
  relation.checks = relation.checks or { {}, {}, {} }
  local made = relation.checks[depth]
  if not made[node] then
    local name = quote.name(relation.schema) .. "." .. quote.name(node.table)
    made[node] = CHECK:format(name, name, CONDITIONS[depth](use, name))
  end
  return made[node]
end

---The tables that one statement must check, once on each source where it uses them.
---@class moonshard.Checks
---@field [integer] moonshard.TableUse
---@field depths integer[]
---@field on_replicas? boolean
---@field sent table<string, true>
local Checks = {}
Checks.__index = Checks

local function node_of(logical, nodes)
  for i = 1, table.maxn(nodes) do
    local node = nodes[i]
    if node and logical.nodes[node.index] == node then return node end
  end
end

---@param unit moonshard.Request
---@param connection moonshard.Connection
---@param link moonshard.Link
---@return integer queued
function Checks:queue(unit, connection, link)
  local queued = 0
  for i = 1, unit.nodes and #self or 0 do
    local node, key = node_of(self[i].table, unit.nodes), unit.source .. "\0" .. i
    if node and not self.sent[key] then
      reuse.queue_own(link, connection, check_sql(self[i], node, self.depths[i]))
      self.sent[key], queued = true, queued + 1
    end
  end
  return queued
end

-- A write of several steps casts values to their columns' types. Points and appended reads only route.
local function depth_of(route)
  local wide = route.wide
  if wide and not wide.operator then return MODIFIERS end
  local lists_columns = route.plan.by_position or route.call.lists_columns
  if lists_columns or wide and (route.tier ~= "concat" or wide.probe) then return COLUMNS end
  return route.plan.kind == "insert" and KEYS or 0
end

---@param route moonshard.Route
---@param now number
---@param verified? table<moonshard.Relation, integer> how deeply the transaction has checked, and so locked, each table
---@param on_replicas? boolean a replica may lag, so its word counts only for other reads there
---@return moonshard.Checks?
function freshness.checks_for(route, now, verified, on_replicas)
  local uses, needed, checks = route.plan.uses, depth_of(route), nil
  for i = 1, uses and #uses or 0 do
    local relation = uses[i].relation
    local checked_at = on_replicas and relation.replica_checked_at or relation.checked_at
    local depth = now - checked_at >= TRUSTED_SECONDS and MODIFIERS or needed
    if depth > (verified and verified[relation] or 0) and (route.wide or uses[i].table.kind == "sharded") then
      checks = checks or setmetatable({ depths = {}, sent = {}, on_replicas = on_replicas }, Checks)
      checks[#checks + 1] = uses[i]
      checks.depths[#checks] = depth
    end
  end
  return checks
end

---@param plan moonshard.Plan of a read that one node answers
---@param now number
---@return boolean trusted it needs no check
function freshness.is_trusted(plan, now)
  local uses = plan.uses
  if plan.by_position or not (uses and uses[1]) then return false end
  -- Most plans have one table, and a loop would end the caller's trace.
  if not uses[2] then return now - uses[1].relation.checked_at < TRUSTED_SECONDS end
  for _, use in ipairs(uses) do
    if use.table.kind == "sharded" and now - use.relation.checked_at >= TRUSTED_SECONDS then return false end
  end
  return true
end

---@param checks moonshard.Checks of a statement that succeeded
---@param now number
---@param verified? table<moonshard.Relation, integer>
function freshness.passed(checks, now, verified)
  for i, use in ipairs(checks) do
    if checks.depths[i] == MODIFIERS then
      use.relation[checks.on_replicas and "replica_checked_at" or "checked_at"] = now
    end
    if verified then verified[use.relation] = checks.depths[i] end
  end
end

---@param failure any
---@return boolean
function freshness.check_failed(failure)
  return errors.is(failure) and failure.source ~= nil and failure.message:find(MARK, 1, true) ~= nil
end

---@param failure any
---@return boolean suspect a changed table could be its cause
function freshness.may_explain(failure)
  if not errors.is(failure) then return false end
  local sqlstate = failure.sqlstate
  if failure.source then return MISSING[sqlstate] or freshness.check_failed(failure) end
  return sqlstate:find "^2[23]" ~= nil or sqlstate:find "^42" ~= nil or sqlstate == errors.sqlstate.refused
end

---Reads tables again.
---@param session moonshard.Session
---@param uses moonshard.TableUse[]
---@return boolean changed
function freshness.has_changed(session, uses)
  local live = introspect.catalog(session.link, session.engine.rules, catalog.new())
  for _, use in ipairs(uses) do
    local new = live:get(use.schema, use.relation.name)
    if not new or new.text ~= use.relation.text then return true end
  end
  return false
end

return freshness
