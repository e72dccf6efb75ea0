-- Plans the check that a write which sets a sharding column or a parent key leaves every row on the right node.
local columns = require "moonshard.sql.columns"
local layout = require "moonshard.sql.layout"
local parent_check = require "moonshard.plan.dml.parent_check"
local placement = require "moonshard.topology.placement"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"
local values = require "moonshard.sql.values"

local shard_key_check = {}

---@class moonshard.ShardKeyCheck
---@field target moonshard.Conditions
---@field width integer how many columns the write returns after the user's own
---@field columns string[] the first of them: the sharding columns
---@field has_trigger? boolean a BEFORE trigger may be what set them
---@field parent_check? moonshard.ParentCheck
---@field returns_generated? boolean the last of them is the generated key
---@field assigned table<string, moonshard.Value|false> what each one is set to, if that is a constant

---@param query moonshard.Query a write
---@return moonshard.Node[]
function shard_key_check.assignments(query)
  local node = query.node
  return (node.onConflictClause or node).targetList or {}
end

local function is_one_of_several(logical, name)
  for _, level in ipairs { "database", "table" } do
    local read = logical[level] and logical[level].columns
    for _, column in ipairs(read and read[2] and read or {}) do
      if column == name then return true end
    end
  end
  return false
end

-- The proposed row of an upsert was routed to this node, so its keys belong here too, unless mixed with the old row's.
local function keeps_place(target, name, value)
  local own = columns.stored(target, name)
  if not own or not value.column then return false end
  return value.column == own or (value.column.proposed == own and not is_one_of_several(target.table, name))
end

---@param view moonshard.Statement
---@param query moonshard.Query a write
---@return table<string, moonshard.Value|false>? assigned nil if no row can need another node
function shard_key_check.assigned(view, query)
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
      if follows_others or (assignment.name == name and not keeps_place(target, name, value)) then
        assigned = assigned or {}
        assigned[name] = not follows_others and values.of(view, value) or false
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
---@param view moonshard.Statement
---@param query moonshard.Query a write
---@param insert? moonshard.Insert
---@return boolean
function shard_key_check.is_wanted(view, query, insert)
  return shard_key_check.assigned(view, query) ~= nil or parent_check.sets_parent_key(query, insert)
    or may_drop_generated_key(query, insert)
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[]
---@return moonshard.ShardKeyCheck?
function shard_key_check.plan(context, query, overrides)
  local view, target = context.statement, assert(query.target)
  local assigned, returned = shard_key_check.assigned(view, query), {}
  local plan = { target = context.facts.conditions[target.index], assigned = assigned or {} }
  plan.has_trigger = target.has_before_trigger
  plan.columns = assigned and placement.of(target.table).columns or {}
  for i, name in ipairs(plan.columns) do
    returned[i] = parent_check.as_text(parent_check.qualifier(context, target), context:quote_name(name))
  end
  plan.parent_check = parent_check.plan(context, query, plan.assigned, overrides, returned)
  if may_drop_generated_key(query, context.facts.insert) then
    local column = context:quote_name(context.facts.insert.generated.column)
    returned[#returned + 1], plan.returns_generated = parent_check.as_text(parent_check.qualifier(context, target),
      column), true
  end
  plan.width = #returned
  if plan.width == 0 then return nil end
  local pieces = {}
  for i, column in ipairs(returned) do
    pieces[#pieces + 1] = (i > 1 or query.node.returningList) and ", " or " RETURNING "
    table.move(column, 1, #column, #pieces + 1, pieces)
  end
  local function unless_needed(call)
    return not call.state[plan] and {} or nil
  end
  local hole = { as = "sql", fill = unless_needed, otherwise = pieces }
  table.insert(overrides, template.token("append", layout.span(view, query), hole))
  return plan
end

return shard_key_check
