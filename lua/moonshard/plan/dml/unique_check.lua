-- Plans the check that a write keeps its table's keys unique across nodes. The write returns the keys that it stored:
--   INSERT INTO account VALUES (1, 'a')  ->  INSERT INTO account_1 VALUES (1, 'a') RETURNING CAST(email AS text)
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local filter = require("moonshard.util.collections").filter
local on_conflict = require "moonshard.plan.dml.on_conflict"
local placement = require "moonshard.topology.placement"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local unique_check = {}

---@class moonshard.UniqueCheck: moonshard.Operator
---@field keys { key: moonshard.UniqueKey, stored: moonshard.ExtraColumns, only_if_moved: boolean }[]
---@field placed? moonshard.ExtraColumns the sharding columns, which tell whether a row moves
---@field target moonshard.Conditions
---@field plain_insert? moonshard.Insert if it stores its VALUES as they are written

local NONE = {}

local function may_set(query, names)
  local target, assignments = query.target, (query.node.onConflictClause or query.node).targetList
  if query.kind ~= "delete" and target.has_before_trigger then return true end
  local function is_generated(name) return (target.relation.column_named[name] or NONE).generated end
  return any(assignments or NONE, function(assignment)
    return any(names, function(name) return assignment.name == name or is_generated(name) end)
  end)
end

-- A row that moves keeps its value. It still needs the value's lock, or another writer could miss it on both nodes.
local function needs_check(query, insert, key)
  if may_set(query, key.columns) or may_set(query, placement.of(key.table).columns) then return true end
  local generated = insert and insert.generated
  return query.kind == "insert"
    and not (generated and not generated.cell and unique_keys.has_part(key.index, generated.column))
end

---@return moonshard.UniqueKey[] checked
---@return moonshard.UniqueKey[] all
local function keys_for(query, insert)
  local all = unique_keys.of(query.target.table, query.target.relation)
  local checked = filter(all, function(key) return key.spans_nodes and needs_check(query, insert, key) end)
  return checked, all
end

---@param query moonshard.Query a write
---@param insert? moonshard.Insert
---@return boolean
function unique_check.is_wanted(query, insert)
  return keys_for(query, insert)[1] ~= nil
end

---Whether an upsert's row may be sent to the node of the row that it conflicts with, rather than to its own.
---@param query moonshard.Query a write
---@return boolean
function unique_check.redirects(query)
  local keys = query.node.onConflictClause and unique_keys.of(query.target.table, query.target.relation) or NONE
  return any(keys[1] and on_conflict.arbiters(query, keys) or NONE, function(key) return key.spans_nodes end)
end

local function return_columns(builder, names)
  local relation, columns = builder.query.target.relation, {}
  for i, name in ipairs(names) do
    local before, after = unique_keys.as_text(relation.column_named[name])
    columns[i] = { before, builder.qualifier, "." .. builder.context:quote_name(name) .. after }
  end
  return builder:extra_columns(columns)
end

---Wraps a write in a Unique Check, if it needs one. Call it first, so that it runs before any row is moved.
---@param builder moonshard.WriteBuilder
function unique_check.wrap(builder)
  local context, query, target = builder.context, builder.query, assert(builder.query.target)
  local checked = keys_for(query, context.facts.insert)
  if not checked[1] then return end
  local keys, logical, placed = {}, assert(target.table), nil
  -- The node of a child row, or under a hint, does not follow from the row's own values.
  local shows_moves = query.kind == "update" and not (logical.parent_link or logical.hinted)
  for i, key in ipairs(checked) do
    if not key.columns[1] then errors.refuse('the unique index "%s" names no column of %s', key.name, logical.name) end
    local only_if_moved = shows_moves and not may_set(query, key.columns)
    keys[i] = { key = key, stored = return_columns(builder, key.columns), only_if_moved = only_if_moved }
    if only_if_moved then placed = placed or return_columns(builder, placement.of(logical).columns) end
  end
  local insert = builder.write.kind == "insert" and builder.write.insert
  local is_plain = insert and insert.rows and not (query.node.onConflictClause or target.has_before_trigger)
  builder:wrap { kind = "unique_check", keys = keys, placed = placed, target = context.facts.conditions[target.index],
    plain_insert = is_plain and insert or nil }
end

---Wraps an upsert in On Conflict, if it needs that. Call it after the checks, since it decides where the rows go.
---@param builder moonshard.WriteBuilder
function unique_check.wrap_upsert(builder)
  if not builder.query.node.onConflictClause then return end
  local checked, all = keys_for(builder.query, builder.context.facts.insert)
  if checked[1] then on_conflict.wrap(builder, all, checked) end
end

return unique_check
