-- Finds, for each table, the predicates that a row must pass to have any effect on the answer.
--   FROM a LEFT JOIN b ON a.id = b.id WHERE a.id = 7   implies id = 7 for both a and b
--   FROM a LEFT JOIN b ON a.id = 7                     implies nothing for a, whose other rows are kept
local columns = require "moonshard.sql.columns"
local predicate_tree = require "moonshard.plan.analysis.predicate_tree"
local tree = require "moonshard.sql.tree"

local implied_predicates = {}

---@alias moonshard.Predicates moonshard.PredicateTree[]

local NONE = {}

-- Gives `a` itself when `b` adds nothing, so that a chain of joins shares one list, and what is noted on it.
local function union(statement, a, b)
  if not a[1] or not b[1] or a == b then return a[1] and a or b end
  statement:spend(#a + #b)
  local both, listed = a, {}
  for i = 1, #a do listed[a[i]] = true end
  for _, part in ipairs(b) do
    if not listed[part] then
      if both == a then both = table.move(a, 1, #a, 1, {}) end
      both[#both + 1], listed[part] = part, true
    end
  end
  return both
end

local function add(list, part)
  if part and part.op == "and" then
    for _, operand in ipairs(part) do
      add(list, operand)
    end
  else
    list[#list + 1] = part
  end
  return list
end

local function stated(statement, predicate)
  if not predicate then return NONE end
  predicate.stated = predicate.stated or add({}, predicate_tree.of(statement, predicate))
  return predicate.stated
end

local function join_condition(statement, join)
  if not join.condition then
    local merged = {}
    for _, sides in ipairs(join.merged) do
      add(merged, predicate_tree.same(columns.base(sides[1]), columns.base(sides[2])))
    end
    join.condition = union(statement, merged, stated(statement, join.node.quals))
  end
  return join.condition
end

local holding_in

-- What is true of every row that a FROM item yields.
local function holding(statement, item)
  if item.holding then return item.holding end
  local found = NONE
  if item.kind == "join" and item.join ~= "full" then
    found = holding(statement, item.join == "right" and item.right or item.left)
    if item.join == "inner" then
      found = union(statement, union(statement, found, holding(statement, item.right)), join_condition(statement, item))
    end
  elseif columns.is_transparent(item.body) and not item.body.correlated then
    found = holding_in(statement, item.body)
  end
  item.holding = found
  return found
end

function holding_in(statement, query)
  if not query.holding then
    query.holding = stated(statement, query.node.whereClause)
    for _, item in ipairs(query.from) do
      query.holding = union(statement, query.holding, holding(statement, item))
    end
  end
  return query.holding
end

local visit_query

local function visit_item(statement, item, known)
  item.implied = known
  if item.kind == "join" then
    local on = union(statement, known, join_condition(statement, item))
    local left, right = holding(statement, item.left), holding(statement, item.right)
    item.matched = union(statement, union(statement, on, left), right)
    local inner = item.join == "inner"
    visit_item(statement, item.left, (inner or item.join == "right") and item.matched or known)
    visit_item(statement, item.right, (inner or item.join == "left") and item.matched or known)
  elseif item.kind == "subquery" or columns.is_transparent(item.body) then
    visit_query(statement, item.body, known)
  end
end

-- `a IN (SELECT b ...)` needs only the rows where b = a.
local function semi_join(sublink)
  local operator = sublink.operName and tree.builtin_name(sublink.operName) or "="
  local query, found = sublink.query, {}
  if sublink.subLinkType ~= "ANY_SUBLINK" or operator ~= "=" or not columns.is_transparent(query) or query.open then
    return found
  end
  local test = sublink.testexpr
  for i, cell in ipairs(test.tag == "RowExpr" and test.args or { test }) do
    local output = query.outputs[i]
    if tree.is_star(cell) or not output then break end
    local inner = output.from and output.from.item.query == query and columns.base(output.from)
    add(found, predicate_tree.same(columns.of(cell), inner or nil))
  end
  return found
end

function visit_query(statement, query, inherited)
  if query.implied then return end
  local known = union(statement, inherited, holding_in(statement, query))
  query.implied = known
  for _, item in ipairs(query.from) do
    visit_item(statement, item, known)
  end
  for _, conjunct in ipairs(query.sublinks[1] and tree.conjuncts(query.node.whereClause) or NONE) do
    tree.walk(conjunct, function(node)
      if node.query then
        visit_query(statement, node.query, node == conjunct and union(statement, known, semi_join(node)) or known)
      end
      return node.tag ~= "SelectStmt"
    end)
  end
  -- `(SELECT count(*) + (subquery) FROM b WHERE a.id = 7)` gives a row for every a, so a.id = 7 is not passed on.
  for _, sublink in ipairs(query.sublinks) do
    visit_query(statement, sublink.query, query.correlated and inherited or known)
  end
  for _, arm in ipairs(query.arms or NONE) do
    visit_query(statement, arm, inherited)
  end
end

---Sets `implied` on every query and FROM item, and `matched` (what holds for a pair of rows) on every join.
---@param statement moonshard.Statement
function implied_predicates.find(statement)
  for _, query in ipairs(statement.queries) do
    if not (query.cte and columns.is_transparent(query)) then visit_query(statement, query, NONE) end
  end
  for _, query in ipairs(statement.queries) do
    visit_query(statement, query, NONE)
  end
end

local function root_of(parents, column)
  while parents[column] do
    parents[column] = parents[parents[column]] or parents[column] -- halves the path
    column = parents[column]
  end
  return column
end

---@param known moonshard.Predicates
---@param a moonshard.Column?
---@param b moonshard.Column?
---@return boolean equal the predicates make the two columns equal
function implied_predicates.equate(known, a, b)
  if not a or not b or a == b then return a ~= nil and a == b end
  if not known[1] then return false end
  local memo = known --[[@as table]]
  if not memo.parents then
    memo.parents = {}
    for _, part in ipairs(known) do
      if part.op == "same" then
        local first, second = root_of(memo.parents, part[1]), root_of(memo.parents, part[2])
        if first ~= second then memo.parents[first] = second end
      end
    end
  end
  return root_of(memo.parents, a) == root_of(memo.parents, b)
end

return implied_predicates
