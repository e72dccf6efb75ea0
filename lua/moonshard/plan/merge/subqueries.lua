-- Runs uncorrelated subqueries first, so that their rows can go into the shards' SQL.
local colocation = require "moonshard.plan.colocation"
local inputs = require "moonshard.plan.merge.inputs"
local items = require "moonshard.sql.items"
local layout = require "moonshard.sql.layout"
local scatter = require "moonshard.plan.scatter"
local template = require "moonshard.plan.template"

local subqueries = {}

local function tables_beside(query)
  local found = {}
  items.each(query.parent.from, function(item)
    if item.kind == "table" and item.table.kind ~= "broadcast" then found[#found + 1] = item end
  end)
  return found
end

local function runs_first(query)
  if not query.sublink or not inputs.stands_alone(query) or not inputs.can_carry(query.sublink) then return false end
  return not colocation.is_whole(query, tables_beside(query))
end

-- One row from each node is enough to tell whether there is any.
local function plan_exists(context, query)
  local view = context.statement
  local spread = query.sublink.subLinkType == "EXISTS_SUBLINK" and colocation.of_body(view, query)
  if not spread then return nil end
  local steps = template.compose(context, { "SELECT true FROM (", layout.span(view, query), ") AS q LIMIT 1" })
  local operator = { kind = "rows", tier = "concat", reason = "one row decides EXISTS", order = {}, hidden = 0 }
  operator.scatter = scatter.new(context, steps, colocation.tables(query), spread)
  return operator
end

---Replaces such subqueries in the context, and marks them `materialized`.
---@param context moonshard.Context
---@param plan fun(context: moonshard.Context, query: moonshard.Query): moonshard.Operator
---@return boolean any
function subqueries.run_first(context, plan)
  local view, any = context.statement, false
  for i = #view.queries, 1, -1 do
    local query = view.queries[i]
    if runs_first(query) then
      local _, hole = inputs.new(plan_exists(context, query) or plan(context, query), colocation.tables(query))
      local body = layout.span(view, query)
      context:replace({ first = body.first - 1, last = body.last + 1 }, "(", hole, ")")
      query.materialized, any = true, true
    end
  end
  return any
end

return subqueries
