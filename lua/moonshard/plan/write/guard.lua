-- Plans the check that a write which sets a sharding column leaves every row on the right node.
local columns = require "moonshard.plan.columns"
local layout = require "moonshard.sql.layout"
local placement = require "moonshard.placement"
local template = require "moonshard.plan.template"
local tree = require "moonshard.sql.tree"
local values = require "moonshard.plan.values"

local guard = {}

---@class moonshard.Guard
---@field target moonshard.Conditions
---@field columns string[] the sharding columns, which the write returns after the user's own
---@field assigned table<string, moonshard.Value|false> what each one is set to, if that is a constant

---@param query moonshard.Query a write
---@return moonshard.Node[]
function guard.assignments(query)
  local node = query.node
  return (node.onConflictClause or node).targetList or {}
end

-- The proposed row of an upsert was routed to this node, so its keys belong here too.
local function keeps_place(target, name, value)
  local own = columns.stored(target, name)
  return own ~= nil and value.column ~= nil and (value.column == own or value.column.proposed == own)
end

---@param view moonshard.View
---@param query moonshard.Query a write
---@return table<string, moonshard.Value|false>? assigned nil if no row can need another node
function guard.assigned(view, query)
  local target, assigned = assert(query.target), nil
  for _, assignment in ipairs(target.table.nodes[2] and guard.assignments(query) or {}) do
    for _, name in ipairs(placement.of(target.table).columns) do
      local value = tree.assigned(assignment) or assignment
      if assignment.name == name and not keeps_place(target, name, value) then
        assigned = assigned or {}
        assigned[name] = values.of(view, value) or false
      end
    end
  end
  return assigned
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param overrides moonshard.Token[]
---@return moonshard.Guard?
function guard.plan(context, query, overrides)
  local view, target = context.statement, assert(query.target)
  local assigned = guard.assigned(view, query)
  if not assigned then return nil end
  local plan = { target = context.facts.conditions[target.index], assigned = assigned }
  plan.columns = placement.of(target.table).columns
  local qualifier = (target.node.alias or target.named) and context:quote_name(target.name)
  local pieces = {}
  for i, name in ipairs(plan.columns) do
    pieces[#pieces + 1] = ((i > 1 or query.node.returningList) and ", " or " RETURNING ") .. "pg_catalog.to_json("
    pieces[#pieces + 1] = qualifier or context:physical_name(target)
    pieces[#pieces + 1] = "." .. context:quote_name(name) .. ") #>> '{}'"
  end
  local function unless_needed(call)
    return not call[plan] and {} or nil
  end
  local hole = { as = "sql", fill = unless_needed, otherwise = pieces }
  table.insert(overrides, template.token("append", layout.span(view, query), hole))
  return plan
end

return guard
