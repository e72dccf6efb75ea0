-- Chooses the conditions that a shard can apply to a FROM item before its rows are gathered.
-- They all stay in the final query too, so a filter only has to keep every row that matters.
local columns = require "moonshard.sql.columns"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local is_reference = require("moonshard.sql.tree").is_reference
local pushdown_safety = require "moonshard.plan.distributed.pushdown_safety"
local query_properties = require "moonshard.sql.query_properties"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local filters = {}

-- What trying a condition on a table costs, for `Statement:spend`.
local CONDITION_STEPS = 8

---A condition in force at a FROM item.
---@class moonshard.Condition
---@field node moonshard.Node
---@field needs_strict? boolean an outer join between it and the item turns missing rows into nulls

local COMPARISONS = { ["="] = true, ["<>"] = true, ["<"] = true, ["<="] = true, [">"] = true, [">="] = true }
local STRICT_KINDS = { AEXPR_IN = true, AEXPR_LIKE = true, AEXPR_ILIKE = true, AEXPR_BETWEEN = true }

-- A test such as `a > 5` or `a IN (1, 2)`. It is never true of NULL, so it may pass below an outer join. It gives one
-- answer for equal values, so with `a = b` it may be applied to b too.
local function is_plain_test(node)
  if node.boolop == "AND_EXPR" or node.boolop == "OR_EXPR" then
    for _, operand in ipairs(node.args) do
      if not is_plain_test(operand) then return false end
    end
    return true
  end
  if node.tag == "NullTest" then return node.nulltesttype == "IS_NOT_NULL" and is_reference(node.arg) end
  if node.tag ~= "A_Expr" or not node.lexpr then return false end
  local compares = COMPARISONS[tree.builtin_name(node.name)]
  if node.kind == "AEXPR_OP" and compares and is_reference(node.rexpr) then
    return is_reference(node.lexpr) or not tree.find(node.lexpr, is_reference)
  end
  local known = STRICT_KINDS[node.kind] or (compares and (node.kind == "AEXPR_OP" or node.kind == "AEXPR_OP_ANY"))
  return known and is_reference(node.lexpr) and not tree.find(node.rexpr, is_reference)
end

---@param list moonshard.Condition[]
---@param predicate moonshard.Node?
---@return moonshard.Condition[] list a new one, with the predicate's conjuncts
function filters.with(list, predicate)
  local longer = table.move(list, 1, #list, 1, {})
  for _, node in ipairs(tree.conjuncts(predicate)) do
    longer[#longer + 1] = { node = node }
  end
  return longer
end

---@param list moonshard.Condition[] those in force at a join
---@param join moonshard.Item
---@param side "left"|"right"
---@return moonshard.Condition[] list those in force at one of its sides
function filters.below(list, join, side)
  if join.join == side then return list end
  local kept = list
  if join.join ~= "inner" then
    kept = {}
    for i, condition in ipairs(list) do
      kept[i] = { node = condition.node, needs_strict = true }
    end
  end
  return join.join == "full" and kept or filters.with(kept, join.node.quals)
end

-- The column of `JOIN ... USING (id)` can be read as one side's only if the join does not change its type.
local function as_stored(column)
  while column.from and column.item.kind == "join" do
    local sides = column.sides
    if sides and not columns.are_comparable(columns.base(sides[1]), columns.base(sides[2])) then break end
    column = column.from
  end
  return column
end

-- Equal values of these types can differ, as 1.0 and 1.00 or 'Ann' and 'ANN' do, so one cannot stand for the other.
local HAS_SPELLINGS = { numeric = true, bpchar = true, citext = true }

local function equal_column(item, column)
  local base = columns.base(column)
  for _, own in ipairs(item.kind == "table" and base.definition and item.columns or {}) do
    local ours, theirs = own.definition, base.definition
    local alike = ours and theirs and ours.type == theirs.type and ours.collation == theirs.collation
    if alike and not HAS_SPELLINGS[ours.type] and implied_predicates.equate(item.implied, own, base) then return own end
  end
end

---Writes a condition in terms of the given items' columns.
---@param statement moonshard.Statement
---@param node moonshard.Node
---@param name_of fun(column: moonshard.Column): string? SQL for a column that the shard has
---@param overrides moonshard.Token[]
---@return boolean written false if it needs anything else
function filters.write(statement, node, name_of, overrides)
  local tokens, usable = {}, true
  query_properties.each_own(node, function(part)
    if statement.unpushed and pushdown_safety.can_fail(part) then
      usable = false
    elseif part.tag == "ColumnRef" then
      local name = part.column and name_of(as_stored(part.column))
      usable = usable and name ~= nil
      tokens[#tokens + 1] = usable and template.token("replace", statement:span(part), name) or nil
    elseif part.tag == "SubLink" then
      usable = usable and part.query.materialized
    elseif part.routine then
      local routine = part.routine
      usable = usable and not (routine.volatile or routine.aggregate or (routine.stable and not routine.builtin))
    end
    return usable
  end)
  if usable then table.move(tokens, 1, #tokens, #overrides + 1, overrides) end
  return usable == true
end

-- The part of a condition that the shard can test. Of `(a.x = 1 AND b.y = 2) OR a.x = 3`, a gets `a.x = 1 OR a.x = 3`.
local function implied(statement, node, name_of, overrides)
  if filters.write(statement, node, name_of, overrides) then return { "(", statement:span(node), ")" } end
  if node.boolop ~= "AND_EXPR" and node.boolop ~= "OR_EXPR" then return nil end
  local pieces, joiner = { "(" }, node.boolop == "OR_EXPR" and " OR " or " AND "
  for _, operand in ipairs(node.args) do
    local part = implied(statement, operand, name_of, overrides)
    if not part and node.boolop == "OR_EXPR" then return nil end
    if part and pieces[2] then pieces[#pieces + 1] = joiner end
    table.move(part or {}, 1, #(part or {}), #pieces + 1, pieces)
  end
  pieces[#pieces + 1] = ")"
  return pieces[3] and pieces or nil
end

---@param statement moonshard.Statement
---@param item moonshard.Item
---@param list moonshard.Condition[] those in force at it
---@param name_of fun(column: moonshard.Column): string SQL for one of its columns
---@param overrides moonshard.Token[]
---@return moonshard.Piece[][] filters
function filters.of(statement, item, list, name_of, overrides)
  local function own_name(column)
    return column.item == item and name_of(column) or nil
  end
  local function equal_name(column)
    local own = column.item == item and column or equal_column(item, column)
    return own and name_of(own)
  end
  local found = {}
  statement:spend(CONDITION_STEPS * #list)
  for _, condition in ipairs(list) do
    local is_plain = is_plain_test(condition.node)
    local joins = condition.node.lexpr and condition.node.rexpr.column and condition.node.lexpr.column
    if (is_plain or not condition.needs_strict) and tree.find(condition.node, is_reference) then
      found[#found + 1] = implied(statement, condition.node, is_plain and not joins and equal_name or own_name,
        overrides)
    end
  end
  return found
end

return filters
