-- In grouping sets a key is NULL wherever a set lacks it, so the answer depends on which expressions are the same key.
-- `a` and `a::int` can be one key to PostgreSQL, which compares them after resolving names and types. We compare
-- their text, so this file finds the queries where we could be wrong. Those are gathered.
local equality = require "moonshard.sql.equality"
local tree = require "moonshard.sql.tree"

local grouping_sets = {}

local TAKES_FIELD = { date_trunc = true, date_part = true, extract = true }

---What every spelling of an expression has: its columns' names and its date fields. Nil if that is not known.
---@return table<string, true>?
local function marks_of(statement, expression)
  local marks, is_known = {}, true
  tree.walk(expression, function(node)
    if tree.is_reference(node) then
      is_known = is_known and node.column ~= nil
      if node.column then marks["column " .. node.column.name] = true end
    elseif node.funcname and node.args and TAKES_FIELD[tree.builtin_name(node.funcname)] then
      local field = statement:string(node.args[1])
      is_known = is_known and field ~= nil
      if field then marks["field " .. field] = true end
    end
  end)
  return is_known and marks or nil
end

local function may_hold(outer, inner)
  for mark in pairs(outer and inner or {}) do
    if not outer[mark] then return false end
  end
  return true
end

local function is_sublink(node)
  return node.query
end

local function is_stored(node)
  local column = node.column and equality.unjoined(node.column)
  return column and column.item and column.item.kind == "table"
end

---Whether two keys may be one, or an expression that is computed from one key, or from none, may be another.
---@param statement moonshard.Statement
---@param keys { node: moonshard.Node, column: string }[] those that are known to be the same share a `column`
---@param is_operand table<string, true> by `column`
---@return boolean
function grouping_sets.is_in_doubt(statement, keys, is_operand)
  local marks = {}
  for i, key in ipairs(keys) do
    if not tree.find(key.node, tree.is_reference) or tree.find(key.node, is_sublink) then return true end
    marks[i] = marks_of(statement, key.node)
  end
  statement:spend(#keys * #keys)
  for i, inner in ipairs(keys) do
    for j, outer in ipairs(keys) do
      local is_settled = inner.column == outer.column or is_stored(inner.node) and is_stored(outer.node)
      local may_be_inside = not is_settled and may_hold(marks[j], marks[i])
      if may_be_inside and (is_operand[inner.column] or may_hold(marks[i], marks[j])) then return true end
    end
  end
  return false
end

return grouping_sets
