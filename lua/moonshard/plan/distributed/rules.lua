-- Decides how a query runs, by applying the rules in order to its logical plan.
-- To add a rule, write one file in rules/ and list it here. logical.lua describes the nodes and the rules.
local logical = require "moonshard.plan.distributed.logical"

---@class moonshard.RulePlanner
local rules = {}

-- These find that the shards can compute a query's FROM and WHERE.
local SHARD = {
  (require "moonshard.plan.distributed.rules.colocate"),
  (require "moonshard.plan.distributed.rules.split_union_all"),
}

-- These then leave the rest of it there too, or all but the merge.
local PUSHDOWN = {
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
  (require "moonshard.plan.distributed.rules.push_colocated_subqueries"),
  (require "moonshard.plan.distributed.rules.semi_join"),
  (require "moonshard.plan.distributed.rules.pre_aggregate"),
  (require "moonshard.plan.distributed.rules.first_match"),
}

local send_small_side = require "moonshard.plan.distributed.rules.send_small_side"

local function apply(context, node, list)
  for _, rule in ipairs(list) do node = logical.rewrite(context, node, rule, rules) end
  return node
end

---@param context moonshard.Context
---@param node moonshard.Logical
---@return moonshard.Logical? tree nil unless the node is "sharded", and the shards can do more than FROM and WHERE
function rules.push_rest(context, node)
  node = apply(context, node, PUSHDOWN)
  return node.kind ~= "query" and node.kind ~= "sharded" and node or nil
end

---@param context moonshard.Context
---@param query moonshard.Query one that stands alone
---@return moonshard.Logical? tree nil if the query's tables must be gathered
function rules.push_down(context, query)
  return rules.push_rest(context, apply(context, { kind = "query", query = query }, SHARD))
end

---@param context moonshard.Context
---@param node moonshard.LogicalQuery
---@return moonshard.Logical
function rules.gather(context, node)
  return apply(context, node, GATHER)
end

---Like `gather`, for a read. It may also send a small side to the shards.
---@param context moonshard.Context
---@param node moonshard.LogicalQuery
---@return moonshard.Logical
function rules.join(context, node)
  local gather = rules.gather(context, node) --[[@as moonshard.LogicalGather]]
  return send_small_side.apply(context, gather, rules) or gather
end

return rules
