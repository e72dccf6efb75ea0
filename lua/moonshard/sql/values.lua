-- Describes constants, parameters and lists by their slots, so that each call can read its own.
local canonical = require "moonshard.key.canonical"
local map = require("moonshard.util.collections").map
local shape = require "moonshard.ffi.shape"
local tree = require "moonshard.sql.tree"

local values = {}

---@class moonshard.Value
---@field slot? integer
---@field word? "null"|"default"|"true"|"false" a constant that is part of the shape
---@field negated? boolean
---@field cast? string the type that it is cast to
---@field uses? table<string|false, true> of a repeated parameter: the type families that it meets

---@class moonshard.ListItem
---@field span moonshard.Span
---@field cells moonshard.Span[]
---@field values (moonshard.Value|false)[]
---@field repeats boolean it holds a parameter that the statement uses more than once

---An IN, ARRAY or VALUES list. It is collapsed into a slot, or has fixed items, or is one array value.
---@class moonshard.List
---@field span moonshard.Span
---@field arity integer cells in a row; 0 when the items are not rows
---@field slot? integer
---@field items? moonshard.ListItem[]
---@field array? moonshard.Value
---@field cast? string the type that every item is cast to
---@field bound? boolean `array` is a parameter, not a literal
---@field constructor? boolean written as ARRAY[...], whose items choose their type alone

local function plain_type(type_name, dimensions)
  if type_name.typmods or #(type_name.arrayBounds or {}) ~= dimensions then return nil end
  return tree.builtin_name(type_name.names)
end

local function family_met(node)
  if node.tag == "TypeCast" then return canonical.family(plain_type(node.typeName, 0) or "") end
  local column = node.tag == "ColumnRef" and node.column
  while column and column.from do
    column = column.from
  end
  return column and column.definition and canonical.family(column.definition.type)
end

-- A parameter takes its type from its first use. In `price = $1 AND id = $1` that may round or trim the key.
local function parameter_uses(statement)
  if statement.parameter_uses then return statement.parameter_uses end
  local uses, counts = {}, {}
  local function visit(node, family)
    if node.tag == "ParamRef" then
      local number = node.number or 0
      counts[number], uses[number] = (counts[number] or 0) + 1, uses[number] or {}
      uses[number][node.family or family or false] = true
    end
    if node.tag == "A_Expr" and node.lexpr then
      family = family_met(node.lexpr) or family_met(node.rexpr)
    elseif node.tag ~= "List" then
      family = node.tag == "TypeCast" and family_met(node)
    end
    for _, child in ipairs(node) do
      visit(child, family)
    end
  end
  visit(statement.root)
  for number, count in pairs(counts) do
    if count == 1 then uses[number] = nil end
  end
  statement.parameter_uses = uses
  return uses
end

local function constant(statement, node)
  if node.isnull then return { word = "null" } end
  if node.boolval then return { word = node.boolval.boolval and "true" or "false" } end
  if not node.location then return nil end
  local span, negated = statement:span(node), false
  for i = span.first, span.last do
    local slot = statement.tokens.slot[i]
    if slot then return { slot = slot, negated = negated } end
    if statement.tokens.kind[i] == "operator" then negated = not negated end
  end
end

---@param statement moonshard.Statement
---@param node moonshard.Node
---@return moonshard.Value? value nil for any expression but a constant or parameter, perhaps cast once
function values.of(statement, node)
  if node.tag == "A_Const" then return constant(statement, node) end
  if node.tag == "SetToDefault" then return { word = "default" } end
  if node.tag == "ParamRef" then
    local slot = statement.tokens.slot[statement.token_at[node.location]] or nil
    return { slot = slot, uses = statement.params_repeat and parameter_uses(statement)[node.number] or nil }
  end
  if node.tag == "TypeCast" then
    local cast, value = plain_type(node.typeName, 0), values.of(statement, node.arg)
    if not cast or not value or value.cast then return nil end
    value.cast = cast
    return value
  end
  local is_plus = node.tag == "A_Expr" and not node.lexpr and tree.builtin_name(node.name) == "+"
  if is_plus and (node.rexpr.ival or node.rexpr.fval) then return values.of(statement, node.rexpr) end
end

local function holds_repeated(statement, nodes)
  local function is_repeated(node)
    return node.tag == "ParamRef" and parameter_uses(statement)[node.number]
  end
  return statement.params_repeat and tree.find(nodes, is_repeated) ~= nil
end

local function fixed_items(statement, list, rows)
  list.items = {}
  for i, span in ipairs(statement:split(list.span)) do
    local item = { span = span, cells = { span }, values = {}, repeats = holds_repeated(statement, rows[i]) }
    if list.arity > 0 then
      item.cells = statement:split({ first = statement.partner[span.last] + 1, last = span.last - 1 })
      if #rows[i] ~= list.arity or #item.cells ~= list.arity then return nil end
    end
    for j, node in ipairs(rows[i]) do
      item.values[j] = values.of(statement, node) or false
    end
    list.items[i] = item
  end
  return list
end

local function new_list(statement, span, rows, arity)
  local list, slot = { span = span, arity = arity }, statement.tokens.slot[span.first]
  if not slot or statement.slots[slot].kind ~= shape.LIST then return fixed_items(statement, list, rows) end
  list.slot = slot
  return statement.slots[slot].arity == arity and list or nil
end

---@param statement moonshard.Statement
---@param node moonshard.Node an IN or NOT IN expression
---@param arity integer
---@return moonshard.List?
function values.in_list(statement, node, arity)
  local rows = {}
  for i, item in ipairs(node.rexpr.items) do
    if arity > 0 and item.tag ~= "RowExpr" then return nil end
    rows[i] = arity > 0 and (item.args or {}) or { item }
  end
  return new_list(statement, statement:inside(statement.partner[statement:span(node).last]), rows, arity)
end

---@param statement moonshard.Statement
---@param node moonshard.Node the operand of ANY
---@return moonshard.List?
function values.array(statement, node)
  local cast
  if node.tag == "TypeCast" then
    cast, node = plain_type(node.typeName, 1), node.arg
    if not cast then return nil end
  end
  if node.tag == "ParamRef" or node.sval then
    local value = values.of(statement, node)
    return value and { span = statement:span(node), arity = 0, array = value, cast = cast, bound = not node.sval }
  end
  if node.tag ~= "A_ArrayExpr" or not node.elements then return nil end
  local rows = map(node.elements, function(element) return { element } end)
  local list = new_list(statement, statement:inside(statement.partner[statement:span(node).last]), rows, 0)
  if list then list.cast, list.constructor = cast, true end
  return list
end

---@param statement moonshard.Statement
---@param node moonshard.Node a SelectStmt that is a VALUES list
---@return moonshard.List? list nil when the rows differ in length
function values.rows(statement, node)
  local rows = map(node.valuesLists, function(row) return row.items end)
  local first = statement.token_at[node.valuesLists[1].at]
  while statement:word(first - 1) ~= "values" or statement.tokens.kind[first] ~= "(" do
    first = statement.enclosing[first]
  end
  local last = statement.partner[first]
  for _ = 2, #rows do
    last = statement.partner[last + 2]
  end
  return new_list(statement, { first = first, last = last }, rows, #rows[1])
end

return values
