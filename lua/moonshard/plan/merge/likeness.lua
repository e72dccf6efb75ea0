-- In grouping sets a key is NULL wherever a set lacks it, so the answer depends on which expressions are the same key.
-- PostgreSQL decides that once names and types are resolved. This tells where comparing the text could miss one.
local equality = require "moonshard.sql.equality"
local errors = require "moonshard.errors"
local items = require "moonshard.sql.items"
local scope = require "moonshard.sql.scope"
local traits = require "moonshard.sql.traits"
local tree = require "moonshard.sql.tree"

local likeness = {}

local TAKES_FIELD = { date_trunc = true, date_part = true, extract = true }
local CLOCKS = { now = true, transaction_timestamp = true, statement_timestamp = true }
local TAKES_MODIFIER = {}
for name in ("numeric varchar bpchar timestamp timestamptz time timetz interval bit varbit"):gmatch("%S+") do
  TAKES_MODIFIER[name] = true
end

local function last_name(names)
  return names[#names].sval
end

---What every spelling of an expression has: its columns' names and its date fields. Nil if that is not known.
---@return table<string, true>?
local function marks_of(view, expression)
  local marks, is_known = {}, true
  tree.walk(expression, function(node)
    if node.tag == "ColumnRef" then
      is_known = is_known and node.column ~= nil
      if node.column then marks["column " .. node.column.name] = true end
    elseif node.funcname and node.args and TAKES_FIELD[tree.builtin_name(node.funcname)] then
      local field = view:string(node.args[1])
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

local function is_reference(node)
  return node.tag == "ColumnRef"
end

local function is_sublink(node)
  return node.query
end

local function is_stored(node)
  local column = node.column and equality.unjoined(node.column)
  return column and column.item and column.item.kind == "table"
end

---Whether two keys may be one, or an expression that is computed from one key, or from none, may be another.
---@param view moonshard.View
---@param keys { node: moonshard.Node, column: string }[] those that are known to be the same share a `column`
---@param is_operand table<string, true> by `column`
---@return boolean
function likeness.is_in_doubt(view, keys, is_operand)
  local marks = {}
  for i, key in ipairs(keys) do
    if not tree.find(key.node, is_reference) or tree.find(key.node, is_sublink) then return true end
    marks[i] = marks_of(view, key.node)
  end
  view:spend(#keys * #keys)
  for i, inner in ipairs(keys) do
    for j, outer in ipairs(keys) do
      local is_settled = inner.column == outer.column or is_stored(inner.node) and is_stored(outer.node)
      local may_be_inside = not is_settled and may_hold(marks[j], marks[i])
      if may_be_inside and (is_operand[inner.column] or may_hold(marks[i], marks[j])) then return true end
    end
  end
  return false
end

---@param what string
function likeness.refuse(what)
  errors.refuse("grouping sets over gathered rows cannot tell whether %s is one of their keys: "
    .. "write it in one way, or compute the keys in a subquery", what)
end

local function key_expressions(view, query)
  local keys = traits.group_keys(query)
  for i, key in ipairs(keys) do
    local output = traits.output_of(view, query, key)
    keys[i] = output and output.expression or key
  end
  return keys
end

-- The operand of what may change nothing; for a call or a field selection, also its name.
local function unwrap(node)
  if node.tag == "TypeCast" or node.tag == "CollateClause" then return node.arg end
  if node.tag == "FuncCall" and node.args and #node.args == 1 then return node.args[1], last_name(node.funcname) end
  if node.tag == "A_Indirection" then return node.arg, node.indirection[1].sval or "" end
end

-- PostgreSQL reads `(t).a`, `a(t)` and a cast to the column's own type as the column itself.
---@return moonshard.Column? column
---@return moonshard.Item? whole_row
local function behind(node)
  if is_reference(node) then return node.column and equality.under_joins(node.column), node.item end
  local inner, name = unwrap(node)
  if not inner then return nil end
  local column, row = behind(inner)
  if not name then return column, row end
  if column then return column.definition and column.definition.type == name and column or nil end
  local field = row and scope.column_of(row, name)
  return field and equality.under_joins(field)
end

-- A gathered column has no type modifier, and so differs from the stored one in which casts change it.
local function turns_on_modifier(key, column)
  local name, definition = key.tag == "TypeCast" and last_name(key.typeName.names), column.definition
  return TAKES_MODIFIER[name] and (not definition or definition.type == name and definition.typmod >= 0)
end

-- The shared time is written as a constant, and PostgreSQL matches no expression to a constant key.
local function reads_clock(node)
  if node.tag == "SQLValueFunction" then return node.op:find("TIME") or node.op:find("DATE") end
  return node.funcname and CLOCKS[tree.builtin_name(node.funcname)]
end

local function is_merged(query, column)
  local found = false
  items.each(query.from, function(item)
    for _, sides in ipairs(item.merged or {}) do
      found = found or equality.under_joins(sides[1]) == column or equality.under_joins(sides[2]) == column
    end
  end)
  return found
end

-- A column that USING merged may be the stored one with any cast.
local function changes_type(query, key, column)
  local definition = column.definition
  if key.tag ~= "TypeCast" or key.typeName.arrayBounds or not definition or definition.domain then return false end
  return last_name(key.typeName.names) ~= definition.type and not is_merged(query, column)
end

---Refuses keys that mean something else over gathered rows.
---@param view moonshard.View
---@param query moonshard.Query
---@return table<moonshard.Column, true> columns those that some key may be, though it does not name them plainly
function likeness.disguised_columns(view, query)
  local found, first_key = {}, {}
  for _, key in ipairs(key_expressions(view, query)) do
    if tree.find(key, reads_clock) and not tree.find(key, is_reference) then likeness.refuse("the current time") end
    local column = behind(key)
    if column and not changes_type(query, key, column) then
      local first = first_key[column] or key
      local is_at_risk = turns_on_modifier(key, column) or turns_on_modifier(first, column)
      if is_at_risk and not equality.same(view, key, first) then
        likeness.refuse(('a cast of "%s"'):format(column.name))
      end
      first_key[column] = first
      if not is_reference(key) then found[column] = true end
    end
  end
  return found
end

local function outline_of(sublink)
  local parts = { sublink.subLinkType }
  tree.walk(sublink, function(node)
    local names = node.fields or node.funcname or node.tag == "A_Expr" and node.name
    parts[#parts + 1] = node.relname or names and last_name(names) or nil
  end)
  return table.concat(parts, " ")
end

---Refuses a subquery that may be a key in another spelling, since each is replaced by itself.
---@param view moonshard.View
---@param query moonshard.Query
---@param distinct moonshard.Query[] its subqueries outside WHERE, without repeats
function likeness.check_subqueries(view, query, distinct)
  local in_key = {}
  for _, key in ipairs(key_expressions(view, query)) do
    traits.each_own(key, function(node)
      if node.query then in_key[outline_of(node)] = node.query.repeats or node.query end
    end)
  end
  for _, body in ipairs(distinct) do
    if (in_key[outline_of(body.sublink)] or body) ~= body then likeness.refuse("a subquery") end
  end
end

return likeness
