-- Reads a predicate as AND and OR over the tests that routing understands.
-- What is not understood counts as true, so the tree may pass more rows but never fewer:
-- `id = 1 AND f(x)` gives `id = 1`, and `id = 1 OR f(x)` gives nothing. Every test rejects NULL.
local any = require("moonshard.util.collections").any
local columns = require "moonshard.sql.columns"
local tree = require "moonshard.sql.tree"
local values = require "moonshard.sql.values"

local predicate_tree = {}

---@class moonshard.PredicateTree
---@field op "and"|"or"|"same"|"equal"|"above"|"below"|"list"
---@field [integer] moonshard.PredicateTree|moonshard.Column the operands; for "same", two equal columns
---@field column? moonshard.Column
---@field value? moonshard.Value
---@field strict? boolean the bound itself is excluded
---@field columns? (moonshard.Column|false)[] what a list's cells are compared with
---@field list? moonshard.List

local TESTS = {
  ["="] = { "equal", "equal" },
  [">"] = { "above", "below", strict = true },
  [">="] = { "above", "below" },
  ["<"] = { "below", "above", strict = true },
  ["<="] = { "below", "above" },
}

---@param a moonshard.Column?
---@param b moonshard.Column?
---@return moonshard.PredicateTree?
function predicate_tree.same(a, b)
  if a and b and columns.are_comparable(a, b) then return { op = "same", a, b } end
end

local function compare(statement, operator, left, right)
  local test = TESTS[operator]
  if not test or not left then return nil end
  if operator == "=" and left.tag == "RowExpr" and right.tag == "RowExpr" then
    local all = { op = "and" }
    for i, cell in ipairs(left.args or {}) do
      if tree.is_star(cell) or not (right.args and right.args[i]) or tree.is_star(right.args[i]) then break end
      all[#all + 1] = compare(statement, "=", cell, right.args[i])
    end
    return all
  end
  local a, b = columns.of(left), columns.of(right)
  if a and b then return operator == "=" and predicate_tree.same(a, b) or nil end
  local value = (a or b) and values.of(statement, a and right or left)
  return value and { op = test[a and 1 or 2], column = a or b, value = value, strict = test.strict }
end

local function membership(statement, node)
  local left, compared = node.lexpr, {}
  for i, cell in ipairs(left.tag == "RowExpr" and left.args or { left }) do
    if tree.is_star(cell) then return nil end
    compared[i] = columns.of(cell) or false
  end
  local list
  if node.kind == "AEXPR_IN" then
    list = values.in_list(statement, node, left.tag == "RowExpr" and #compared or 0)
  elseif left.tag ~= "RowExpr" then
    list = values.array(statement, node.rexpr)
  end
  return list and { op = "list", columns = compared, list = list }
end

local function between(statement, node)
  local all, bounds = { op = "and" }, node.rexpr.items
  all[#all + 1] = compare(statement, ">=", node.lexpr, bounds[1])
  all[#all + 1] = compare(statement, "<=", node.lexpr, bounds[2])
  return all
end

local function equalities_in(part, found)
  if part.op == "same" then found[#found + 1] = part end
  for i = 1, part.op == "and" and #part or 0 do equalities_in(part[i], found) end
  return found
end

-- `(a.x = b.x AND a.y = 1) OR (a.x = b.x AND a.y = 2)` joins on x, whichever arm holds.
local function with_common_equalities(statement, arms)
  local common = equalities_in(arms[1], { op = "and" })
  for i = 2, #arms do
    if not common[1] then return arms end
    local own, kept = equalities_in(arms[i], {}), { op = "and" }
    statement:spend(#common * #own)
    for _, same in ipairs(common) do
      kept[#kept + 1] = any(own, function(other)
        return other[1] == same[1] and other[2] == same[2] or other[1] == same[2] and other[2] == same[1]
      end) and same or nil
    end
    common = kept
  end
  common[#common + 1] = arms
  return common[2] and common or arms
end

---@param statement moonshard.Statement
---@param node moonshard.Node
---@return moonshard.PredicateTree? tree nil when the predicate says nothing of use
function predicate_tree.of(statement, node)
  if node.boolop == "AND_EXPR" or node.boolop == "OR_EXPR" then
    local joined = { op = node.boolop == "AND_EXPR" and "and" or "or" }
    for _, operand in ipairs(node.args) do
      local part = predicate_tree.of(statement, operand)
      if not part and joined.op == "or" then return nil end
      joined[#joined + 1] = part
    end
    return joined.op == "or" and with_common_equalities(statement, joined) or joined
  end
  if node.tag ~= "A_Expr" then return nil end
  local operator = tree.builtin_name(node.name)
  if node.kind == "AEXPR_OP" then return compare(statement, operator, node.lexpr, node.rexpr) end
  if node.kind == "AEXPR_BETWEEN" then return between(statement, node) end
  local is_list = node.kind == "AEXPR_IN" or node.kind == "AEXPR_OP_ANY"
  if operator == "=" and is_list then return membership(statement, node) end
end

return predicate_tree
