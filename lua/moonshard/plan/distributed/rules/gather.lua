-- The general case: one server runs the original text, with each part that lies elsewhere replaced by its rows.
--
--   before:     SELECT o.status FROM t_order o JOIN t_event e ON e.event_id = o.order_id
--   each node:  SELECT o.order_id, o.status FROM t_order_0 AS o       and       SELECT e.event_id FROM t_event_0 AS e
--   then:       SELECT o.status FROM (<rows of t_order>) o JOIN (<rows of t_event>) e ON e.event_id = o.order_id
local any = require("moonshard.util.collections").any
local colocation = require "moonshard.plan.analysis.colocation"
local errors = require "moonshard.util.errors"
local filters = require "moonshard.plan.distributed.filters"
local inputs = require "moonshard.plan.distributed.inputs"
local query_properties = require "moonshard.sql.query_properties"
local sequences = require "moonshard.plan.analysis.sequences"
local tree = require "moonshard.sql.tree"

local gather = { matches = { query = true } }

local Gathering = {}
Gathering.__index = Gathering

-- A bare string, NULL or parameter takes its type from a set operation's other arm, or from an INSERT's column.
-- Fetched by itself it would be text.
local function has_untyped_output(query)
  for _, output in ipairs((query.parent.arms or query.parent.source == query) and query.outputs or {}) do
    local node = output.expression
    if node and (node.tag == "ParamRef" or (node.tag == "A_Const" and (node.sval or node.isnull))) then return true end
  end
  return false
end

-- A set operation prefers an explicit collation, and that of fetched rows is implicit.
local function has_explicit_collation(query)
  for _, output in ipairs(query.parent.arms and query.outputs or {}) do
    if output.expression and tree.find(output.expression, tree.is_collate) then return true end
  end
  return false
end

local function can_fetch(query)
  return inputs.stands_alone(query) and inputs.can_carry_outputs(query) and not has_untyped_output(query)
    and not query.target and not has_explicit_collation(query)
end

function Gathering:add_fetch(kind, item, tables, distribution, conditions, neighbours, probed)
  table.insert(self.inputs, {
    kind = kind, item = item, tables = tables, distribution = distribution, conditions = conditions,
    neighbours = neighbours, where = {}, overrides = {}, probed = probed,
    -- The shards split the outer query's aggregates themselves.
    keeps_rows = self.for_shards and not probed,
  })
end

local function has_children(query)
  return query.children[1] ~= nil
end

-- A subquery that aggregates or limits a join gives few rows, and may have a small side of its own. Each level of
-- nesting would multiply the planning, so only the innermost subqueries are tried.
function Gathering:with_small_side(query)
  if self.target or self.for_shards or any(query.children, has_children) or not can_fetch(query) then return nil end
  local reduces = query.properties.grouped or query_properties.is_limited(query)
  if not (reduces and (query.from[2] or query.from[1] and query.from[1].join)) then return nil end
  -- What is refused by itself may still run as a part of this gather, which reads other single tables in place.
  local ok, plan = errors.try(self.planner.join, self.context, { kind = "query", query = query })
  return ok and plan.kind == "choice" and plan or nil
end

-- A subquery that can be pushed down by itself is fetched whole. Any other stays in the text, and its own tables and
-- subqueries are fetched. The nodes of a write could disagree on one such as `(SELECT random())`, so that is fetched.
function Gathering:part(query, probed)
  local must_agree = self.is_shared and inputs.stands_alone(query) and not colocation.is_whole(query, {})
  if query.materialized then return end
  if not (must_agree or inputs.reads_shards(query)) then return self.fetches_copies and self:query(query, probed) end
  local plan = can_fetch(query) and self.planner.push_down(self.context, query) or self:with_small_side(query)
  if not plan and must_agree and can_fetch(query) then
    plan = self.planner.gather(self.context, { kind = "query", query = query })
  end
  if not plan then return self:query(query, probed) end
  local tables = colocation.tables(query)
  table.insert(self.inputs, { kind = "subplan", query = query, inputs = { plan }, tables = tables, probed = probed })
end

function Gathering:stays(item)
  local logical = item.table
  if logical.kind == "broadcast" and not self.fetches_copies or item == item.query.target then return true end
  if self.target or self.for_shards then return false end
  -- The final query runs where the first single table lives, and reads that source's in place.
  if logical.kind == "single" then self.source = self.source or logical.sources[1] end
  return logical.kind == "single" and logical.sources[1] == self.source
