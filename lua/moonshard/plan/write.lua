-- Plans UPDATE, DELETE, MERGE and statements with a write inside WITH.
local colocation = require "moonshard.plan.colocation"
local columns = require "moonshard.plan.columns"
local errors = require "moonshard.errors"
local placement = require "moonshard.placement"
local point = require "moonshard.plan.point"
local scatter = require "moonshard.plan.scatter"
local template = require "moonshard.plan.template"
local traits = require "moonshard.sql.traits"
local tree = require "moonshard.sql.tree"

local write = {}

-- A row that ON CONFLICT meets lies on the node of the proposed row, so either row's key keeps it there.
local function keeps_node(target, name, assignment)
  local column = not assignment.indirection and columns.of(tree.assigned(assignment))
  return column and (column.proposed or column) == columns.stored(target, name)
end

---Refuses assignments that could leave a row on a node where its key does not belong.
---@param target moonshard.Item
---@param assignments moonshard.Node[]?
function write.check_assignments(target, assignments)
  for _, assignment in ipairs(assignments or {}) do
    for _, name in ipairs(placement.of(target.table).columns) do
      if assignment.name == name and not keeps_node(target, name, assignment) then
        errors.refuse("setting %s.%s could move a row to another node", target.table.name, name)
      end
    end
  end
end

---Refuses the writes inside WITH that cannot be sent as they are to one node.
---@param view moonshard.View
function write.check_nested(view)
  for _, query in ipairs(view.queries) do
    local logical = query ~= view.query and query.target and query.target.table
    if logical and logical.nodes[2] then
      if logical.kind == "broadcast" or query.kind == "insert" then
        errors.refuse("%s on %s inside WITH is not supported", query.kind:upper(), logical.name)
      end
      write.check_assignments(query.target, query.node.targetList)
    end
  end
end

---Plans a write that every copy of a broadcast table must get alike.
---@param context moonshard.Context
---@return moonshard.Plan
function write.plan_broadcast(context)
  local view = context.statement
  local logical = assert(view.query.target.table)
  traits.find(view, context.catalog)
  for _, item in ipairs(view.tables) do
    if item.table.kind ~= "broadcast" then
      errors.refuse("a write to the broadcast table %s cannot read %s", logical.name, item.table.name)
    end
  end
  if view.query.traits.volatile then
    errors.refuse("a volatile function would make the copies of the broadcast table %s differ", logical.name)
  end
  return { kind = "write", copies = logical, tables = context.facts.conditions, template = template.whole(context) }
end

local function is_ctid(node)
  return node and node.tag == "ColumnRef" and node.fields[#node.fields].sval == "ctid"
end

-- Every node has a row at (0,1), so a ctid from outside would hit rows that were never meant.
local function compares_ctid_with_value(node)
  return node.tag == "A_Expr" and (is_ctid(node.lexpr) or false) ~= (is_ctid(node.rexpr) or false)
end

local function scatter_of(context, whole)
  local view = context.statement
  local query = view.query --[[@as moonshard.Query]]
  for _, other in ipairs(view.queries) do
    if other.target and other ~= query then return nil end
  end
  if query.kind ~= "update" and query.kind ~= "delete" then return nil end
  if tree.find(query.node, compares_ctid_with_value) then return nil end
  traits.find(view, context.catalog)
  local spread = colocation.spread(view, query)
  -- A target that two units share would be written twice.
  if not spread or spread.fine ~= placement.of(query.target.table).fine then return nil end
  return scatter.new(context, whole, view.tables, spread)
end

---@param context moonshard.Context
---@return moonshard.Plan
function write.plan(context)
  local view = context.statement
  local query = view.query --[[@as moonshard.Query]]
  local target = query.target
  write.check_nested(view)
  if target and target.table.nodes[2] then
    if target.table.kind == "broadcast" then return write.plan_broadcast(context) end
    if query.kind == "merge" then
      errors.refuse("MERGE into the sharded table %s is not supported", target.table.name)
    end
    write.check_assignments(target, query.node.targetList)
  end
  local tables, whole = context.facts.conditions, template.whole(context)
  return {
    kind = "write",
    tables = tables,
    template = whole,
    point = point.of(tables, whole),
    scatter = scatter_of(context, whole),
  }
end

return write
