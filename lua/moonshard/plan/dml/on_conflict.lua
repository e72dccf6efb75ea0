-- Plans ON CONFLICT on a key that spans nodes. The proposed keys are computed ahead of the INSERT, to find their rows:
--   INSERT INTO account VALUES (1, lower($1)) ON CONFLICT (email) ...  ->  VALUES (CAST(lower($1) AS text))
local all = require("moonshard.util.collections").all
local any = require("moonshard.util.collections").any
local bit = require "bit"
local defaults = require "moonshard.plan.dml.defaults"
local evaluation = require "moonshard.plan.dml.evaluation"
local filter = require("moonshard.util.collections").filter
local index_of = require("moonshard.util.collections").index_of
local tree = require "moonshard.sql.tree"
local unique_keys = require "moonshard.plan.dml.unique_keys"

local on_conflict = {}

---How to learn a column's value in the proposed rows. Where neither way applies, it is known only once it is stored.
---@class moonshard.ProposedColumn
---@field name string
---@field cell? integer
---@field template? moonshard.Template evaluates the cell of each of `place.rows`
---@field default? string SQL for the default as text

---@class moonshard.OnConflict: moonshard.Operator
---@field insert moonshard.Insert
---@field write moonshard.InsertOperator
---@field arbiters moonshard.UniqueKey[] the keys whose conflicts the clause may handle
---@field certain table<moonshard.UniqueKey, true> those of them that it surely does
---@field proposed moonshard.ProposedColumn[]

local NONE = {}
-- In pg_trigger.tgtype.
local BEFORE_INSERT_ROW = 7

-- Expressions and predicates are not compared. The server does that, and fails the INSERT if no index matches.
local function may_match(infer, key)
  if infer.conname then return infer.conname == key.name end
  local index, unmatched = key.index, {}
  if #index.parts ~= #infer.indexElems or index.predicate and not infer.whereClause then return false end
  for _, part in ipairs(index.parts) do unmatched[part.column or ""] = (unmatched[part.column or ""] or 0) + 1 end
  for _, element in ipairs(infer.indexElems) do
    local fields = element.expr and element.expr.fields
    local name = element.name or fields and fields[#fields].sval or ""
    if (unmatched[name] or 0) == 0 then return false end
    unmatched[name] = unmatched[name] - 1
  end
  local function is_other_column(node)
    return node.tag == "ColumnRef" and not index_of(key.columns, node.fields[#node.fields].sval)
  end
  return not any(infer.indexElems, function(element)
    return element.expr and tree.find(element.expr, is_other_column)
  end)
end

---The keys that a statement's ON CONFLICT may mean.
---@param query moonshard.Query
---@param keys moonshard.UniqueKey[]
---@return moonshard.UniqueKey[]
function on_conflict.arbiters(query, keys)
  local infer = query.node.onConflictClause.infer
  return filter(keys, function(key)
    return not (key.of_parent or key.index.deferrable) and (not infer or may_match(infer, key))
  end)
end

local function is_plain(index)
  return not index.predicate and all(index.parts, function(part) return part.column and not part.loose end)
end

local function has_insert_trigger(relation)
  for kind in relation.stamps.trigger_events:gmatch "%d+" do
    if bit.band(tonumber(kind) or 0, BEFORE_INSERT_ROW) == BEFORE_INSERT_ROW then return true end
  end
  return false
end

local function can_evaluate_twice(query, cell)
  if query.source.reads_outer_cte or query.node.cols and query.node.cols[cell].indirection then return false end
  return not any(query.source.node.valuesLists, function(row) return tree.find(row.items[cell], tree.is_volatile) end)
end

local function proposed_column(context, query, insert, definition)
  local found = { name = definition.name, cell = insert.cell_of[definition.name] }
  local before, after = unique_keys.as_text(definition)
  before, after = before .. "CAST(", " AS " .. defaults.cast_type(definition) .. ")" .. after
  local is_made = definition.generated or definition.identity or (insert.generated or NONE).column == definition.name
  if not (is_made or defaults.varies(definition)) then
    found.default = before .. (definition.default or "NULL") .. after
  end
  if found.cell and can_evaluate_twice(query, found.cell) then
    found.template = evaluation.of_cell(context, insert.rows, found.cell, before, after)
  end
  return found
end

---@param builder moonshard.WriteBuilder
---@param keys moonshard.UniqueKey[] all of the table's
---@param checked moonshard.UniqueKey[] those that the write can violate across nodes
function on_conflict.wrap(builder, keys, checked)
  local context, query = builder.context, builder.query
  local arbiters, is_checked, is_needed = on_conflict.arbiters(query, keys), {}, false
  for _, key in ipairs(checked) do is_checked[key] = true end
  local plan = { kind = "on_conflict", insert = context.facts.insert, write = builder.write, arbiters = arbiters,
    certain = {}, proposed = {} }
  local relation, listed = assert(query.target.relation), {}
  for _, key in ipairs(arbiters) do
    is_needed = is_needed or is_checked[key]
    local is_meant = not (query.node.onConflictClause.infer and arbiters[2]) or is_plain(key.index)
    -- A BEFORE INSERT trigger may change any proposed value.
    plan.certain[key] = is_meant and not has_insert_trigger(relation) or nil
    for _, name in ipairs(plan.certain[key] and key.columns or NONE) do
      if not listed[name] then
        table.insert(plan.proposed, proposed_column(context, query, plan.insert, relation.column_named[name]))
      end
      listed[name] = true
    end
  end
  if is_needed then builder:wrap(plan) end
end

return on_conflict
