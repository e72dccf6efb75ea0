-- Plans the checks that keep a write from parting child rows from their parents.
local add_all = require("moonshard.util.collections").add_all
local collections = require "moonshard.util.collections"
local columns = require "moonshard.sql.columns"
local errors = require "moonshard.util.errors"
local parent_lookup = require "moonshard.plan.dml.parent_lookup"
local query_parts = require "moonshard.sql.query_parts"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local parent_check = {}

---A parent key that a write may set.
---@class moonshard.WatchedKey
---@field children moonshard.ChildQuery
---@field new integer its place in `stored`
---@field old? integer of an upsert: the place of its earlier value
---@field before? moonshard.Template of an UPDATE: locks the rows and gives their earlier values

---@class moonshard.ParentCheck: moonshard.Operator
---@field stored moonshard.ExtraColumns the join key and parent keys of each written row
---@field keys moonshard.WatchedKey[]
---@field lookup? moonshard.ParentLookup when the write sets the join key
---@field join_key? integer its place in `stored`

local NONE = {}

local function conflict_columns(query)
  local infer, names = query.node.onConflictClause.infer, {}
  for i, element in ipairs(infer and not infer.whereClause and infer.indexElems or NONE) do
    if not element.name then return NONE end
    names[i] = element.name
  end
  return names
end

local function changes(query, name)
  local own, node = columns.stored(query.target, name), query.node
  local is_conflict_column = node.onConflictClause and collections.index_of(conflict_columns(query), name)
  for _, assignment in ipairs((node.onConflictClause or node).targetList or NONE) do
    local from = (tree.assigned(assignment) or assignment).column
    local is_kept = own and from and (from == own or (from.proposed == own and is_conflict_column))
    if assignment.name == name and not is_kept then return true end
  end
  return false
end

-- A generated column may follow any other, and a BEFORE trigger may set any.
local function may_change(query, name)
  local node, relation = query.node, query.target.relation
  local definition = relation and relation.column_named[name]
  local is_computed = definition and definition.generated or query.target.has_before_trigger
  return changes(query, name) or (is_computed and (node.onConflictClause or node).targetList)
end

local function is_watched(query, link, insert)
  if may_change(query, link.parent_key) then return true end
  -- No child can have a key that is only now being made.
  local generated = insert and not query.target.has_before_trigger and insert.generated
  return query.kind == "insert" and not (generated and generated.column == link.parent_key and not generated.cell)
end

---Whether a write may give a parent row a key under which children are looked up.
---@param query moonshard.Query
---@param insert? moonshard.Insert
---@return boolean
function parent_check.sets_parent_key(query, insert)
  return collections.any(query.target.table.child_links or NONE,
    function(link) return is_watched(query, link, insert) end)
end

-- UPDATE shipment SET code = 'b' WHERE id = 1  ->  SELECT code FROM shipment WHERE id = 1 FOR UPDATE OF shipment
local function rows_before(builder, name)
  local context, query = builder.context, builder.query
  local node, target = query.node, query.target
  for _, part in ipairs(add_all({ node.whereClause }, node.fromClause or NONE)) do
    if tree.find(part, tree.is_volatile) then
      errors.refuse("an UPDATE of %s.%s, which child rows refer to, cannot choose its rows by a volatile function",
        target.table.name, name)
    end
  end
  local parts = query_parts.of_write(context.statement, query)
  local pieces = add_all(add_all({ parts.with or "", " SELECT " }, builder:text_of(name)), parts.from)
  if parts.condition then add_all(pieces, { " WHERE ", parts.condition }) end
  return template.compose(context, add_all(pieces, { " FOR UPDATE OF ", builder.qualifier }), builder.overrides)
end

-- A subquery in RETURNING sees the table as it was before the statement.
local function value_before_upsert(builder, name)
  local context, query, qualifier = builder.context, builder.query, builder.qualifier
  local target, identity = query.target, conflict_columns(query)
  local schema = target.node.schemaname and context:quote_name(target.node.schemaname) .. "." or ""
  local pieces = add_all({ "(SELECT " }, builder:text_of(name, "moonshard_old"))
  add_all(pieces, { " FROM " .. schema, context:physical_name(target), " AS moonshard_old" })
  local is_known = identity[1] ~= nil
  for i, column in ipairs(identity) do
    local quoted = context:quote_name(column)
    is_known = is_known and not changes(query, column)
    local keyword = i > 1 and " AND" or " WHERE"
    add_all(pieces, { keyword .. " moonshard_old." .. quoted .. " = ", qualifier, "." .. quoted })
  end
  if not is_known then
    errors.refuse("an upsert that sets %s.%s, which child rows refer to, must list its conflict columns and keep them",
      target.table.name, name)
  end
  return add_all(pieces, { ")" })
end

---Wraps a write in a Parent Check, if it sets a join key or a parent key.
---@param builder moonshard.WriteBuilder
---@param assigned table<string, any> the placing columns that the write sets
---@return boolean wrapped
function parent_check.wrap(builder, assigned)
  local context, query, plan, returned = builder.context, builder.query, { kind = "parent_check", keys = {} }, {}
  local target = assert(query.target)
  local link = target.table.parent_link
  local function add(pieces)
    returned[#returned + 1] = pieces
    return #returned
  end
  if link and link.looked_up and assigned[link.join_key] ~= nil then
    plan.lookup = parent_lookup.lookup(target, context.catalog)
    plan.join_key = add(builder:text_of(link.join_key))
  end
  local function watch(name)
    local key = { new = add(builder:text_of(name)) }
    if query.kind == "update" then
      key.before = rows_before(builder, name)
    elseif may_change(query, name) then
      key.old = add(value_before_upsert(builder, name))
    end
    return key
  end
  local watched, exists = {}, {}
  for _, child_link in ipairs(target.table.child_links or NONE) do
    local name, is_set = child_link.parent_key, is_watched(query, child_link, context.facts.insert)
    local children = is_set and parent_lookup.children(target, child_link, context.catalog)
    if children then
      local key = watched[name] or watch(name)
      watched[name] = key
      plan.keys[#plan.keys + 1] = { children = children, new = key.new, old = key.old, before = key.before }
    end
    if is_set then exists[child_link.rule] = exists[child_link.rule] or children ~= nil end
  end
  -- The plan must not outlive a child table's absence.
  for _, found in pairs(exists) do
    context.facts.provisional = context.facts.provisional or not found
  end
  if not returned[1] then return false end
  plan.stored = builder:extra_columns(returned)
  builder:wrap(plan)
  return true
end

return parent_check
