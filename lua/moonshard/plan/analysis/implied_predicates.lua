-- Finds, for each table, what holds in every result row that one of its rows contributes to.
-- A row that contradicts its table's facts can be left unread without changing the answer.
local columns = require "moonshard.sql.columns"
local predicate_tree = require "moonshard.plan.analysis.predicate_tree"
local tree = require "moonshard.sql.tree"

local implied_predicates = {}

---@alias moonshard.Facts moonshard.Formula[]

local NONE = {}

-- Gives `a` itself when `b` adds nothing, so that a chain of joins shares one list, and what is noted on it.
local function union(view, a, b)
  if not a[1] or not b[1] or a == b then return a[1] and a or b end
  view:spend(#a + #b)
  local both, listed = a, {}
  for i = 1, #a do listed[a[i]] = true end
  for _, fact in ipairs(b) do
    if not listed[fact] then
      if both == a then both = table.move(a, 1, #a, 1, {}) end
      both[#both + 1], listed[fact] = fact, true
    end
  end
  return both
end

local function add(list, fact)
  if fact and fact.op == "and" then
    for _, part in ipairs(fact) do
      add(list, part)
    end
  else
    list[#list + 1] = fact
  end
  return list
end

local function stated(view, predicate)
  if not predicate then return NONE end
  predicate.stated = predicate.stated or add({}, predicate_tree.of(view, predicate))
  return predicate.stated
end

local function join_condition(view, join)
  if not join.condition then
    local merged = {}
    for _, sides in ipairs(join.merged) do
      add(merged, predicate_tree.same(columns.base(sides[1]), columns.base(sides[2])))
    end
    join.condition = union(view, merged, stated(view, join.node.quals))
  end
  return join.condition
end

local holding_in

-- What is true of every row that a FROM item yields.
local function holding(view, item)
  if item.holding then return item.holding end
  local found = NONE
  if item.kind == "join" and item.join ~= "full" then
    found = holding(view, item.join == "right" and item.right or item.left)
    if item.join == "inner" then
      found = union(view, union(view, found, holding(view, item.right)), join_condition(view, item))
    end
  elseif columns.is_transparent(item.body) and not item.body.correlated then
    found = holding_in(view, item.body)
  end
  item.holding = found
  return found
end

function holding_in(view, query)
  if not query.holding then
    query.holding = stated(view, query.node.whereClause)
    for _, item in ipairs(query.from) do
      query.holding = union(view, query.holding, holding(view, item))
    end
  end
  return query.holding
end

local visit_query

local function visit_item(view, item, known)
  item.facts = known
  if item.kind == "join" then
    local on = union(view, known, join_condition(view, item))
    local left, right = holding(view, item.left), holding(view, item.right)
    item.matched = union(view, union(view, on, left), right)
    local inner = item.join == "inner"
    visit_item(view, item.left, (inner or item.join == "right") and item.matched or known)
    visit_item(view, item.right, (inner or item.join == "left") and item.matched or known)
  elseif item.kind == "subquery" or columns.is_transparent(item.body) then
    visit_query(view, item.body, known)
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

function visit_query(view, query, inherited)
  if query.facts then return end
  local known = union(view, inherited, holding_in(view, query))
  query.facts = known
  for _, item in ipairs(query.from) do
    visit_item(view, item, known)
  end
  for _, conjunct in ipairs(query.sublinks[1] and tree.conjuncts(query.node.whereClause) or NONE) do
    tree.walk(conjunct, function(node)
      if node.query then
        visit_query(view, node.query, node == conjunct and union(view, known, semi_join(node)) or known)
      end
      return node.tag ~= "SelectStmt"
    end)
  end
  -- An aggregate yields a row though WHERE lets none through, and then what WHERE says of outer columns is untrue.
  for _, sublink in ipairs(query.sublinks) do
    visit_query(view, sublink.query, query.correlated and inherited or known)
  end
  for _, arm in ipairs(query.arms or NONE) do
    visit_query(view, arm, inherited)
  end
end

---Sets `facts` on every query and FROM item, and `matched` (what holds for a pair of rows) on every join.
---@param view moonshard.Statement
function implied_predicates.find(view)
  for _, query in ipairs(view.queries) do
    if not (query.cte and columns.is_transparent(query)) then visit_query(view, query, NONE) end
  end
  for _, query in ipairs(view.queries) do
    visit_query(view, query, NONE)
  end
end

local function root_of(parents, column)
  while parents[column] do
    parents[column] = parents[parents[column]] or parents[column] -- halves the path
    column = parents[column]
  end
  return column
end

---@param known moonshard.Facts
---@param a moonshard.Column?
---@param b moonshard.Column?
---@return boolean equal the facts make the two columns equal
function implied_predicates.equate(known, a, b)
  if not a or not b or a == b then return a ~= nil and a == b end
  if not known[1] then return false end
  local memo = known --[[@as table]]
  if not memo.parents then
    memo.parents = {}
    for _, fact in ipairs(known) do
      if fact.op == "same" then
        local first, second = root_of(memo.parents, fact[1]), root_of(memo.parents, fact[2])
        if first ~= second then memo.parents[first] = second end
      end
    end
  end
  return root_of(memo.parents, a) == root_of(memo.parents, b)
end

return implied_predicates
