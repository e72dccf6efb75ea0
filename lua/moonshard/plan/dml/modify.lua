-- Plans UPDATE, DELETE, MERGE and statements with a write inside WITH.
local any = require("moonshard.util.collections").any
local Builder = require "moonshard.plan.dml.write"
local broadcast_check = require "moonshard.plan.dml.broadcast_check"
local colocation = require "moonshard.plan.analysis.colocation"
local defaults = require "moonshard.plan.dml.defaults"
local distributed = require "moonshard.plan.distributed"
local errors = require "moonshard.util.errors"
local merge = require "moonshard.plan.dml.merge"
local numbering = require "moonshard.plan.dml.numbering"
local parameter_types = require "moonshard.plan.dml.parameter_types"
local placement = require "moonshard.topology.placement"
local point = require "moonshard.plan.point"
local scatter = require "moonshard.plan.distributed.scatter"
local sequences = require "moonshard.plan.analysis.sequences"
local shard_key_check = require "moonshard.plan.dml.shard_key_check"
local target_rows = require "moonshard.plan.distributed.target_rows"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local modify = {}

---@class moonshard.ModifyOperator: moonshard.Write
---@field scatter moonshard.Scatter
---@field reads_first? boolean other nodes are read before it
---@field targets? moonshard.TargetRows

local function check_defaults(query)
  local logical, relation = query.target.table, query.target.relation
  for _, assignment in ipairs(relation and logical.nodes[2] and shard_key_check.assignments(query) or {}) do
    local says_default = (tree.assigned(assignment) or {}).tag == "SetToDefault"
    local definition = says_default and relation.column_named[assignment.name]
    if definition and defaults.is_serial(definition) then defaults.refuse_serial(logical, assignment.name) end
    if definition and logical.kind == "broadcast" and defaults.varies(definition) then
      errors.refuse("the default of %s.%s would differ between the copies", logical.name, assignment.name)
    end
  end
end

---Refuses the writes of a statement that no route could make safe.
---@param statement moonshard.Statement
function modify.check(statement)
  for _, query in ipairs(statement.queries) do
    local logical = query.target and query.target.table
    if logical and logical.nodes[2] then
      if query.kind == "merge" then merge.check(statement, query) end
      check_defaults(query)
    end
  end
end

-- Only a plain UPDATE or DELETE can be sent inside the text around it.
local function needs_own_statement(statement)
  for _, query in ipairs(statement.queries) do
    local logical = query ~= statement.query and query.target and query.target.table
    if logical and logical.nodes[2] then
      if logical.kind == "broadcast" or query.kind == "insert" or shard_key_check.is_wanted(statement, query)
        or numbering.is_wanted(query) then
        return true
      end
    end
  end
  return false
end

---@param statement moonshard.Statement
---@param logical moonshard.Table
function modify.require_sharable(statement, logical)
  local name = logical.nodes[2] and defaults.unsharable_call(statement, logical, statement.query.node)
  if name then errors.refuse("%s() would give each node of %s another value", name, logical.name) end
end

---@param context moonshard.Context
---@return moonshard.Plan
function modify.plan(context)
  local statement = context.statement
  local query = statement.query --[[@as moonshard.Query]]
  modify.check(statement)
  if query.kind == "merge" and query.target.table.nodes[2] then return { kind = "write", always_distributed = true } end
  local is_checked = query.target
    and (query.target.table.kind == "broadcast" or shard_key_check.is_wanted(statement, query))
  -- The node that has the row may not have the sequence.
  local uses_sequence = query.target and query.target.table.nodes[2] and tree.find(query.node, sequences.is_call)
  if is_checked or uses_sequence or needs_own_statement(statement) then
    return { kind = "write", always_distributed = true }
  end
  local tables, whole = context.facts.conditions, template.whole(context)
  return { kind = "write", tables = tables, template = whole, point = point.of(tables, whole) }
end

-- How the write can run on the nodes as it is: each row of the target must be in exactly one unit, together with the
-- rows that it is joined with. Nil if other tables must be fetched first.
local function distribution_around_target(statement, query)
  local distribution, logical = colocation.distribution(statement, query), query.target.table
  if not distribution or (query.source and not colocation.is_whole(query.source, distribution.members)) then
    return nil
  end
  if logical.kind == "broadcast" then return not distribution.members[1] and distribution or nil end
  return distribution.by_node == placement.of(logical).by_node and distribution or nil
end

local function is_ctid(node)
  return node ~= nil and node.tag == "ColumnRef" and node.fields[#node.fields].sval == "ctid"
end

-- Two ctids of colocated rows can be compared; any other use may take one from another node.
local function uses_ctid_as_value(node)
  if is_ctid(node.lexpr) and is_ctid(node.rexpr) then return false end
  return is_ctid(node) or any(node, uses_ctid_as_value)
end

---Plans a write that spans nodes or must read other nodes first.
---@param context moonshard.Context
---@return moonshard.Plan
function modify.plan_distributed(context)
  local statement = context.statement
  local query = statement.query --[[@as moonshard.Query]]
  if query.kind == "merge" and query.target.table.nodes[2] then return merge.plan(context) end
  if numbering.is_wanted(query) then return numbering.plan(context) end
  -- Every node has a row at (0,1), so a ctid would hit rows that were never meant.
  if query.target.table.nodes[2] and uses_ctid_as_value(query.node) then
    errors.refuse("a ctid names a row only within one node of %s", query.target.table.name)
  end
  local plan, logical, overrides = distributed.prepare(context), assert(query.target.table), {}
  local distribution = not statement.fetches_all and distribution_around_target(statement, query) or nil
  if not distribution then
    overrides = distributed.fetch_remote(context, query, logical.nodes[2] ~= nil)
    plan.reads_first, distribution = true, colocation.of_table(query.target)
    if logical.nodes[2] then distribution = distribution_around_target(statement, query) end
  end
  if not distribution then
    errors.refuse("the nodes of %s cannot each be given the rows that this write reads", logical.name)
  end
  if plan.reads_first then parameter_types.add(context, plan) end
  modify.require_sharable(context.statement, logical)
  local nodes = scatter.new(context, nil, colocation.tables(query), assert(distribution))
  local builder = Builder.new(context, overrides, { kind = "modify", scatter = nodes, reads_first = plan.reads_first,
    tier = "concat", reason = "each node changes its own rows" }, nodes.tables)
  shard_key_check.wrap(builder)
  broadcast_check.wrap(builder)
  plan.joins_in_place = logical.kind ~= "broadcast" and nodes.tables[2] and true or nil
  plan.operator, plan.writes_copies = builder:finish(), logical.kind == "broadcast"
  if query.kind == "update" or query.kind == "delete" then
    builder.write.targets = target_rows.plan(context, query, query.target, overrides, builder:ending())
  end
  plan.is_repeatable = target_rows.is_repeatable(statement)
  -- An INSERT into a single table looks for none of its rows, so it does not matter what has committed meanwhile.
  plan.finds_rows = query.kind ~= "insert" and (logical.kind ~= "broadcast" or plan.reads_first) or nil
  return plan
end

return modify
