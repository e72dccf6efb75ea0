-- Finds the expressions that fail on some values, and so must not see rows that PostgreSQL would keep from them.
-- In `CASE WHEN false THEN (SELECT 1 / n FROM t) END`, PostgreSQL never divides, but a subquery that we run first does.
local tree = require "moonshard.sql.tree"

local pushdown_safety = {}

local SAFE = {}
for name in ("= <> < <= > >= ~~ !~~ ~~* !~~* BETWEEN count sum avg min max now"):gmatch("%S+") do
  SAFE[name] = true
end

---@param node moonshard.Node
---@return boolean may_fail by itself, whatever its operands do
function pushdown_safety.can_fail(node)
  local name = node.tag == "A_Expr" and node.name or node.tag == "FuncCall" and node.funcname
  if name then return not SAFE[tree.builtin_name(name)] end
  return node.tag == "TypeCast" and node.arg.tag ~= "A_Const" and node.arg.tag ~= "ParamRef"
end

local function may_fail_within(node)
  return pushdown_safety.can_fail(node) or node.subLinkType == "EXPR_SUBLINK" or node.tag == "RowExpr"
end

---Whether a part that runs ahead could fail, or give anonymous records, where the whole statement would not.
---@param statement moonshard.Statement
---@return boolean
function pushdown_safety.may_fail_early(statement)
  local top = statement.query --[[@as moonshard.Query]]
  -- PostgreSQL applies what it can of HAVING before it aggregates.
  if (top.node.havingClause or top.node.distinctClause) and tree.find(top.node, may_fail_within) then return true end
  for _, query in ipairs(top.children) do
    local is_list = query == top.source and query.kind == "values" and not query.children[1]
    if not is_list and tree.find(query.node, may_fail_within) then return true end
  end
  return false
end

return pushdown_safety
