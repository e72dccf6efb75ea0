-- Has a write to a broadcast table return what it wrote, where each copy could choose other values:
--   UPDATE region SET name = o.name FROM other o WHERE ...  ->  ... RETURNING ROW(region.id, region.name)::text
local collections = require "moonshard.util.collections"
local shard_key_check = require "moonshard.plan.dml.shard_key_check"
local tree = require "moonshard.sql.tree"

local broadcast_check = {}

---Each of its two kinds of extra column is one text of the primary key and some written columns.
---@class moonshard.BroadcastCheck: moonshard.Operator
---@field table moonshard.Table
---@field order_dependent? moonshard.ExtraColumns compared on every call
---@field written moonshard.ExtraColumns compared when a constant may be a time, such as 'now'

---Lets the first copy's rows overwrite those to which a BEFORE trigger has given other values.
---@class moonshard.Overwrite
---@field schema string
---@field key string[] the primary key
---@field written moonshard.ExtraColumns the ctid of each row

local NONE = {}

-- Which of several rows a join or a subquery meets first depends on the order in which a copy holds them.
local function reads_other_rows(query)
  return query.node.fromClause ~= nil
    or collections.any(query.sublinks, function(sublink) return not sublink.query.materialized end)
end

-- The columns to compare on every call, and those to compare when a constant may be a time.
local function compared_columns(query, inserted)
  -- A trigger or a function may put its own server's time in any column.
  if query.target.has_before_trigger or query.target.runs_user_code then
    local all = collections.map(query.target.relation.columns, function(column) return column.name end)
    return all, all
  end
  local key = query.target.relation.primary_key or NONE
  local chosen, written = { unpack(key) }, { unpack(key) }
  table.move(inserted, 1, #inserted, #written + 1, written)
  for _, assignment in ipairs(shard_key_check.assignments(query)) do
    local tag = (tree.assigned(assignment) or assignment).tag
    if tag ~= "A_Const" and tag ~= "ParamRef" then chosen[#chosen + 1] = assignment.name end
    written[#written + 1] = assignment.name
  end
  return (query.target.system_column or reads_other_rows(query)) and chosen or NONE, written
end

local function row_text(builder, columns)
  local pieces = { "ROW(" }
  for i, name in ipairs(columns) do
    table.move({ i > 1 and ", " or "", builder.qualifier, "." .. builder.context:quote_name(name) }, 1, 3,
      #pieces + 1, pieces)
  end
  pieces[#pieces + 1] = ")::pg_catalog.text"
  return builder:extra_columns { pieces }
end

-- The columns that show whether two copies did the same. RETURNING has only a row's new values, so they must include
-- a key that an UPDATE leaves alone.
local function effect_columns(query, written)
  local relation, key = query.target.relation, query.target.relation.primary_key or NONE
  for _, assignment in ipairs(shard_key_check.assignments(query)) do
    if not key[1] or collections.index_of(key, assignment.name) then return nil end
  end
  if key[1] then return written end
  local all = collections.map(relation.columns, function(column) return column.name end)
  return all[1] and all or nil
end

local function depends_on_rows(query, statement)
  return query.kind ~= "insert" or query.node.onConflictClause ~= nil or query.target.runs_user_code
    or statement.tables[2] ~= nil
end

---@param builder moonshard.WriteBuilder
---@param inserted? string[] the columns that an INSERT gives
function broadcast_check.wrap(builder, inserted)
  local target = assert(builder.query.target)
  if target.table.kind ~= "broadcast" or not (target.table.nodes[2] and target.relation) then return end
  local chosen, written = compared_columns(builder.query, inserted or NONE)
  if depends_on_rows(builder.query, builder.context.statement) then
    local effect = effect_columns(builder.query, written)
    builder.write.depends_on_rows, builder.write.effect = true, effect and row_text(builder, effect)
    local relation = target.relation --[[@as moonshard.Relation]]
    if effect and target.has_before_trigger and relation.primary_key and relation.kind == "r" then
      builder.write.overwrite = { schema = relation.schema, key = relation.stored_key or relation.primary_key,
        written = builder:extra_columns { { builder.qualifier, ".ctid" } } }
      return
    end
  end
  if not written[1] then return end
  builder:wrap { kind = "broadcast_check", table = target.table, written = row_text(builder, written),
    order_dependent = chosen[1] and row_text(builder, chosen) }
end

return broadcast_check
