-- Decides how a query runs, by applying the rules in order to its logical plan.
-- To add a rule, write one file in rules/ and list it here. logical.lua describes the nodes and the rules.
local logical = require "moonshard.plan.distributed.logical"

---@class moonshard.RulePlanner
local rules = {}

-- These leave a query on the shards, or all of it but the merge.
local PUSHDOWN = {
  (require "moonshard.plan.distributed.rules.colocate"),
  (require "moonshard.plan.distributed.rules.split_union_all"),
  (require "moonshard.plan.distributed.rules.push_query"),
  (require "moonshard.plan.distributed.rules.lock_rows"),
  (require "moonshard.plan.distributed.rules.split_aggregates"),
  (require "moonshard.plan.distributed.rules.deduplicate"),
}

-- The first of these takes any query that is left. The others cut down the rows that it fetches.
local GATHER = {
  (require "moonshard.plan.distributed.rules.gather"),
  (require "moonshard.plan.distributed.rules.push_filters"),
  (require "moonshard.plan.distributed.rules.push_colocated_joins"),
  (require "moonshard.plan.distributed.rules.pre_aggregate"),
}

local function apply(context, node, list)
  for _, rule in ipairs(list) do node = logical.rewrite(context, node, rule, rules) end
  return node
end

---@param context moonshard.Context
---@param query moonshard.Query one that stands alone
---@return moonshard.Logical? tree nil if the query's tables must be gathered
function rules.push_down(context, query)
  local node = apply(context, { kind = "query", query = query }, PUSHDOWN)
  return node.kind ~= "query" and node.kind ~= "sharded" and node or nil
end

---@param context moonshard.Context
---@param node moonshard.LogicalQuery
---@return moonshard.Logical
function rules.gather(context, node)
  return apply(context, node, GATHER)
end

return rules
