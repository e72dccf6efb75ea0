-- Finds what a statement has to do with lookup indexes: whether one can route it, and whether it may change one.
local any = require("moonshard.util.collections").any
local canonical = require "moonshard.key.canonical"
local columns = require "moonshard.sql.columns"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local placement = require "moonshard.topology.placement"
local query_properties = require "moonshard.sql.query_properties"

local lookup_indexes = {}

---`SELECT ... FROM account WHERE email = $1`, where email has a lookup index.
---@class moonshard.IndexedRead
---@field index moonshard.LookupIndex
---@field relation moonshard.Relation
---@field key moonshard.KeyColumn
---@field value moonshard.Value
---@field is_unique boolean at most one row has the value
---@field shows_matches boolean its result is empty unless a row matched, which is not so for `count(*)`

local NONE = {}
local INDEXABLE = { integer = true, text = true, bpchar = true, citext = true, uuid = true }

---@param definition? moonshard.StoredColumn
---@return boolean indexable equal values of the column are known to have one canonical key
function lookup_indexes.can_index(definition)
  if not definition or definition.deterministic == false then return false end
  return INDEXABLE[canonical.family(definition.type)] == true
end

local function is_unique(relation, name)
  return any(relation.indexes, function(index)
    return index.unique and index.columns[1] == name and not index.columns[2]
  end)
end

local function compared_value(item, column)
  for _, predicate in ipairs(item.implied) do
    if predicate.op == "equal" and implied_predicates.equate(item.implied, predicate.column, column) then
      return predicate.value
    end
  end
end

---@return moonshard.IndexedRead?
local function indexed_read(context, item)
  for _, index in ipairs(item.table.lookup_indexes) do
    local definition, column = item.relation.column_named[index.column], columns.stored(item, index.column)
    local value = column and lookup_indexes.can_index(definition) and compared_value(item, column)
    if value then
      query_properties.find(context.statement, context.catalog)
      local type_name = definition.type
      return {
        index = index, relation = item.relation, value = value, is_unique = is_unique(item.relation, index.column),
        key = { name = index.column, type = type_name, family = canonical.family(type_name),
          reader = canonical.reader(type_name) },
        shows_matches = not item.query.properties.grouped,
      }
    end
  end
end

-- The columns that an entry depends on, and those that a foreign key can cascade from.
local function watched_columns(target)
  local watched, logical = {}, target.table
  for _, index in ipairs(logical.lookup_indexes or NONE) do watched[index.column] = true end
  for _, name in ipairs(placement.of(logical).columns) do watched[name] = true end
  for _, name in ipairs(target.relation.primary_key or NONE) do watched[name] = true end
  for _, index in ipairs(target.relation.indexes) do
    for _, name in ipairs(index.unique and index.columns or NONE) do watched[name] = true end
  end
  return watched
end

local function may_change_entries(query, plan)
  local target = query.target
  if not (target and target.table.reaches_lookup_index) then return false end
  if plan.runs_user_code or target.has_before_trigger or not target.relation then return true end
  if query.kind == "insert" then return target.table.lookup_indexes ~= nil or query.node.onConflictClause ~= nil end
  if query.kind ~= "update" then return true end
  local watched = watched_columns(target)
  for name in pairs(watched) do
    if (target.relation.column_named[name] or NONE).generated then return true end
  end
  return any(query.node.targetList, function(assignment) return watched[assignment.name] end)
end

---Sets `changes_lookup_indexes` and `indexed_read`. Call it when the rest of the plan is known.
---@param context moonshard.Context
---@param plan moonshard.Plan
function lookup_indexes.apply(context, plan)
  if not context.rules.lookup_indexes then return end
  local statement = context.statement
  for _, query in ipairs(statement.queries) do
    plan.changes_lookup_indexes = plan.changes_lookup_indexes or may_change_entries(query, plan) or nil
  end
  -- The query may be sent twice, so it must have no effect.
  local has_effects = plan.locks or plan.may_write or plan.advisory_locks or plan.sequence_source
    or plan.function_source
  local item = plan.kind == "read" and not has_effects and not plan.always_distributed and not statement.queries[2]
    and not statement.tables[2] and statement.tables[1]
  if item and item.relation and item.table.lookup_indexes and not item.table.hinted
    and not context.facts.conditions[1].groups then
    plan.indexed_read = indexed_read(context, item)
  end
end

---@param context moonshard.Context
---@param plan moonshard.Plan of a statement that is no query
function lookup_indexes.apply_to_definition(context, plan)
  local root = context.statement.root
  for _, named in ipairs(root.tag == "TruncateStmt" and plan.kind == "ddl" and root.relations or NONE) do
    plan.changes_lookup_indexes = plan.changes_lookup_indexes
      or context.rules:table(named.schemaname, named.relname).reaches_lookup_index
  end
end

return lookup_indexes
