-- Plans a query over several nodes: the rules decide on a logical plan, and then its operators are written.
local any = require("moonshard.util.collections").any
local colocation = require "moonshard.plan.analysis.colocation"
local derived_table = require "moonshard.plan.distributed.derived_table"
local emit = require "moonshard.plan.distributed.emit"
local inputs = require "moonshard.plan.distributed.inputs"
local pushdown_safety = require "moonshard.plan.distributed.pushdown_safety"
local query_properties = require "moonshard.sql.query_properties"
local rules = require "moonshard.plan.distributed.rules"
local subqueries = require "moonshard.plan.distributed.subqueries"

local distributed = {}

---@param context moonshard.Context after `distributed.prepare`
---@param query moonshard.Query one that stands alone, but for `with`
---@param with? moonshard.Piece[] the WITH queries that it reads, none of which reads a table
---@return moonshard.Operator
function distributed.operator(context, query, with)
  with = with and with[1] and with or nil
  local decided = not with and rules.push_down(context, query)
    or rules.join(context, { kind = "query", query = query, with = with })
  return emit.operator(context, decided)
end

local function sorts_distinct(call)
  return call.agg_distinct and call.agg_order
end

-- Whether the query is valid only if some of its expressions equal others.
local function matches_expressions(query)
  local node, is_name = query.node, {}
  if node.groupClause or node.distinctClause and node.sortClause then return true end
  for _, output in ipairs((node.sortClause or node.distinctClause) and query.outputs or {}) do
    if is_name[output.name] then return true end
    is_name[output.name] = true
  end
  return any(query.properties.aggregates, sorts_distinct)
end

---Starts the plan of a statement that spans nodes.
---@param context moonshard.Context
---@param keeps_subqueries? boolean none is replaced by rows that are read first
---@return moonshard.DistributedPlan plan to which the caller adds its `operator`
function distributed.prepare(context, keeps_subqueries)
  local statement = context.statement
  query_properties.find(statement, context.catalog)
  local plan = { kind = "distributed", domains = inputs.has_own_types(statement) or nil }
  plan.collations = plan.domains or inputs.has_collations(statement)
  -- A repeated parameter takes its type from its first use, which may end up in another piece of SQL.
  plan.probe = statement.params_repeat and not statement.query.target and derived_table.probe(context) or nil
  plan.matches_expressions = any(statement.queries, matches_expressions) or nil
  plan.may_fail_early = not statement.unpushed and pushdown_safety.may_fail_early(statement) or nil
  if keeps_subqueries then return plan end
  subqueries.share_repeats(context)
  if not statement.unpushed then plan.reads_first = subqueries.run_first(context, distributed.operator) end
  return plan
end

---Replaces all that a write reads, but its target and broadcast tables, by rows that are fetched first.
---@param context moonshard.Context
---@param query moonshard.Query
---@param is_shared boolean several nodes will run the write, and must all see the same rows
---@return moonshard.Token[] overrides
function distributed.fetch_remote(context, query, is_shared)
  local node = rules.gather(context, { kind = "query", query = query, target = query.target, is_shared = is_shared })
  ---@cast node moonshard.LogicalGather
  local overrides = emit.replacements(context, node)
  for _, input in ipairs(node.inputs) do
    local part = input.query or input.kind == "table" and input.item or input.item.body
    colocation.materialize(context.statement, part)
    context.statement.fetched[part.node] = true
  end
  return overrides
end

---Replaces some of the tables that a statement reads, or subqueries around them, by rows that are fetched first.
---@param context moonshard.Context after `distributed.prepare`, which has kept the subqueries
---@param target moonshard.Item the table that the statement writes
---@param wanted table<moonshard.Item, true>
---@return moonshard.Token[] overrides
function distributed.fetch_tables(context, target, wanted)
  local query = context.statement.query --[[@as moonshard.Query]]
  local node = rules.gather(context, { kind = "query", query = query, target = target, fetches_copies = true })
  ---@cast node moonshard.LogicalGather
  local chosen = {}
  for _, input in ipairs(node.inputs) do
    local is_wanted = false
    for _, item in ipairs(input.tables) do is_wanted = is_wanted or wanted[item] end
    if is_wanted then chosen[#chosen + 1] = input elseif input.kind == "table" then node.in_place[input.item] = true end
  end
  node.inputs = chosen
  return (emit.replacements(context, node))
end

return distributed
