-- Plans the general case: one server runs the original text, with each remote part replaced by its rows.
local colocation = require "moonshard.plan.analysis.colocation"
local derived_table = require "moonshard.plan.distributed.derived_table"
local errors = require "moonshard.util.errors"
local fetch = require "moonshard.plan.distributed.fetch"
local filters = require "moonshard.plan.distributed.filters"
local functional_deps = require "moonshard.rewrite.functional_deps"
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local sequences = require "moonshard.plan.analysis.sequences"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local gather = {}

local Gathering = {}
Gathering.__index = Gathering

-- A bare string, NULL or parameter takes its type from a set operation's other arm, or from an INSERT's column.
local function has_untyped_output(query)
  for _, output in ipairs((query.parent.arms or query.parent.source == query) and query.outputs or {}) do
    local node = output.expression
    if node and (node.tag == "ParamRef" or (node.tag == "A_Const" and (node.sval or node.isnull))) then return true end
  end
  return false
end

local function is_collate(node)
  return node.tag == "CollateClause"
end

-- A set operation prefers an explicit collation, and that of fetched rows is implicit.
local function has_explicit_collation(query)
  for _, output in ipairs(query.parent.arms and query.outputs or {}) do
    if output.expression and tree.find(output.expression, is_collate) then return true end
  end
  return false
end

function Gathering:replace(query, hole)
  -- Outside the subquery, the COLLATE that restores a column's collation is no longer explicit.
  local pieces = query.parent.arms and { "SELECT * FROM (", hole, ") AS moonshard" } or { hole }
  table.insert(self.overrides, template.token("replace", layout.span(self.view, query), unpack(pieces)))
end

local function can_fetch(query)
  return inputs.stands_alone(query) and inputs.can_carry_outputs(query) and not has_untyped_output(query)
    and not has_explicit_collation(query)
end

-- A part that a cheaper tier can answer arrives finished; any other is taken apart in its turn.
function Gathering:part(query, probed)
  local must_agree = self.is_shared and inputs.stands_alone(query) and not colocation.is_whole(query, {})
  if query.materialized or not (must_agree or inputs.reads_shards(query)) then return end
  local operator = can_fetch(query) and self.plan_cheaply(self.context, query) or nil
  if not operator and must_agree and can_fetch(query) then
    operator = gather.plan(self.context, query, self.plan_cheaply)
  end
  if not operator then return self:query(query, probed) end
  table.insert(self.replaced, query)
  local input, hole = inputs.new(operator, colocation.tables(query))
  input.probed = probed
  self:replace(query, hole)
end

function Gathering:stays(item)
  local logical = item.table
  if logical.kind == "broadcast" or item == self.target then return true end
  if self.target then return false end
  -- The final query runs where the first single table lives, and reads that source's in place.
  if logical.kind == "single" then self.source = self.source or logical.sources[1] end
  return logical.kind == "single" and logical.sources[1] == self.source
end

function Gathering:table(item, conditions, neighbours, probed)
  if self:stays(item) then return end
  if item.sublinks and item.sublinks[1] then errors.refuse("TABLESAMPLE with a subquery needs one node") end
  if item.system_column then
    errors.refuse("the system column %s of %s cannot be read from gathered rows", item.system_column, item.name)
  end
  -- Gathered rows have no schema to be told apart by.
  if item.hidden then errors.refuse("%s shares its name with another item of FROM: give it an alias", item.name) end
  local input, hole = fetch.table(self.context, item, conditions, neighbours)
  input.probed = probed
  table.insert(self.replaced, item)
  derived_table.replace(self.context, item, hole, self.overrides)
end

-- Fetches a subquery that each unit can run by itself, with the conditions on its columns.
function Gathering:filtered(item, conditions, probed)
  local body = item.body
  local fits = item.columns[1] and not item.open and inputs.reads_shards(body) and can_fetch(body)
  local distribution = fits and not self.view.lazy and not body.properties.volatile
    and colocation.of_body(self.view, body)
  if not distribution then return false end
  local input, hole = fetch.subquery(self.context, item, distribution, conditions)
  input.probed = probed
  table.insert(self.replaced, body)
  self:replace(body, hole)
  self.fetched[body] = true
  return true
end

-- As in PostgreSQL, no condition enters a WITH query that is shared, materialized, or locks rows.
local function takes_conditions(item)
  local cte = item.cte
  if cte.recursive or cte.readers[2] or cte.node.ctematerialized == "CTEMaterializeAlways" then return false end
  return item.body.parent == item.query and not inputs.locks_rows(item.body)
