-- Plans every statement that is not a query, transaction control or a setting.
local Draft = require "moonshard.plan.ddl.draft"
local refusals = require "moonshard.plan.ddl.refusals"
local template = require "moonshard.plan.template"

local ddl = {}

---@class moonshard.DdlPlan: moonshard.Plan
---@field bytes? integer
---@field kind "ddl"
---@field template moonshard.Template
---@field places moonshard.Place[]
---@field transactional boolean false if PostgreSQL cannot run it in a transaction
---@field writes boolean
---@field changes_catalog boolean

local PLANNERS = {}
for _, group in ipairs {
  (require "moonshard.plan.ddl.tables"),
  (require "moonshard.plan.ddl.indexes"),
  (require "moonshard.plan.ddl.objects"),
  (require "moonshard.plan.ddl.single"),
  (require "moonshard.plan.ddl.shared"),
  (require "moonshard.plan.ddl.maintenance"),
} do
  for tag, planner in pairs(group) do PLANNERS[tag] = planner end
end

local GENERATORS = { "ddl_table_names", "index_names", "constraint_names", "object_lists" }

---@param context moonshard.Context
---@return moonshard.DdlPlan
function ddl.plan(context)
  local draft, root = Draft.new(context), context.statement.root
  local planner = PLANNERS[root.tag] or refusals.statement
  planner(draft, root)
  for _, name in ipairs(GENERATORS) do context:use(name) end
  context:check_overlaps()
  return {
    kind = "ddl",
    template = template.whole(context),
    places = draft.places,
    transactional = draft.transactional,
    writes = draft.writes,
    changes_catalog = draft.changes_catalog,
  }
end

return ddl
