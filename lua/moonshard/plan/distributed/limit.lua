-- Writes the Limit operator for LIMIT, OFFSET and FETCH. Each shard gives offset + limit rows.
local errors = require "moonshard.util.errors"
local layout = require "moonshard.sql.layout"
local operator = require "moonshard.plan.operator"
local query_properties = require "moonshard.sql.query_properties"
local template = require "moonshard.rewrite.template"
local values = require "moonshard.sql.values"

local limit = {}

local UNLIMITED = 9223372036854775807LL

local function bound_of(context, node)
  if not node then return nil end
  if not context.statement.token_at[node.at] then return { fixed = 1 } end
  if node.isnull then return { value = { word = "null" } } end
  local statement = context.statement
  local evaluation = template.compose(context, { "SELECT (", statement:span(node), ")::bigint" })
  return { value = values.of(statement, node), template = evaluation }
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[] gets the tokens that rewrite the clauses for the shards
---@return moonshard.LimitOperator? limit whose first input the caller must add
function limit.plan(context, query, overrides)
  if not query_properties.is_limited(query) then return nil end
  local node, found = query.node, layout.clauses(context.statement, query)
  local plan = { kind = "limit", inputs = {}, with_ties = node.limitOption == "LIMIT_OPTION_WITH_TIES" }
  plan.limit, plan.offset = bound_of(context, node.limitCount), bound_of(context, node.limitOffset)
  operator.add_inputs(plan.inputs, plan.offset and plan.offset.template)
  operator.add_inputs(plan.inputs, plan.limit and plan.limit.template)
  if plan.with_ties and node.limitCount.isnull then
    errors.raise("negative_limit", "row count cannot be null in FETCH FIRST ... WITH TIES clause")
  end
  if found.offset then table.insert(overrides, template.token("replace", found.offset, "")) end
  if found.limit then
    plan.row_count = { as = context.statement.has_params and "parameter" or "literal", placeholder = UNLIMITED }
    local before, after = "LIMIT ", ""
    if plan.with_ties then
      before, after = "FETCH FIRST ", " ROWS WITH TIES"
    end
    table.insert(overrides, template.token("replace", found.limit, before, plan.row_count, after))
  end
  return plan
end

return limit
