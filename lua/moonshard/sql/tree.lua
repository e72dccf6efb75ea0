-- Turns libpg_query's JSON into nodes that know their tag and list their children in text order.
local new_table = require "table.new"
local normalise = require "moonshard.sql.normalise"

local NONE = {}

local tree = {}

---A parse node with libpg_query's fields. Its array part holds its children.
---@class moonshard.Node
---@field tag? string the node's type; nil for parts that libpg_query does not name
---@field at number the first byte that it or a descendant points at
---@field [any] any

local NOWHERE = math.huge

-- Fields that hold a node of a known type, which the JSON does not wrap in its name.
local IMPLIED_TAG = { relation = "RangeVar", pktable = "RangeVar", typeName = "TypeName" }

local function adopt(parent, child)
  if child.at < parent.at then parent.at = child.at end
  local i = #parent
  while i > 0 and parent[i].at > child.at and child.at ~= NOWHERE do
    parent[i + 1] = parent[i]
    i = i - 1
  end
  parent[i + 1] = child
end

-- The JSON repeats the source of `SET (a, b) = source` for each column. It is the child of the first alone.
local function share_source(element, previous)
  local value = element.val
  if value and value.tag == "MultiAssignRef" and value.colno > 1 then
    value.source, value[1] = previous.val.source, nil
  end
end

---@param raw table
---@param implied? string
---@return moonshard.Node
local function convert(raw, implied)
  local tag, fields = next(raw)
  local initial = tag and tag:byte() or 0
  if initial < 65 or initial > 90 then
    tag, fields = implied, raw
  else
    tag, fields = normalise.node(tag --[[@as string]], fields --[[@as table]])
  end
  ---@cast fields table
  -- Room for the usual children and notes, since growing a table costs more than filling it.
  local node = new_table(2, 7)
  node.tag, node.at = tag, NOWHERE
  if fields.location and fields.location >= 0 then node.at = fields.location end
  for name, value in pairs(fields) do
    if type(value) ~= "table" or tag == "A_Const" then
      node[name] = value
    elseif value[1] then
      for i, element in ipairs(value) do
        value[i] = convert(element)
        share_source(value[i], value[i - 1])
        adopt(node, value[i])
      end
      node[name] = value
    else
      local is_arm = tag == "SelectStmt" and (name == "larg" or name == "rarg")
      node[name] = convert(value, is_arm and "SelectStmt" or IMPLIED_TAG[name])
      adopt(node, node[name])
    end
  end
  -- A location of 0 is left out of the JSON, and no name or value can stand there.
  if node.location == -1 then node.location = nil end
  return node
end

tree.convert = convert

---Calls `visit` on a node and its descendants, except below nodes for which it returns false.
---@param node moonshard.Node
---@param visit fun(node: moonshard.Node): boolean?
function tree.walk(node, visit)
  if visit(node) == false then return end
  for i = 1, #node do
    tree.walk(node[i], visit)
  end
end

---@param node moonshard.Node
---@param test fun(node: moonshard.Node): any
---@return moonshard.Node? found the first node, at any depth, that passes the test
function tree.find(node, test)
  if test(node) then return node end
  for i = 1, #node do
    local found = tree.find(node[i], test)
    if found then return found end
  end
end

---@param list moonshard.Node[]?
---@return string[] names the texts of a list of String nodes; `*` for a star
function tree.names(list)
  local names = {}
  for i, node in ipairs(list or NONE) do
    names[i] = node.sval or "*"
  end
  return names
end

---@param list moonshard.Node[] the parts of a function's, operator's or type's name
---@return string? name the name, if it is unqualified or in pg_catalog
function tree.builtin_name(list)
  if #list == 1 or (#list == 2 and list[1].sval == "pg_catalog") then return list[#list].sval end
end

---@param node moonshard.Node?
---@param into? moonshard.Node[]
---@return moonshard.Node[] conjuncts the operands of a chain of ANDs
function tree.conjuncts(node, into)
  into = into or {}
  if node and node.boolop == "AND_EXPR" then
    for _, operand in ipairs(node.args) do
      tree.conjuncts(operand, into)
    end
  else
    into[#into + 1] = node
  end
  return into
end

---@param assignment moonshard.Node a ResTarget of SET
---@return moonshard.Node? value nil when it is one column of a subquery
function tree.assigned(assignment)
  local value = assignment.val
  if value.tag ~= "MultiAssignRef" then return value end
  local cells = value.source.tag == "RowExpr" and value.source.args or {}
  for _, cell in ipairs(cells) do
    if tree.is_star(cell) then return nil end
  end
  return cells[value.colno]
end

---@param node moonshard.Node
---@return boolean
function tree.is_reference(node)
  return node.tag == "ColumnRef"
end

---@param node moonshard.Node
---@return boolean
function tree.is_default(node)
  return node.tag == "SetToDefault"
end

---@param node moonshard.Node
---@return boolean? is_volatile known once `query_properties.find` has run
function tree.is_volatile(node)
  return node.routine and node.routine.volatile
end

---@param node moonshard.Node
---@return boolean
function tree.is_star(node)
  local parts = node.tag == "ColumnRef" and node.fields or node.tag == "A_Indirection" and node.indirection
  return parts and parts[#parts].tag == "A_Star" or false
end

---@param node moonshard.Node
---@return boolean
function tree.is_collate(node)
  return node.tag == "CollateClause"
end

---@param node moonshard.Node
---@return moonshard.Node operand under all its casts: the `'a'` of `'a'::text::regclass`
function tree.without_casts(node)
  while node.tag == "TypeCast" do node = node.arg end
  return node
end

return tree
