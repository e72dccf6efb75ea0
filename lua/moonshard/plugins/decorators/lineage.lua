-- Follows protected columns through subqueries and set operations to wherever their values go unchanged.
-- In SELECT c FROM (SELECT card AS c FROM t) s, the output c has the rule of t.card.
local lineage = {}

---Finds the rule for the value that a column, an output or an expression passes on.
---@class moonshard.Lineage
---@field private of_stored fun(column: moonshard.Column): table?
---@field private merge fun(left: table?, right: table?, query: moonshard.Query, position: integer): table?
---@field private branches? fun(node: moonshard.Node): moonshard.Node[]?
local Lineage = {}
Lineage.__index = Lineage

---@param of_stored fun(column: moonshard.Column): table? the rule for a table's own column
---@param merge fun(left: table?, right: table?, query: moonshard.Query, position: integer): table? for set operations
---@param branches? fun(node: moonshard.Node): moonshard.Node[]? the operands that an expression passes on
---@return moonshard.Lineage
function lineage.new(of_stored, merge, branches)
  return setmetatable({ of_stored = of_stored, merge = merge, branches = branches }, Lineage)
end

---@param node moonshard.Node?
---@return table?
function Lineage:expression(node)
  if not node then return nil end
  if node.column then return self:column(node.column) end
  if node.subLinkType == "EXPR_SUBLINK" then return self:output(node.query, 1) end
  for _, branch in ipairs(self.branches and self.branches(node) or {}) do
    local rule = self:expression(branch)
    if rule then return rule end
  end
end

---@param query moonshard.Query
---@param position integer
---@return table?
function Lineage:output(query, position)
  if not query.arms then return query.outputs[position] and self:column(query.outputs[position]) end
  local left, right = self:output(query.arms[1], position), self:output(query.arms[2], position)
  return (left or right) and self.merge(left, right, query, position)
end

---@param column moonshard.Column
---@return table?
function Lineage:column(column)
  if column.stored then return self.of_stored(column) end
  if column.proposed then return self.of_stored(column.proposed) end
  if column.sides then return self:column(column.sides[1]) or (column.sides[2] and self:column(column.sides[2])) end
  local body = column.item and column.item.body
  for position, output in ipairs(body and body.arms and body.outputs or {}) do
    if body and output == column.from then return self:output(body, position) end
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

---@param query moonshard.Query
---@return table? rule of any of its outputs
function Lineage:any_output(query)
  if query.arms then return self:any_output(query.arms[1]) or self:any_output(query.arms[2]) end
  for position = 1, #query.outputs do
    local rule = self:output(query, position)
    if rule then return rule end
  end
end

local function find_item(list, test)
  for _, item in ipairs(list) do
    local found = test(item) or item.kind == "join" and find_item({ item.left, item.right }, test)
    if found then return found end
  end
end

local function is_open(query)
  return query.open or query.arms and (is_open(query.arms[1]) or is_open(query.arms[2]))
end

---Finds a protected value whose position among the outputs is unknown, as in SELECT f.*, card FROM f(), t.
---@param query moonshard.Query
---@return table?
function Lineage:untraceable(query)
  return is_open(query) and self:any_output(query) or find_item(query.from, function(item)
    -- Under RECURSIVE, a WITH query can be read before its columns are known.
    if item.cte and not item.body then return self:any_output(item.cte.body) end
    local is_renamed = item.kind == "join" and item.open and item.node.alias and item.node.alias.colnames
    return is_renamed and (self:row(item.left) or self:row(item.right))
  end)
end

---Finds a protected column that an unresolved name may mean. In SELECT (SELECT card FROM f()) FROM t, `card` is
---t.card unless f() has such a column, and we do not know f's columns.
---@param statement moonshard.Statement
---@param reference moonshard.Node
---@return table?
function Lineage:doubtful(statement, reference)
  local name = not (reference.column or reference.item or reference.output) and reference.fields[#reference.fields].sval
  local function named(item)
    for _, column in ipairs(item.columns) do
      local rule = column.name == name and self:column(column)
      if rule then return rule end
    end
  end
  for _, query in ipairs(name and statement.queries or {}) do
    local rule = find_item(query.from, named)
    if rule then return rule end
  end
end

return lineage
