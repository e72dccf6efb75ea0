-- Proves that a join can run on the shards, because matching rows are always stored together.
-- `t_order o JOIN t_item i ON o.user_id = i.user_id` can, if both tables are placed by user_id in the same way.
local columns = require "moonshard.sql.columns"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local placement = require "moonshard.topology.placement"

local colocated_joins = {}

local function are_hashed_alike(a, b, by_value)
  local first, second = a.item.placed_as or a.definition, b.item.placed_as or b.definition
  if not first or not second or first.type == second.type then return true end
  return columns.family(a) == "text" or (by_value and columns.family(a) == "integer")
end

local function keys_equal(known, a, b, which)
  local first, second = placement.of(a.table)[which], placement.of(b.table)[which]
  if not first or not second or first.signature ~= second.signature or #first.columns ~= #second.columns then
    return false
  end
  for i, name in ipairs(first.columns) do
    local left, right = columns.stored(a, name), columns.stored(b, second.columns[i])
    if not implied_predicates.equate(known, left, right) or not are_hashed_alike(left, right, first.by_value) then
      return false
    end
  end
  return true
end

local function is_child_of(known, child, parent)
  local link = child.parent_link
  return link ~= nil and link.parent == parent.table and child.node.schemaname == parent.node.schemaname
    and implied_predicates.equate(known, columns.stored(child, link.join_key), columns.stored(parent, link.parent_key))
end

-- One rule may cover a.t_item and b.t_item. Each follows the parent in its own schema, so equal keys may lie apart.
local function have_different_parents(a, b)
  local link = a.table.parent_link
  return link ~= nil and link.looked_up and a.node.schemaname ~= b.node.schemaname
end

---@param known moonshard.Predicates
---@param a moonshard.Item
---@param b moonshard.Item
---@return boolean colocated matching rows lie in nodes of the same index
function colocated_joins.same_node(known, a, b)
  return keys_equal(known, a, b, "node_key")
end

---@param known moonshard.Predicates
---@param a moonshard.Item
---@param b moonshard.Item
---@return boolean colocated matching rows lie on the same data source
function colocated_joins.same_source(known, a, b)
  if placement.of(a.table).sources ~= placement.of(b.table).sources then return false end
  if #a.table.sources == 1 or is_child_of(known, a, b) or is_child_of(known, b, a) then return true end
  return keys_equal(known, a, b, "source_key") and not have_different_parents(a, b)
end

---Whether a unit that holds a row of `anchor` also holds every row of `item` that can match it.
---@param known moonshard.Predicates
---@param item moonshard.Item
---@param anchor moonshard.Item
---@return boolean
function colocated_joins.follows(known, item, anchor)
  if placement.of(item.table).by_node then return colocated_joins.same_node(known, item, anchor) end
  return colocated_joins.same_source(known, item, anchor)
end

return colocated_joins
