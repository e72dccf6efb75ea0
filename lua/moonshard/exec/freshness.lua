-- Notices that someone else has changed a table since it was planned for.
-- A check goes ahead of the statement in its round trip, and fails if the table is no longer as the plan assumes.
local catalog = require "moonshard.catalog"
local errors = require "moonshard.errors"
local introspect = require "moonshard.exec.introspect"
local placement = require "moonshard.placement"
local queries = require "moonshard.exec.introspect_sql"
local quote = require "moonshard.sql.quote"
local reuse = require "moonshard.exec.reuse"

local freshness = {}

-- How long a plan that only routes by a table's keys may go unchecked.
local TRUSTED_SECONDS = 1
local IS_ROUTED = { sharded = true, child = true }
local MARK = "moonshard: changed table"
-- What a check or a statement says when a table, a column or a type has gone.
local MISSING = { ["42P01"] = true, ["42703"] = true, ["42704"] = true, ["3F000"] = true }

-- The WITH query is never run, but parsing it locks the table until the transaction ends.
local CHECK = "WITH held AS (SELECT FROM %s) SELECT WHERE (CASE WHEN %s THEN 'f' ELSE '" .. MARK
  .. "' END)::pg_catalog.bool"
-- pg_attribute is read in the transaction's snapshot, which may be older than the table. Its row type never is.
local NAMES_NOW = " AND ARRAY(SELECT pg_catalog.json_object_keys(pg_catalog.row_to_json(t.*)) "
  .. "FROM (SELECT (NULL::%s).*) t) = ARRAY[%s]::pg_catalog.text[]"

local CONDITIONS = {}

function CONDITIONS.keys(use, name)
  local tests = { "true" }
  for _, key in ipairs(placement.of(use.table).columns) do
    local declared = use.relation.declared_types[key]
    tests[#tests + 1] = declared and ("pg_catalog.pg_typeof((NULL::%s).%s)::pg_catalog.text = %s"):format(
      name, quote.name(key), quote.string(declared))
  end
  return table.concat(tests, " AND ")
end

function CONDITIONS.columns(use, name)
  local oid = quote.string(name) .. "::pg_catalog.regclass"
  return queries.stamp:format(oid) .. " = " .. quote.string(use.relation.stamp)
end

function CONDITIONS.columns_in_snapshot(use, name)
  local names = {}
  for i, column in ipairs(use.relation.columns) do names[i] = quote.string(column.name) end
  return CONDITIONS.columns(use, name) .. NAMES_NOW:format(name, table.concat(names, ", "))
end

local function check_sql(use, node, depth)
  local relation = use.relation
  relation.checks = relation.checks or { keys = {}, columns = {}, columns_in_snapshot = {} }
  local made = relation.checks[depth]
  if not made[node] then
    local name = quote.name(relation.schema) .. "." .. quote.name(node.table)
    made[node] = CHECK:format(name, CONDITIONS[depth](use, name))
  end
  return made[node]
end

---The tables that one statement must check, once on each source where it uses them.
---@class moonshard.Checks
---@field [integer] moonshard.TableUse
---@field depth string a key of CONDITIONS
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
      reuse.queue_own(link, connection, check_sql(self[i], node, self.depth))
      self.sent[key], queued = true, queued + 1
    end
  end
  return queued
end

local function depth_of(route)
  local wide = route.wide
  local only_relays = not wide or route.tier == "concat" and wide.operator and not wide.probe
  if route.plan.by_position or route.call.lists_columns or not only_relays then return "columns" end
  return route.plan.kind == "insert" and "keys" or nil
end

---@param route moonshard.Route
---@param now number
---@param session moonshard.Session
---@return moonshard.Checks?
function freshness.checks_for(route, now, session)
  local uses, needed, checks = route.plan.uses, depth_of(route), nil
  local verified = session.block and session.block.verified
  for i = 1, uses and #uses or 0 do
    local relation, depth = uses[i].relation, needed or "columns"
    local is_due = (needed or now - relation.checked_at >= TRUSTED_SECONDS)
      and (route.wide or IS_ROUTED[uses[i].table.kind])
    if is_due and not (verified and (verified[relation] == "columns" or verified[relation] == depth)) then
      checks = checks or setmetatable({ depth = depth, sent = {} }, Checks)
      checks[#checks + 1] = uses[i]
    end
  end
  if checks and checks.depth == "columns" and verified and session.link.transaction:keeps_snapshot() then
    checks.depth = "columns_in_snapshot"
  end
  return checks
end

---@param checks moonshard.Checks of a statement that succeeded
---@param now number
---@param verified? table<moonshard.Relation, string>
function freshness.passed(checks, now, verified)
  local depth = checks.depth == "keys" and "keys" or "columns"
  for _, use in ipairs(checks) do
    if depth == "columns" then use.relation.checked_at = now end
    if verified then verified[use.relation] = depth end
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
