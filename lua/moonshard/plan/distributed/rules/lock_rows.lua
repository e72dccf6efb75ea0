-- Has FOR UPDATE and its kin lock only the rows that one server would, and in the same order.
-- Sent as it is, the query would lock up to LIMIT rows on every node, and on all nodes at once.
--
--   before:     SELECT * FROM job WHERE due ORDER BY at LIMIT 1 FOR UPDATE SKIP LOCKED
--   each node:  SELECT *, <the row's key> FROM job_0 WHERE due ORDER BY at LIMIT 17
--   then, for the first rows in the merged order, until one is locked:
--               SELECT * FROM job_1 WHERE (due) AND id = ANY ('{7}') ORDER BY at FOR UPDATE SKIP LOCKED
local all = require("moonshard.util.collections").all
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local inputs = require "moonshard.plan.distributed.inputs"
local items = require "moonshard.sql.items"
local layout = require "moonshard.sql.layout"
local query_properties = require "moonshard.sql.query_properties"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local lock_rows = { matches = { merge = true } }

local CLOCKS = word_set "clock_timestamp timeofday"
local RANDOM = word_set "random gen_random_uuid"
-- These name one version of a row, so an UPDATE changes them.
local VERSION = { "ctid", "xmin", "tableoid" }

-- The names that the query has for the primary key's columns, if their values can be sent back in an array.
local function primary_key_of(item)
  local name_of, names = {}, {}
  for _, column in ipairs(item.columns) do
    local type = column.definition and column.definition.type
    if type and not (type:find("^float") or type:find("^_")) then name_of[column.stored] = column.name end
  end
  local relation = item.relation
  for i, stored in ipairs(relation and (relation.stored_key or relation.primary_key) or {}) do
    if not name_of[stored] then return nil end
    names[i] = name_of[stored]
  end
  return names[1] and names, relation and (relation.stored_key or relation.primary_key)
end

local function is_key_share(clause)
  return clause.strength == "LCS_FORKEYSHARE"
end

---@return moonshard.RowLocks?
---@return string? obstacle
local function find_keys(query)
  local locks, obstacle = { keys = {} }, nil
  items.each(query.from, function(item)
    if item.join and item.node.alias then obstacle = "a join with an alias" end
    if item.kind == "subquery" and items.is_locked(query, item) then obstacle = "the rows of a subquery" end
    if item.kind ~= "table" or not items.is_locked(query, item) then return end
    if item.hidden then obstacle = "a table that shares its name with another" end
    local names, stored = primary_key_of(item)
    locks.by_version = locks.by_version or not names
    for i, name in ipairs(names or VERSION) do
      table.insert(locks.keys, { item = item, name = name, stored = names and stored and stored[i] or name })
    end
  end)
  -- FOR KEY SHARE lets others update a row that we hold, and its new version would be taken for another row.
  if locks.by_version and any(query.node.lockingClause, is_key_share) then
    obstacle = "FOR KEY SHARE on a table without a primary key"
  end
  return not obstacle and locks or nil, obstacle
end

-- The query runs twice for each row. That does no harm to `ORDER BY random()`, but would to `WHERE random() < 0.5`.
local function is_repeatable(query)
  local function calls_volatile(root, also_harmless)
    return root and query_properties.any_own(root, function(node)
      local name = node.routine and node.routine.volatile and (tree.builtin_name(node.funcname) or "")
      return name and not (CLOCKS[name] or also_harmless[name])
    end)
  end
  return not calls_volatile(query.node, RANDOM) and not calls_volatile(query.node.whereClause, {})
end

local function obstacle_in(statement, query)
  local clauses = layout.clauses(statement, query)
  if clauses.scattered or not clauses.select then return "a query that is not a plain SELECT" end
  if query.node.limitOption == "LIMIT_OPTION_WITH_TIES" then return "WITH TIES" end
  return not is_repeatable(query) and "a query that calls a volatile function" or nil
end

-- The rows must be those of the snapshot under which the statement's other steps read. For one table at the top of the
-- statement, exec/target_rows.lua sees to that.
local function shares_snapshot(statement, query)
  if query.parent then return true end
  local first = query.from[1]
  local is_one_table = first and first.kind == "table" and not query.from[2]
  return not is_one_table and any(statement.queries, function(each) return each.materialized end)
end

local function refuse(obstacle)
  errors.refuse("with LIMIT, FOR UPDATE and FOR SHARE over several nodes do not support %s: "
    .. "it would lock rows that are not returned", obstacle)
end

---@param context moonshard.Context
---@param node moonshard.LogicalMerge
function lock_rows.apply(context, node)
  local query, clauses = node.query, node.query.node.lockingClause
  local has_limit, properties = query.node.limitCount and not query.node.limitCount.isnull, query.properties
  for _, child in ipairs(has_limit and query.children or {}) do
    if not child.sublink and inputs.locks_rows(child) then refuse("a locking clause in FROM or WITH") end
  end
  if not clauses then return end
  node.waits_on_shards = all(clauses, function(clause) return clause.waitPolicy ~= "LockWaitSkip" end)
  if not (has_limit or node.order[1] or node.waits_on_shards and shares_snapshot(context.statement, query)) then
    return
  end
  -- PostgreSQL rejects these, and the shards will say so.
  if node.branches[2] or query.arms or query.node.distinctClause or properties.grouped or properties.windows[1] then
    return
  end
  local locks, obstacle = find_keys(query)
  obstacle = obstacle or obstacle_in(context.statement, query)
  if obstacle and has_limit then refuse(obstacle) end
  if obstacle or not (locks and locks.keys[1]) then return end
  locks.skips = all(clauses, function(clause) return clause.waitPolicy == "LockWaitSkip" end)
  locks.waits = any(clauses, function(clause) return clause.waitPolicy == "LockWaitBlock" end)
  node.locks, node.waits_on_shards = locks, nil
end

return lock_rows
