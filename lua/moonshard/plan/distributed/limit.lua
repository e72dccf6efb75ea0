-- Plans LIMIT, OFFSET and FETCH: each shard gives offset + limit rows, and the page is cut after the merge.
local errors = require "moonshard.util.errors"
local layout = require "moonshard.sql.layout"
local query_properties = require "moonshard.sql.query_properties"
local template = require "moonshard.rewrite.template"
local values = require "moonshard.sql.values"

local limit = {}

---@class moonshard.LimitBound
---@field fixed? integer
---@field value? moonshard.Value
---@field template? moonshard.Template has PostgreSQL evaluate it, when the engine cannot

---@class moonshard.Limit
---@field limit? moonshard.LimitBound
---@field offset? moonshard.LimitBound
---@field with_ties? boolean

local UNLIMITED = 9223372036854775807LL

local function bound_of(context, node)
  if not node then return nil end
  if not context.statement.token_at[node.at] then return { fixed = 1 } end
  if node.isnull then return { value = { word = "null" } } end
  local view = context.statement
  local evaluation = template.compose(context, { "SELECT (", view:span(node), ")::bigint" })
  return { value = values.of(view, node), template = evaluation }
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[] gets the tokens that widen the page on the shards
---@return moonshard.Limit?
function limit.plan(context, query, overrides)
  if not query_properties.is_limited(query) then return nil end
  local node, found = query.node, layout.clauses(context.statement, query)
  local plan = { limit = bound_of(context, node.limitCount), offset = bound_of(context, node.limitOffset) }
  plan.with_ties = node.limitOption == "LIMIT_OPTION_WITH_TIES"
  if plan.with_ties and node.limitCount.isnull then
    errors.raise("negative_limit", "row count cannot be null in FETCH FIRST ... WITH TIES clause")
  end
  if found.offset then table.insert(overrides, template.token("replace", found.offset, "")) end
  if found.limit then
    local function row_count(call)
      local cut = call.state[plan]
      return cut and cut.limit and cut.offset + cut.limit < 2 ^ 53 and cut.offset + cut.limit or UNLIMITED
    end
    local hole = context:hole(row_count, { as = context.statement.has_params and "parameter" or "literal" })
    local before, after = "LIMIT ", ""
    if plan.with_ties then
      before, after = "FETCH FIRST ", " ROWS WITH TIES"
    end
    table.insert(overrides, template.token("replace", found.limit, before, hole, after))
  end
  return plan
end

return limit