end

local function flatten(item, conditions, into)
  if item.join ~= "inner" then
    into[#into + 1] = { item = item, conditions = conditions }
    return
  end
  local inner = filters.with(conditions, item.node.quals)
  flatten(item.left, inner, into)
  flatten(item.right, inner, into)
end

function Gathering:product(list, conditions, probed)
  local neighbours = {}
  for _, item in ipairs(list) do
    flatten(item, conditions, neighbours)
  end
  for _, neighbour in ipairs(neighbours) do
    local item, own = neighbour.item, neighbour.conditions
    if item.kind == "table" then
      self:table(item, own, neighbours, probed)
    elseif item.kind == "subquery" then
      if not self:filtered(item, own, probed) then self:part(item.body, probed) end
    elseif item.kind == "cte" and takes_conditions(item) then
      self:filtered(item, own, probed)
    elseif item.kind == "join" then
      self:product({ item.left }, filters.below(own, item, "left"), probed)
      self:product({ item.right }, filters.below(own, item, "right"), probed)
    end
  end
end

function Gathering:query(query, probed)
  probed = probed or query.correlated or (query.cte and query.cte.recursive)
  if query.node.lockingClause then
    errors.refuse("FOR UPDATE and FOR SHARE cannot lock rows that are gathered from several nodes")
  end
  self:product(query.from, filters.with({}, query.node.whereClause), probed)
  for _, child in ipairs(query.children) do
    if not child.holder and child ~= self.listed and not self.fetched[child] then self:part(child, probed) end
  end
  functional_deps.cover(self.context, query, self.overrides, function(item)
    return not self:stays(item)
  end)
end

local function new_gathering(context, plan_cheaply)
  local gathering = { context = context, view = context.statement, plan_cheaply = plan_cheaply }
  gathering.overrides, gathering.replaced, gathering.fetched = {}, {}, {}
  return setmetatable(gathering, Gathering)
end

local function why(context, query)
  if sequences.source(context, query) then return "a sequence lives on one data source" end
  if query.arms then return "a set operation compares the rows of all nodes" end
  if query.properties.windows[1] then return "a window spans nodes" end
  if query.from[2] or (query.from[1] and query.from[1].join) then return "the joined rows do not all lie together" end
  if query.children[1] then return "a subquery needs rows of other nodes" end
  return query.properties.grouped and "an aggregate needs all its rows in one place"
    or "the rows must meet in one place"
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param plan_cheaply fun(context: moonshard.Context, query: moonshard.Query): moonshard.Operator?
---@param with? moonshard.Piece[] a WITH clause to put before it
---@return moonshard.Operator
function gather.plan(context, query, plan_cheaply, with)
  local view = context.statement
  if not context.rules.limits.allow_gather then
    errors.refuse("%s, and the rules set allow-gather to false", why(context, query))
  end
  local gathering = new_gathering(context, plan_cheaply)
  gathering.source = sequences.source(context, query)
  gathering:query(query, false)
  local pieces = { layout.span(view, query) }
  if with then pieces = table.move({ "SELECT * FROM (", pieces[1], ") AS moonshard" }, 1, 3, #with + 1, with) end
  local final = template.compose(context, pieces, gathering.overrides)
  local reason = why(context, query)
  return { kind = "final", tier = "gather", reason = reason, template = final, source = gathering.source }
end

---Gathers for a write, whose target stays where it is. What is replaced is marked as being everywhere.
---@param context moonshard.Context
---@param query moonshard.Query
---@param plan_cheaply fun(context: moonshard.Context, query: moonshard.Query): moonshard.Operator?
---@param is_shared boolean
---@return moonshard.Token[] overrides
function gather.around_target(context, query, plan_cheaply, is_shared)
  local gathering = new_gathering(context, plan_cheaply)
  -- A lazy plan leaves a part on which the nodes could disagree in place, and is then refused.
  gathering.target, gathering.is_shared = query.target, is_shared and not gathering.view.lazy
  -- The nodes share out a list of VALUES, and need not agree on it.
  gathering.listed = is_shared and query.source
  gathering:query(query, false)
  if gathering.replaced[1] and (is_shared or query.kind ~= "insert") and not context.rules.limits.allow_gather then
    errors.refuse("this write reads rows of other nodes, and the rules set allow-gather to false")
  end
  for _, part in ipairs(gathering.replaced) do
    colocation.materialize(gathering.view, part)
    part.node.fetched = true
  end
  return gathering.overrides
end

return gather
