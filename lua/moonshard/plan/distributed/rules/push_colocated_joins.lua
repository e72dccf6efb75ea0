-- When a gathered table is joined with a filtered table that lies beside it, fetches only the rows that have a partner.
--
--   before:     ... FROM t_order o JOIN t_order_item i USING (user_id, order_id), t_event WHERE i.price > 90
--   each node:  SELECT ... FROM t_order_0 AS o WHERE EXISTS (SELECT FROM t_order_item_0 AS partner
--                 WHERE o.user_id = partner.user_id AND o.order_id = partner.order_id AND (partner.price > 90))
local colocated_joins = require "moonshard.plan.analysis.colocated_joins"
local columns = require "moonshard.sql.columns"
local fetch = require "moonshard.plan.distributed.fetch"
local filters = require "moonshard.plan.distributed.filters"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local template = require "moonshard.rewrite.template"

local push_colocated_joins = { matches = { table = true } }

local function equalities(item, partner, name_of, partner_name)
  local found = {}
  for _, own in ipairs(item.columns) do
    for _, other in ipairs(own.used and columns.family(own) and partner.columns or {}) do
      if implied_predicates.equate(item.implied, own, other) then
        found[#found + 1] = { name_of(own) .. " = " .. partner_name(other) }
      end
    end
  end
  return found
end

local function add_test(context, node, neighbour)
  local item, partner = node.item, neighbour.item
  if partner.sampled or partner.kind ~= "table" or partner == item then return end
  if partner.table.kind ~= "broadcast" and not colocated_joins.follows(item.implied, partner, item) then return end
  local partner_name, overrides = fetch.column_names(context, partner, "partner"), {}
  local where = equalities(item, partner, fetch.column_names(context, item), partner_name)
  local own = where[1] and filters.of(context.statement, partner, neighbour.conditions, partner_name, overrides)
  if not own or not own[1] then return end
  local pieces = fetch.add_table({ "EXISTS (SELECT" }, context, partner, "partner")
  table.insert(fetch.add_where(pieces, table.move(own, 1, #own, #where + 1, where)), ")")
  table.insert(node.tables, partner)
  table.insert(node.where, { template.nested(context, pieces, overrides) })
end

---@param context moonshard.Context
---@param node moonshard.LogicalFetch
function push_colocated_joins.apply(context, node)
  for _, neighbour in ipairs(node.neighbours) do add_test(context, node, neighbour) end
end

return push_colocated_joins
