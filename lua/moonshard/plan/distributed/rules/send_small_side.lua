-- A broadcast join: some colocated tables stay on the shards, and the rows of all the others are sent there.
-- The join then runs on the shards, and so do its aggregates, ORDER BY and LIMIT.
--
--   before:     SELECT e.kind, sum(o.total) FROM t_event e JOIN t_order o ON o.order_id = e.event_id
--                 WHERE e.score > 95 GROUP BY 1
--   first:      SELECT e.event_id, e.kind, e.score FROM t_event_0 AS e WHERE (e.score > 95)
--   each node:  SELECT e.kind, sum(o.total) FROM (<rows of t_event>) e JOIN t_order_0 o ON o.order_id = e.event_id
--                 WHERE (true) GROUP BY 1
--
-- Which side is small depends on the values, so this plans one alternative for each group of tables that could stay.
-- exec/operators/choose.lua picks one of them, or the gather, on each call.
local any = require("moonshard.util.collections").any
local colocation = require "moonshard.plan.analysis.colocation"
local filters = require "moonshard.plan.distributed.filters"
local inputs = require "moonshard.plan.distributed.inputs"
local is_reference = require("moonshard.sql.tree").is_reference
local sequences = require "moonshard.plan.analysis.sequences"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local send_small_side = { matches = { gather = true } }

-- The search takes time with the cube of the number of tables.
local MAX_TABLES, MAX_QUERIES = 12, 16

local function is_unfetched_subquery(node)
  return node.query ~= nil and not node.query.materialized
end

-- Gathering refuses these tables, unless it reads them in place.
local function cannot_fetch(item)
  return item.table.kind == "single" and (item.system_column or item.hidden or item.sampled) or not item.relation
end

local function may_apply(context, node)
  local statement, query = context.statement, node.query
  if statement.unpushed or node.with or query.kind ~= "select" or #statement.queries > MAX_QUERIES then return false end
  local tables = colocation.tables(query)
  if not tables[2] or #tables > MAX_TABLES or any(tables, cannot_fetch) then return false end
  for _, field in ipairs({ "limitCount", "limitOffset" }) do
    if query.node[field] and tree.find(query.node[field], is_unfetched_subquery) then return false end
  end
  if inputs.locks_rows(query) or sequences.source(context, query) then return false end
  return not tree.find(query.node, inputs.needs_one_server)
end

local function part_of(input)
  return input.query or input.kind == "table" and input.item or input.item.body
end

-- Colocation takes a fetched part for a broadcast table. It knows that every node would add the unmatched rows of
-- one, so the preserved side of an outer join is never sent.
local function mark(statement, input, is_sent)
  colocation.materialize(statement, part_of(input))
  part_of(input).materialized = is_sent or nil
end

local function distribution_of(statement, query)
  local distribution = colocation.distribution(statement, query)
  return distribution and distribution.members[1] and distribution or nil
end

-- Keeps `first` on the shards, and then every input that can be joined there with those already kept.
---@return table<moonshard.Logical, true>? kept
---@return moonshard.LogicalBranch? branch
local function keep_with(statement, query, all, first)
  for _, input in ipairs(all) do mark(statement, input, input ~= first) end
  local kept, distribution = { [first] = true }, distribution_of(statement, query)
  local has_grown = distribution ~= nil
  while has_grown do
    has_grown = false
    for _, input in ipairs(all) do
      if not kept[input] then
        mark(statement, input, false)
        local wider = distribution_of(statement, query)
        if wider then kept[input], distribution, has_grown = true, wider, true else mark(statement, input, true) end
      end
    end
  end
  local tables = colocation.tables(query)
  for _, input in ipairs(all) do mark(statement, input, false) end
  if not distribution then return nil end
  return kept, { tables = tables, distribution = distribution, overrides = {} }
end

local function is_on_all(item, sources)
  return not any(sources, function(source) return not item.table.nodes_on[source] end)
end

local function can_send(input, sources)
  if input.kind == "table" and input.item.whole_row then return false end
  return not any(input.tables, function(item)
    return not is_on_all(item, sources) and (item.whole_row or inputs.has_own_columns(item))
  end)
end

-- Sent rows have no statistics, so the shard's planner would expect almost none to pass a test such as `e.kind = 'a'`,
-- and would scan its own table once for each. A test that the fetch has applied is dropped. Any other, as in an arm of
-- an OR, is wrapped in coalesce, which the planner takes to pass half of the rows.
local function hide_tests(statement, item, node, is_applied, overrides)
  local function own_name(column) return column.item == item and column.name or nil end
  if tree.find(node, is_reference) and filters.write(statement, node, own_name, {}) then
    local span = statement:span(node)
    local pieces = is_applied and { "(true)" } or { " coalesce(", span, ", false)" }
    table.insert(overrides, template.token("replace", span, unpack(pieces)))
  elseif node.boolop == "AND_EXPR" or node.boolop == "OR_EXPR" then
    for _, operand in ipairs(node.args) do hide_tests(statement, item, operand, false, overrides) end
  end
end

---@return moonshard.LogicalAlternative?
local function alternative_of(context, parts, kept, branch, planner)
  local sources, sent, staying = branch.distribution.members[1].table.sources, {}, {}
  if any(branch.tables, function(item) return not is_on_all(item, sources) end) then return nil end
  for _, input in ipairs(parts.inputs) do
    table.insert(kept[input] and staying or sent, input)
    if not kept[input] then
      if not can_send(input, sources) then return nil end
      for _, condition in ipairs(not input.grouping and input.conditions or {}) do
        hide_tests(context.statement, input.item, condition.node, not condition.needs_strict, branch.overrides)
      end
    end
  end
  local sharded = { kind = "sharded", query = parts.query, branches = { branch } }
  local plan = sent[1] and planner.push_rest(context, sharded)
  return plan and { plan = plan, branch = branch, sent = sent, kept = staying } or nil
end

local function is_sharded(item)
  return item.table.kind == "sharded"
end

---@param context moonshard.Context
---@param node moonshard.LogicalGather
---@param planner moonshard.RulePlanner
---@return moonshard.LogicalChoice?
function send_small_side.apply(context, node, planner)
  if not may_apply(context, node) then return nil end
  local parts = planner.gather(context, { kind = "query", query = node.query, for_shards = true })
  ---@cast parts moonshard.LogicalGather
  local alternatives, is_placed = {}, {}
  for _, first in ipairs(parts.inputs) do
    if not is_placed[first] and any(first.tables, is_sharded) then
      local kept, branch = keep_with(context.statement, node.query, parts.inputs, first)
      local alternative = kept and alternative_of(context, parts, kept, branch, planner)
      for _, input in ipairs(alternative and alternative.kept or {}) do is_placed[input] = true end
      alternatives[#alternatives + 1] = alternative
    end
  end
  if not alternatives[1] then return nil end
  return {
    kind = "choice", inputs = { node }, queries = parts.queries, unfetched = parts.unfetched,
    alternatives = alternatives,
  }
end

return send_small_side
