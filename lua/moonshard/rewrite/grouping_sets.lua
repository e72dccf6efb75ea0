-- In `SELECT a::int FROM t GROUP BY ROLLUP (a)`, PostgreSQL takes `a::int` for the key `a` if the cast changes nothing,
-- and shows it as NULL in the total row. Gathering rewrites columns and subqueries, which can change whether two
-- spellings match. This refuses the queries where it might.
local clock = require "moonshard.sql.clock"
local equality = require "moonshard.sql.equality"
local errors = require "moonshard.util.errors"
local items = require "moonshard.sql.items"
local query_properties = require "moonshard.sql.query_properties"
local scope = require "moonshard.sql.scope"
local tree = require "moonshard.sql.tree"
local word_set = require("moonshard.util.collections").word_set

local grouping_sets = {}

local TAKES_MODIFIER = word_set "numeric varchar bpchar timestamp timestamptz time timetz interval bit varbit"

local function last_name(names)
  return names[#names].sval
end

---@param what string
function grouping_sets.refuse(what)
  errors.refuse("grouping sets over gathered rows cannot tell whether %s is one of their keys: "
    .. "write it in one way, or compute the keys in a subquery", what)
end

-- The operand of a cast, COLLATE, `f(x)` or `(x).f`, any of which may be just a column. For the last two, also `f`.
local function unwrap(node)
  if node.tag == "TypeCast" or node.tag == "CollateClause" then return node.arg end
  if node.tag == "FuncCall" and node.args and #node.args == 1 then return node.args[1], last_name(node.funcname) end
  if node.tag == "A_Indirection" then return node.arg, node.indirection[1].sval or "" end
end

-- PostgreSQL reads `(t).a`, `a(t)` and a cast to the column's own type as the column itself.
---@return moonshard.Column? column
---@return moonshard.Item? whole_row
local function behind(node)
  if tree.is_reference(node) then return node.column and equality.under_joins(node.column), node.item end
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
---@param statement moonshard.Statement
---@param query moonshard.Query
---@return table<moonshard.Column, true> columns those that some key may be, though it does not name them plainly
function grouping_sets.columns(statement, query)
  local found, first_key = {}, {}
  for _, key in ipairs(query_properties.group_expressions(statement, query)) do
    -- `now()` is replaced by a subquery, and PostgreSQL does not match every copy of that to the key.
    if tree.find(key, clock.call_of) and not tree.find(key, tree.is_reference) then
      grouping_sets.refuse("the current time")
    end
    local column = behind(key)
    if column and not changes_type(query, key, column) then
      local first = first_key[column] or key
      local is_at_risk = turns_on_modifier(key, column) or turns_on_modifier(first, column)
      if is_at_risk and not equality.same(statement, key, first) then
        grouping_sets.refuse(('a cast of "%s"'):format(column.name))
      end
      first_key[column] = first
      if not tree.is_reference(key) then found[column] = true end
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

---To PostgreSQL, `(SELECT max(a) FROM u)` in the select list is the GROUP BY key `(SELECT max(u.a) FROM u)`. We replace
---each by its own rows, and they would no longer match. So subqueries that use the same names are refused.
---@param statement moonshard.Statement
---@param query moonshard.Query
---@param distinct moonshard.Query[] its subqueries outside WHERE, without repeats
function grouping_sets.check_subqueries(statement, query, distinct)
  local in_key = {}
  for _, key in ipairs(query_properties.group_expressions(statement, query)) do
    query_properties.each_own(key, function(node)
      if node.query then in_key[outline_of(node)] = node.query.repeats or node.query end
    end)
  end
  for _, body in ipairs(distinct) do
    if (in_key[outline_of(body.sublink)] or body) ~= body then grouping_sets.refuse("a subquery") end
  end
end

return grouping_sets
