-- Sends a UNION ALL, and the query that reads it, to the nodes of each arm in turn, with the other arms emptied.
--
--   before:             SELECT count(*) FROM (SELECT id FROM t_order UNION ALL SELECT id FROM t_event) q
--   nodes of t_order:   SELECT count(*) FROM (SELECT id FROM t_order_0
--                         UNION ALL (SELECT id FROM (SELECT NULL::integer AS id LIMIT 0) AS t_event LIMIT 0)) q
--   nodes of t_event:   the same, with the first arm emptied
--
-- The rules after this one then push aggregates, ORDER BY and LIMIT down as they do for one table.
-- The emptied arms stay in the text because a column's type and collation depend on all the arms: an integer may
-- become a float, or 'x' a date. This way every node resolves them as one PostgreSQL would, before it sorts or groups.
local colocation = require "moonshard.plan.analysis.colocation"
local derived_table = require "moonshard.plan.distributed.derived_table"
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local query_properties = require "moonshard.sql.query_properties"
local sequences = require "moonshard.plan.analysis.sequences"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local split_union_all = { matches = { query = true } }

-- Each arm's SQL repeats all the others, so the text grows with the square of their number.
local MAX_ARMS = 16

local function is_union_all(query)
  return query.arms and query.node.op == "SETOP_UNION" and query.node.all and not query.ctes[1]
end

local function is_bare_union_all(query)
  return is_union_all(query) and not query.node.sortClause and not query_properties.is_limited(query)
end

local function add_arms(union, into)
  for _, arm in ipairs(union.arms) do
    if is_bare_union_all(arm) then add_arms(arm, into) else into[#into + 1] = arm end
  end
  return into
end

-- The UNION ALL that a query is, or that is its only FROM item, as a subquery or a WITH query.
local function union_of(query)
  if is_union_all(query) then return query end
  local item, cte = query.kind == "select" and not query.from[2] and query.from[1], query.ctes[1]
  if not item or query.ctes[2] or item.cte ~= cte or (cte and cte.readers[2]) then return nil end
  local body = cte and cte.body or item.kind == "subquery" and item.body
  return body and is_bare_union_all(body) and body or nil
end

-- An emptied arm is parsed on the data sources of the other arms, which must know its types and functions.
local function can_empty(context, arm)
  local is_everywhere = true
  for _, item in ipairs(colocation.tables(arm)) do
    if not item.relation or item.system_column or item.hidden or item.whole_row or item.sampled then return false end
    if #item.table.sources < #context.rules.source_names then
      if inputs.has_own_columns(item) then return false end
      is_everywhere = false
    end
  end
  return is_everywhere or not tree.find(arm.node, inputs.may_give_own_type)
end

-- The tables that stay in an arm's SQL: its own, and the broadcast tables of the whole query.
local function named_by(arm, tables)
  local named = {}
  for _, item in ipairs(tables) do
    local is_own = arm.first_table <= item.index and item.index <= arm.last_table
    if is_own or item.table.kind == "broadcast" then named[#named + 1] = item end
  end
  return named
end

local function empty(context, arm, overrides)
  local span = layout.span(context.statement, arm)
  table.insert(overrides, template.token("replace", span, "(", span, " LIMIT 0)"))
  derived_table.empty_tables(context, arm, overrides)
end

---@param context moonshard.Context
---@param node moonshard.LogicalQuery
---@return moonshard.LogicalSharded?
function split_union_all.apply(context, node)
  local statement, query = context.statement, node.query
  local union = not statement.unpushed and union_of(query)
  if not union or query.node.lockingClause or sequences.source(context, query) then return nil end
  for _, sublink in ipairs(query.sublinks) do
    if not colocation.is_whole(sublink.query, {}) then return nil end
  end
  local arms, branches = add_arms(union, {}), {}
  if #arms > MAX_ARMS then return nil end
  for i, arm in ipairs(arms) do
    local distribution = inputs.stands_alone(arm) and inputs.can_carry_outputs(arm)
      and colocation.of_body(statement, arm)
    if not distribution or not can_empty(context, arm) then return nil end
    branches[i] = { distribution = distribution, overrides = {} }
  end
  local tables = colocation.tables(query)
  for i, branch in ipairs(branches) do
    branch.tables = named_by(arms[i], tables)
    for j, arm in ipairs(arms) do
      if i ~= j then empty(context, arm, branch.overrides) end
    end
  end
  return { kind = "sharded", query = query, branches = branches, arms = arms }
end

return split_union_all
