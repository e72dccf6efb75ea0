-- Has the shards apply the conditions that concern only one gathered table or subquery.
--
--   before:     SELECT ... FROM t_order o JOIN t_event e ON e.event_id = o.order_id WHERE e.score > 95
--   each node:  SELECT e.event_id, e.score FROM t_event_0 AS e WHERE (e.score > 95)
local fetch = require "moonshard.plan.distributed.fetch"
local filters = require "moonshard.plan.distributed.filters"

local push_filters = { matches = { table = true, subquery = true } }

---@param context moonshard.Context
---@param node moonshard.LogicalFetch
function push_filters.apply(context, node)
  local name_of = fetch.column_names(context, node.item)
  local found = filters.of(context.statement, node.item, node.conditions, name_of, node.overrides)
  table.move(found, 1, #found, #node.where + 1, node.where)
end

return push_filters
