-- Plans a SELECT: first as the whole text on one node, and only when a call needs more, for many.
local colocation = require "moonshard.plan.colocation"
local errors = require "moonshard.errors"
local point = require "moonshard.plan.point"
local scatter = require "moonshard.plan.scatter"
local template = require "moonshard.plan.template"
local traits = require "moonshard.sql.traits"

local read = {}

---@param context moonshard.Context
---@return moonshard.Plan
function read.plan(context)
  local tables, whole = context.facts.conditions, template.whole(context)
  return { kind = "read", tables = tables, template = whole, point = point.of(tables, whole) }
end

---@param context moonshard.Context
---@return moonshard.Plan
function read.plan_wide(context)
  local view = context.statement
  local query = view.query --[[@as moonshard.Query]]
  traits.find(view, context.catalog)
  local spread = query.kind == "select" and colocation.spread(view, query)
  if not spread or query.node.sortClause or traits.is_limited(query) or not colocation.is_local(view, query, spread) then
    errors.refuse("this query needs rows of several nodes to be merged, which is not supported")
  end
  ---@cast spread moonshard.Spread
  return { kind = "wide", tier = "concat", scatter = scatter.new(context, template.whole(context), view.tables, spread) }
end

return read
