-- Has a write to a broadcast table return what it wrote, where each copy could choose other values.
local guard = require "moonshard.plan.write.guard"
local kinship = require "moonshard.plan.write.kinship"
local layout = require "moonshard.sql.layout"
local template = require "moonshard.plan.template"
local tree = require "moonshard.sql.tree"

local witness = {}

-- Which of several rows a join or a subquery meets first depends on the order in which a copy holds them.
local function reads_other_rows(query)
  for _, sublink in ipairs(query.sublinks) do
    if not sublink.query.materialized then return true end
  end
  return query.node.fromClause ~= nil
end

---Adds one last column to RETURNING: the primary key and the assigned columns, as text.
---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[]
---@return true? added
function witness.plan(context, query, overrides)
  local target = assert(query.target)
  if target.table.kind ~= "broadcast" or not (target.table.nodes[2] and target.relation) then return nil end
  if not (target.system_column or reads_other_rows(query)) then return nil end
  local qualifier, columns = kinship.qualifier(context, target), {}
  for i, name in ipairs(target.relation.primary_key or {}) do columns[i] = name end
  for _, assignment in ipairs(guard.assignments(query)) do
    -- A trigger may replace a constant by its own server's time.
    local tag = (tree.assigned(assignment) or assignment).tag
    if tag ~= "A_Const" and tag ~= "ParamRef" then columns[#columns + 1] = assignment.name end
  end
  if not columns[1] then return nil end
  local pieces = { query.node.returningList and ", ROW(" or " RETURNING ROW(" }
  for i, name in ipairs(columns) do
    table.move({ i > 1 and ", " or "", qualifier, "." .. context:quote_name(name) }, 1, 3, #pieces + 1, pieces)
  end
  pieces[#pieces + 1] = ")::pg_catalog.text"
  table.insert(overrides, template.token("append", layout.span(context.statement, query), unpack(pieces)))
  return true
end

return witness
