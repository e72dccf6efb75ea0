-- Plans what keeps every written row on the right node: a move, or a check. The write returns the keys that it stored:
--   UPDATE customer SET id = id + 2  ->  UPDATE customer_0 SET id = id + 2 RETURNING to_json(customer_0.id) #>> '{}'
local collections = require "moonshard.util.collections"
local columns = require "moonshard.sql.columns"
local parent_check = require "moonshard.plan.dml.parent_check"
local parent_lookup = require "moonshard.plan.dml.parent_lookup"
local placement = require "moonshard.topology.placement"
local tree = require "moonshard.sql.tree"
local unique_check = require "moonshard.plan.dml.unique_check"
local unique_keys = require "moonshard.plan.dml.unique_keys"
local values = require "moonshard.sql.values"

local shard_key_check = {}

---@class moonshard.ShardKeyCheck: moonshard.Operator
---@field target moonshard.Conditions
---@field columns string[] the sharding columns
---@field stored moonshard.ExtraColumns their values in each written row
---@field assigned table<string, moonshard.Value|false> what each one is set to, if that is a constant
---@field has_trigger? boolean a BEFORE trigger may be what set them
---@field always? boolean the rows come back for a Parent Check anyway, so no call skips this one
---@field reroutes? moonshard.InsertOperator an INSERT that can be undone, and sent where its trigger's keys belong

---@class moonshard.MoveRows: moonshard.ShardKeyCheck the last column of `stored` is the row's ctid
---@field schema? string
---@field taker? { name: moonshard.Hole, taken: moonshard.ExtraColumns } of an UPDATE: see exec/moves/taking.lua
---@field lookup? moonshard.ParentLookup of a child table whose rows are placed by looking for their parents

---@class moonshard.StoredKeys: moonshard.Operator
---@field insert moonshard.Insert
---@field stored moonshard.ExtraColumns the generated column

---@param query moonshard.Query a write
---@return moonshard.Node[]
function shard_key_check.assignments(query)
  local node = query.node
  return (node.onConflictClause or node).targetList or {}
end

local function is_one_of_several(logical, name)
  return collections.any({ "database", "table" }, function(level)
    local read = logical[level] and logical[level].columns
    return read and read[2] and collections.index_of(read, name)
  end)
end

-- The proposed row of an upsert was routed to this node, so its keys belong here too, unless mixed with the old row's.
local function keeps_place(query, name, value)
  local target = query.target
  local own = columns.stored(target, name)
  if not own or not value.column then return false end
  return value.column == own or value.column.proposed == own and not is_one_of_several(target.table, name)
    and not unique_check.redirects(query)
end

---@param statement moonshard.Statement
---@param query moonshard.Query a write
---@return table<string, moonshard.Value|false>? assigned nil if no row can need another node
function shard_key_check.assigned(statement, query)
  local target, assigned = assert(query.target), nil
  -- A BEFORE trigger may change any key, as in `NEW.email := lower(NEW.email)`, so the stored ones are checked.
  if target.has_before_trigger and target.table.nodes[2] then
    for _, name in ipairs(placement.of(target.table).columns) do
      assigned = assigned or {}
      assigned[name] = false
    end
    return assigned
  end
  for _, assignment in ipairs(target.table.nodes[2] and shard_key_check.assignments(query) or {}) do
    for _, name in ipairs(placement.of(target.table).columns) do
      local value = tree.assigned(assignment) or assignment
      local follows_others = (target.relation and target.relation.column_named[name] or {}).generated
      if follows_others or (assignment.name == name and not keeps_place(query, name, value)) then
        assigned = assigned or {}
        assigned[name] = not follows_others and values.of(statement, value) or false
      end
    end
  end
  return assigned
end

-- INSERT ... ON CONFLICT may skip a row or update another, and a BEFORE trigger may skip it or replace its key.
-- The key made for it is then not stored.
local function may_drop_generated_key(query, insert)
  local may_drop = query.node.onConflictClause ~= nil or query.target.has_before_trigger == true
  return insert ~= nil and insert.generated ~= nil and may_drop
end

---Whether a write may need its rows checked.
---@param statement moonshard.Statement
---@param query moonshard.Query a write
---@param insert? moonshard.Insert
---@return boolean
function shard_key_check.is_wanted(statement, query, insert)
  return shard_key_check.assigned(statement, query) ~= nil or parent_check.sets_parent_key(query, insert)
    or may_drop_generated_key(query, insert) or unique_check.is_wanted(query, insert)
end

-- A plain INSERT is misplaced only by its own BEFORE trigger, which would fire again on the new node.
local function can_move(query)
  local conflict, relation = query.node.onConflictClause, query.target.relation
  local updates = query.kind == "update" or conflict and conflict.action == "ONCONFLICT_UPDATE"
  return updates and (not relation or relation.kind == "r")
end

-- A deferred unique check would remember the rows of the try that was undone.
local function can_reroute(builder)
  local target = builder.query.target
  local keys = unique_keys.of(target.table, target.relation)
  if collections.any(keys, function(key) return key.index.deferrable end) then return false end
  return builder.write.kind == "insert" and not builder.query.node.onConflictClause
    and not (target.table.parent_link and target.table.parent_link.looked_up)
end

local function placing_columns(builder, operator)
  return collections.map(operator.columns, function(name) return builder:text_of(name) end)
end

-- Parent Check goes inside, since it judges the rows where they were written.
local function wrap_move(builder, move)
  local target, stored = builder.query.target, placing_columns(builder, move)
  local link = target.table.parent_link
  parent_check.wrap(builder, {})
  stored[#stored + 1] = { builder.qualifier, ".ctid" }
  move.kind, move.stored = "move_rows", builder:extra_columns(stored)
  local function sets_place(assignment) return collections.index_of(move.columns, assignment.name) end
  if builder.query.kind == "update" and collections.any(builder.query.node.targetList, sets_place) then
    local name, qualifier = { as = "sql", placeholder = {} }, builder.qualifier
    local taken = builder:extra_columns { { name, "(", qualifier, ".tableoid, ", qualifier, ".ctid)" } }
    move.taker = { name = name, taken = taken }
  end
  move.schema = target.node.schemaname
  move.lookup = link and link.looked_up and parent_lookup.lookup(target, builder.context.catalog) or nil
  builder:wrap(move)
end

---Wraps a write in those that it needs of Unique Check, Move Rows, Shard Key Check, Parent Check, Stored Keys and
---On Conflict.
---@param builder moonshard.WriteBuilder
function shard_key_check.wrap(builder)
  unique_check.wrap(builder)
  local context, query, target = builder.context, builder.query, assert(builder.query.target)
  local assigned, insert = shard_key_check.assigned(context.statement, query), context.facts.insert
  local check = { kind = "shard_key_check", target = context.facts.conditions[target.index], assigned = assigned }
  check.columns, check.has_trigger = placement.of(target.table).columns, target.has_before_trigger
  if assigned and can_move(query) then
    wrap_move(builder, check)
  else
    if assigned then
      check.stored = builder:extra_columns(placing_columns(builder, check))
      check.reroutes = check.has_trigger and can_reroute(builder) and builder.write or nil
      builder:wrap(check)
    end
    check.always = parent_check.wrap(builder, assigned or {})
  end
  if may_drop_generated_key(query, insert) then
    local stored = builder:extra_columns { builder:text_of(insert.generated.column) }
    builder:wrap { kind = "stored_keys", insert = insert, stored = stored }
  end
  unique_check.wrap_upsert(builder)
end

return shard_key_check
