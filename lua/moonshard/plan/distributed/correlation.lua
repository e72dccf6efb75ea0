-- Finds the equalities by which a correlated subquery picks rows from a gathered FROM item.
-- In `(SELECT max(score) FROM t_event e WHERE e.user_id = u.user_id)`, the rows of t_event can be indexed by user_id.
local columns = require "moonshard.sql.columns"
local tree = require "moonshard.sql.tree"

local correlation = {}

-- Equal values of related types, such as integer and bigint, have the same hash.
local function hash_alike(a, b)
  local family = columns.family(columns.base(a))
  return family ~= nil and family ~= "any" and family == columns.family(columns.base(b))
end

local function own_column(item, node)
  local column = node.column
  if column and column.item ~= item then column = columns.base(column) end
  return column and column.item == item and column or nil
end

local function outer_sql(context, item, node)
  local holder = node.column and node.column.item
  if not holder or holder.query == item.query or #node.fields > 2 then return nil end
  local names = {}
  for i, field in ipairs(node.fields) do
    names[i] = context:quote_name(field.sval)
  end
  return table.concat(names, ".")
end

---@param context moonshard.Context
---@param item moonshard.Item
---@param conditions moonshard.Condition[] those in force at it
---@param position_of fun(column: moonshard.Column): integer? among the fetched columns
---@return moonshard.Correlation?
function correlation.of(context, item, conditions, position_of)
  local positions, values = {}, {}
  local function try(ours, theirs)
    local own, value = own_column(item, ours), outer_sql(context, item, theirs)
    local position = own and value and hash_alike(own, theirs.column) and position_of(own)
    -- PostgreSQL takes 32 columns in an index, and a few already tell rows apart.
    if position and #positions < 8 then positions[#positions + 1], values[#values + 1] = position, value end
  end
  for _, condition in ipairs(conditions) do
    local node = condition.node
    if node.kind == "AEXPR_OP" and node.lexpr and tree.builtin_name(node.name) == "=" then
      try(node.lexpr, node.rexpr)
      try(node.rexpr, node.lexpr)
    end
  end
  return positions[1] and { positions = positions, values = values } or nil
end

return correlation
