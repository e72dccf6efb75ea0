-- Plans UPDATE, DELETE, MERGE and statements with a write inside WITH.
local colocation = require "moonshard.plan.colocation"
local defaults = require "moonshard.plan.write.defaults"
local errors = require "moonshard.errors"
local guard = require "moonshard.plan.write.guard"
local merge = require "moonshard.plan.merge"
local placement = require "moonshard.placement"
local point = require "moonshard.plan.point"
local probe = require "moonshard.plan.write.probe"
local scatter = require "moonshard.plan.scatter"
local template = require "moonshard.plan.template"
local tree = require "moonshard.sql.tree"
local witness = require "moonshard.plan.write.witness"

local write = {}

local function check_defaults(query)
  local logical, relation = query.target.table, query.target.relation
  for _, assignment in ipairs(relation and logical.nodes[2] and guard.assignments(query) or {}) do
    local says_default = (tree.assigned(assignment) or {}).tag == "SetToDefault"
    local definition = says_default and relation.column_named[assignment.name]
    if definition and defaults.is_serial(definition) then defaults.refuse_serial(logical, assignment.name) end
    if definition and logical.kind == "broadcast" and defaults.varies(definition) then
      errors.refuse("the default of %s.%s would differ between the copies", logical.name, assignment.name)
    end
  end
end

---Refuses the writes of a statement that no route could make safe.
---@param view moonshard.View
function write.check(view)
  for _, query in ipairs(view.queries) do
    local logical = query.target and query.target.table
    if logical and logical.nodes[2] then
      if query.kind == "merge" then
        errors.refuse("MERGE into %s, which has several nodes, is not supported", logical.name)
      end
      check_defaults(query)
    end
  end
end

-- Only a plain UPDATE or DELETE can be sent inside the text around it.
local function needs_own_statement(view)
  for _, query in ipairs(view.queries) do
    local logical = query ~= view.query and query.target and query.target.table
    if logical and logical.nodes[2] then
      if logical.kind == "broadcast" or query.kind == "insert" or guard.is_wanted(view, query) then return true end
    end
  end
  return false
end

---@param logical moonshard.Table
---@param node moonshard.Node?
function write.require_sharable(logical, node)
  local name = node and logical.nodes[2] and defaults.unsharable_call(logical, node)
  if name then errors.refuse("%s() would give each node of %s another value", name, logical.name) end
end

---@param context moonshard.Context
---@return moonshard.Plan
function write.plan(context)
  local view = context.statement
  local query = view.query --[[@as moonshard.Query]]
  write.check(view)
  local is_checked = query.target and (query.target.table.kind == "broadcast" or guard.is_wanted(view, query))
  if is_checked or needs_own_statement(view) then
    return { kind = "write", always_wide = true }
  end
  local tables, whole = context.facts.conditions, template.whole(context)
  return { kind = "write", tables = tables, template = whole, point = point.of(tables, whole) }
end

-- Each row of the target must be met by exactly one unit, with all else that it needs beside it.
local function spread_around_target(view, query)
  local spread, logical = colocation.spread(view, query), query.target.table
  if not spread or (query.source and not colocation.is_whole(query.source, spread.members)) then return nil end
  if logical.kind == "broadcast" then return not spread.members[1] and spread or nil end
  return spread.fine == placement.of(logical).fine and spread or nil
end

local function is_ctid(node)
  return node ~= nil and node.tag == "ColumnRef" and node.fields[#node.fields].sval == "ctid"
end

-- Two ctids of colocated rows can be compared; any other use may take one from another node.
local function uses_ctid_as_value(node)
  if is_ctid(node.lexpr) and is_ctid(node.rexpr) then return false end
  for _, child in ipairs(node) do
    if uses_ctid_as_value(child) then return true end
  end
  return is_ctid(node)
end

---Plans a write that spans nodes or must read other nodes first.
---@param context moonshard.Context
---@return moonshard.Plan
function write.plan_wide(context)
  local view = context.statement
  local query = view.query --[[@as moonshard.Query]]
  -- Every node has a row at (0,1), so a ctid would hit rows that were never meant.
  if query.target.table.nodes[2] and uses_ctid_as_value(query.node) then
    errors.refuse("a ctid names a row only within one node of %s", query.target.table.name)
  end
  local plan, logical, overrides = merge.prepare(context), assert(query.target.table), {}
  local spread = spread_around_target(view, query)
  if not spread then
    overrides = merge.fetch_remote(context, query, logical.nodes[2] ~= nil)
    plan.reads_first, spread = true, colocation.of_table(query.target)
    if logical.nodes[2] then spread = spread_around_target(view, query) end
  end
  if not spread then
    errors.refuse("the nodes of %s cannot each be given the rows that this write reads", logical.name)
  end
  if plan.reads_first then probe.add(context, plan) end
  write.require_sharable(logical, query.node)
  plan.guard = guard.plan(context, query, overrides)
  plan.witness = witness.plan(context, query, overrides)
  local steps = template.whole(context, overrides[1] and overrides)
  plan.scatter = scatter.new(context, steps, colocation.tables(query), assert(spread))
  plan.copies = logical.kind == "broadcast" and logical or nil
  return plan
end

return write