end

function Gathering:table(item, conditions, neighbours, probed)
  self.in_place[item] = self:stays(item) or nil
  if self.in_place[item] then
    table.insert(self.unfetched, { kind = "table", item = item, conditions = conditions, where = {}, overrides = {} })
    return
  end
  if item.sublinks and item.sublinks[1] then errors.refuse("TABLESAMPLE with a subquery needs one node") end
  if item.system_column then
    errors.refuse("the system column %s of %s cannot be read from gathered rows", item.system_column, item.name)
  end
  -- In `FROM a.t, b.t` the schemas tell the tables apart, but two subqueries cannot both be called t.
  if item.hidden then errors.refuse("%s shares its name with another item of FROM: give it an alias", item.name) end
  if item.table.kind == "broadcast" then return self:add_fetch("table", item, { item }, nil, conditions, {}, probed) end
  self:add_fetch("table", item, { item }, colocation.of_table(item), conditions, neighbours, probed)
end

-- Fetches a subquery that each unit can run by itself, with the conditions on its columns.
function Gathering:filtered(item, conditions, probed)
  local body = item.body
  local fits = item.columns[1] and not item.open and inputs.reads_shards(body) and can_fetch(body)
  local distribution = fits and not self.statement.unpushed and not body.properties.volatile
    and colocation.of_body(self.statement, body)
  if not distribution then return false end
  self:add_fetch("subquery", item, colocation.tables(body), distribution, conditions, {}, probed)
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
  table.insert(self.queries, query)
end

-- In `FROM vendor WHERE country = 6 AND vendor_id IN (<this query>)`, the subquery runs first, but only its rows for
-- those vendors matter. So the tables around it are offered to rules/semi_join.lua, to be read for their keys.
function Gathering:offer_outer_tables(query)
  local outer, leaves = query.parent, {}
  if not (query.sublink and query.sublink.subLinkType == "ANY_SUBLINK") or inputs.locks_rows(self.statement.query) then
    return
  end
  for _, item in ipairs(outer.from) do flatten(item, filters.with({}, outer.node.whereClause), leaves) end
  for _, leaf in ipairs(leaves) do
    local item = leaf.item
    if item.kind == "table" and not item.table.dynamic then
      table.insert(self.unfetched, {
        kind = "table", item = item, conditions = leaf.conditions, where = {}, overrides = {},
        distribution = item.table.kind == "sharded" and colocation.of_table(item) or nil,
      })
    end
  end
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
---@param node moonshard.LogicalQuery
---@param planner moonshard.RulePlanner
---@return moonshard.LogicalGather
function gather.apply(context, node, planner)
  local statement, query, target = context.statement, node.query, node.target
  local is_allowed = context.rules.limits.allow_gather
  if not (target or is_allowed) then
    errors.refuse("%s, and the rules set allow-gather to false", why(context, query))
  end
  local gathering = setmetatable({
    context = context, statement = statement, planner = planner, target = target, for_shards = node.for_shards,
    inputs = {}, queries = {}, in_place = {}, unfetched = {}, fetched = {},
    fetches_copies = node.fetches_copies or target and statement.fetches_all,
    source = not target and sequences.source(context, query) or nil,
    -- An unpushed plan does not fetch a subquery such as `(SELECT random())` ahead, so a write that has one is refused.
    is_shared = node.is_shared and not statement.unpushed,
    -- Each row of an INSERT's VALUES goes to one node, so the nodes need not agree on that list.
    listed = node.is_shared and query.source,
  }, Gathering)
  gathering:query(query, false)
  gathering:offer_outer_tables(query)
  if not is_allowed and gathering.inputs[1] and (node.is_shared or query.kind ~= "insert") then
    errors.refuse("this write reads rows of other nodes, and the rules set allow-gather to false")
  end
  return {
    kind = "gather", query = query, with = node.with, inputs = gathering.inputs, queries = gathering.queries,
    in_place = gathering.in_place, source = gathering.source, reason = not target and why(context, query) or nil,
    unfetched = gathering.unfetched, rewrites = not (target or node.for_shards) and {} or nil,
  }
end

return gather
