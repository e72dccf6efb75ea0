-- Finds that each node can compute its own share of a query's FROM and WHERE.
--
--   before:     SELECT ... FROM t_order JOIN t_order_item USING (user_id, order_id)
--   each node:  SELECT ... FROM t_order_0 t_order JOIN t_order_item_0 t_order_item USING (user_id, order_id)
--
-- The rules after this one decide how much of the rest of the query goes with it.
local colocation = require "moonshard.plan.analysis.colocation"
local sequences = require "moonshard.plan.analysis.sequences"

local colocate = { matches = { query = true } }

---@param context moonshard.Context
---@param node moonshard.LogicalQuery
---@return moonshard.LogicalSharded?
function colocate.apply(context, node)
  local statement, query = context.statement, node.query
  local distribution = query.kind == "select" and not statement.unpushed and colocation.distribution(statement, query)
  if not distribution or not distribution.members[1] or sequences.source(context, query) then return nil end
  local branch = { tables = colocation.tables(query), distribution = distribution, overrides = {} }
  return { kind = "sharded", query = query, branches = { branch } }
end

return colocate
