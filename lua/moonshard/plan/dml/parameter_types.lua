-- Plans the statement that is described to type a write's repeated parameters, whose uses may end up in separate SQL.
local Context = require "moonshard.rewrite.context"
local template = require "moonshard.rewrite.template"

local parameter_types = {}

local function place_on(source, tables)
  local place = { source = source }
  for _, found in ipairs(tables) do
    local there = found.table.nodes_on[source]
    if not there then return nil end
    place[found.index] = there[1]
  end
  return place
end

---Sets `probe` and `probe_place`, if some data source has a node of every table.
---@param context moonshard.Context
---@param plan moonshard.DistributedPlan
function parameter_types.add(context, plan)
  local view, tables = context.statement, context.facts.conditions
  for _, source in ipairs(view.params_repeat and tables[1].table.sources or {}) do
    plan.probe_place = plan.probe_place or place_on(source, tables)
  end
  if not plan.probe_place then return end
  local renamed = Context.new(view, context.rules, context.catalog)
  for _, generator in ipairs { "table_names", "row_types", "constraint_names" } do renamed:use(generator) end
  plan.probe = template.compose(renamed, { view:whole() })
end

return parameter_types
