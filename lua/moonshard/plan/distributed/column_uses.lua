-- Finds the columns of a gathered table that the final query still reads, once parts of its text are replaced.
local items = require "moonshard.sql.items"
local tree = require "moonshard.sql.tree"

local column_uses = {}

-- `EXISTS (SELECT * ...)` reads no column.
local function ignores_outputs(query)
  local node = query.node
  return query.sublink and query.sublink.subLinkType == "EXISTS_SUBLINK"
    and not (query.properties.grouped or node.distinctClause or node.sortClause)
end

---@param statement moonshard.Statement
---@param item moonshard.Item a table
---@param replaced moonshard.Node[] the expressions that the final query no longer has
---@return table<moonshard.Column, true>? columns nil if a name may mean one of them, and only a server can tell
---@return boolean? shows_all a star or a whole row would show a column that is added to the table
function column_uses.of(statement, item, replaced)
  local query, used, seen, skipped, shows_all, is_known = item.query, {}, {}, {}, false, true
  local function use(column)
    if seen[column] then return end
    seen[column], used[column] = true, column.item == item or nil
    if not column.item or column.item.body then return end
    for _, side in ipairs(column.sides or { column.from }) do use(side) end
  end
  local function use_row(holder)
    for _, column in ipairs(holder.columns) do use(column) end
    shows_all = shows_all or holder.query == query and (holder == item or holder.kind == "join")
  end
  for _, node in ipairs(replaced) do skipped[node] = true end
  for _, target in ipairs(query.node.targetList or {}) do
    local value = target.val
    if value.tag == "ColumnRef" and tree.is_star(value) then
      skipped[value] = ignores_outputs(query) or not value.fields[2]
      for _, holder in ipairs(not ignores_outputs(query) and not value.fields[2] and query.from or {}) do
        use_row(holder)
      end
    end
  end
  items.each(query.from, function(join)
    if join.open and join.node.isNatural then is_known = false end
    for _, column in ipairs(join.join and join.columns or {}) do
      if column.sides then use(column) end
    end
  end)
  tree.walk(query.node, function(node)
    statement:spend(1)
    if skipped[node] then return false end
    if node.tag ~= "ColumnRef" or node.output then return true end
    if node.column then
      use(node.column)
    elseif node.item then
      use_row(node.item)
    elseif not tree.is_star(node) or node.fields[2] then
      is_known = false
    end
    return false
  end)
  return is_known and used or nil, shows_all
end

return column_uses
