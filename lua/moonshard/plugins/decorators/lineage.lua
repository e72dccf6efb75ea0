-- Follows protected columns through subqueries and set operations to wherever their values go unchanged.
local lineage = {}

---Finds the rule for the value that a column, an output or an expression passes on.
---@class moonshard.Lineage
---@field private of_stored fun(column: moonshard.Column): table?
---@field private merge fun(left: table?, right: table?, query: moonshard.Query): table?
local Lineage = {}
Lineage.__index = Lineage

---@param of_stored fun(column: moonshard.Column): table? the rule for a table's own column
---@param merge fun(left: table?, right: table?, query: moonshard.Query): table? for the arms of a set operation
---@return moonshard.Lineage
function lineage.new(of_stored, merge)
  return setmetatable({ of_stored = of_stored, merge = merge }, Lineage)
end

---@param node moonshard.Node?
---@return table?
function Lineage:expression(node)
  if not node then return nil end
  if node.column then return self:column(node.column) end
  if node.subLinkType == "EXPR_SUBLINK" then return self:output(node.query, 1) end
end

local function is_null(query, position)
  local output = query.outputs[position]
  return output and output.expression and output.expression.isnull
end

---@param query moonshard.Query
---@param position integer
---@return table?
function Lineage:output(query, position)
  if not query.arms then return query.outputs[position] and self:column(query.outputs[position]) end
  local left, right = self:output(query.arms[1], position), self:output(query.arms[2], position)
  if is_null(query.arms[1], position) or is_null(query.arms[2], position) then return left or right end
  return (left or right) and self.merge(left, right, query)
end

---@param column moonshard.Column
---@return table?
function Lineage:column(column)
  if column.stored then return self.of_stored(column) end
  if column.proposed then return self.of_stored(column.proposed) end
  if column.sides then return self:column(column.sides[1]) or (column.sides[2] and self:column(column.sides[2])) end
  local body = column.item and column.item.body
  for position, output in ipairs(body and body.arms and body.outputs or {}) do
    if output == column.from then return self:output(body, position) end
  end
  return column.from and self:column(column.from) or self:expression(column.expression)
end

---@param item moonshard.Item
---@return table? rule of any of its columns
function Lineage:row(item)
  for _, column in ipairs(item.columns) do
    local rule = self:column(column)
    if rule then return rule end
  end
end

---The rule of an output whose place or name is not certain, so that its values cannot be followed.
---@param query moonshard.Query
---@return table?
function Lineage:untraceable(query)
  local is_lost = query.open or (query.cte and query.cte.recursive and query.arms)
  for position = 1, is_lost and #query.outputs or 0 do
    local rule = self:output(query, position)
    if rule then return rule end
  end
end

return lineage
