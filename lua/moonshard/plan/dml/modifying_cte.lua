-- Plans a statement with a write inside WITH as two: that write, and then the rest over the rows that it returned.
--   WITH gone AS (DELETE FROM customer RETURNING id) SELECT count(*) FROM gone
--   ->  DELETE FROM customer RETURNING id, then WITH gone AS (SELECT ... <those rows>) SELECT count(*) FROM gone
-- A WITH query that must not run again after the write is read ahead of both. So is the written table, where the rest
-- reads it, since in PostgreSQL the rest does not see the write.
local any = require("moonshard.util.collections").any
local Context = require "moonshard.rewrite.context"
local clauses = require "moonshard.sql.clauses"
local colocation = require "moonshard.plan.analysis.colocation"
local distributed_plans = require "moonshard.plan.distributed"
local errors = require "moonshard.util.errors"
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local parameter_types = require "moonshard.plan.dml.parameter_types"
local query_properties = require "moonshard.sql.query_properties"
local shard_key_check = require "moonshard.plan.dml.shard_key_check"
local subqueries = require "moonshard.plan.distributed.subqueries"
local template = require "moonshard.rewrite.template"
local with_list = require "moonshard.plan.dml.with_list"

local modifying_cte = {}

---@class moonshard.Substatement: moonshard.Operator
---@field template moonshard.Template over logical tables
---@field is_first? boolean it needs no rows from an earlier step, so a preview can route it

---Its inputs are two Substatements: the write, and the rest.
---@class moonshard.ModifyingCte: moonshard.Operator
---@field target moonshard.Item
---@field command string "insert", "update" or "delete"
---@field collations table<integer, string> of the columns that it returns, where not the default
---@field assigned string[] the columns that it sets
---@field filled_later moonshard.Table[] those that the rest inserts into
---@field neighbours moonshard.Table[] those that the rest uses, which a trigger of the write could change
---@field returned moonshard.Hole in the rest, for a query that gives the write's rows

---@param statement moonshard.Statement
---@return moonshard.Query? write the first one inside WITH
function modifying_cte.first_write(statement)
  for _, query in ipairs(statement.queries) do
    if query.target and query ~= statement.query then return query end
  end
end

local function refuse(write, reason, ...)
  errors.refuse("this %s on %s cannot stand inside WITH: " .. reason, write.kind:upper(), write.target.table.name, ...)
end

-- In PostgreSQL the rest does not see the write, but here it would.
local function check_rest(statement, write, position, read_later)
  local neighbours = {}
  for _, item in ipairs(statement.tables) do
    local at = with_list.position_of(statement, item.query)
    if at > position or read_later[at] then
      neighbours[#neighbours + 1] = item.table
      if item.table.name == write.target.table.name or (item.relation or {}).kind == "v" then
        refuse(write, "the statement also uses %s, which must not show the change", item.table.name)
      end
    end
  end
  return neighbours
end

local function check_form(statement, write)
  local cte = write.cte
  if write.parent ~= statement.query then refuse(write, "it must be at the top level") end
  if cte.readers[1] and not write.node.returningList then refuse(write, "it is read, and has no RETURNING") end
  if cte.recursive or (write.reads_outer_cte and write.node.withClause) then
    refuse(write, "that WITH is recursive, or the write has another of its own")
  end
end

-- A result does not describe collations, and the catalog tells only those of stored columns.
local function collations_of(statement, write)
  local collations = {}
  if not (write.cte.readers[1] and inputs.has_collations(statement)) then return collations end
  for i, output in ipairs(write.outputs) do
    local definition = not write.open and output.from and output.from.definition
    if not definition then refuse(write, "what it computes in RETURNING would lose its collation") end
    collations[i] = definition and definition.collation or nil
  end
  return collations
end

local function filled_later(statement, write)
  local list, link = {}, write.target.table.parent_link
  local needs_parents = link and link.looked_up and (write.kind == "insert"
    or shard_key_check.assigned(statement, write) ~= nil)
  for _, query in ipairs(statement.queries) do
    local logical = query ~= write and query.kind == "insert" and query.target.table
    if logical and needs_parents and link.parent.name == logical.name then
      refuse(write, "it would run before the INSERT of its parents in %s", logical.name)
    end
    list[#list + 1] = logical or nil
  end
  return list
end

local function reads_table(query, logical)
  return any(colocation.tables(query), function(item) return item.table.name == logical.name end)
end

-- Spooled rows never change, even if some overload of `unnest` is volatile.
local function may_change(body)
  local is_spooled = body.from[1] and body.from[1].name == "moonshard_rows"
  return colocation.tables(body)[1] or body.properties.volatile and not is_spooled
end

-- The first WITH query that could give the rest other rows than it gave the write, or than it had before the write.
local function first_to_keep(statement, write, position, read_later)
  local ctes, kept = statement.query.ctes, {}
  local shared = with_list.read_by(statement, position, function(at) return at == position end)
  for i in pairs(read_later) do kept[i] = shared[i] or reads_table(ctes[i].body, write.target.table) end
  local needed = with_list.read_by(statement, position, function(at) return kept[at] end)
  for i = 1, position - 1 do
    if (kept[i] or needed[i]) and may_change(ctes[i].body) then return i end
  end
end

local function plan_keeping(context, logical, position)
  local statement = context.statement
  local body = statement.query.ctes[position].body
  local tables, distributed = colocation.tables(body), distributed_plans.prepare(context)
  local _, rows = inputs.new(distributed_plans.operator(context, body, with_list.ahead_of(statement, position)), tables)
  local span = clauses.cte_body(statement, body.cte.node)
  local rest = template.whole(logical, { template.token("replace", span, rows) })
  distributed.probe, distributed.operator = nil, { kind = "substatement", template = rest, inputs = rest.inputs or {},
    tier = "gather", reason = "a WITH query is read first, and then the write and the rest use its rows" }
  return distributed
end

local function rereads(statement, write, position, read_later)
  local found = {}
  for _, item in ipairs(statement.tables) do
    local at = with_list.position_of(statement, item.query)
    if (at > position or read_later[at]) and item.table.name == write.target.table.name then
      if item == item.query.target then return nil end
      found[item] = true
    end
  end
  return next(found) and found
end

-- WITH made AS (INSERT INTO tag ... RETURNING id) SELECT id FROM made UNION ALL SELECT id FROM tag WHERE name = 'a'
-- ->  the last SELECT by itself, and then the statement with those rows in its place
local function plan_rereading(context, logical, write, items)
  local distributed = distributed_plans.prepare(context, true)
  subqueries.share_repeats(logical)
  local rest = template.whole(logical, distributed_plans.fetch_tables(context, write.target, items))
  if not rest.inputs then refuse(write, "what the statement reads of that table cannot be fetched ahead") end
  distributed.probe, distributed.operator = nil, { kind = "substatement", template = rest, inputs = rest.inputs,
    tier = "gather", reason = "the written table is read first, since the rest must not see the write" }
  return distributed
end

-- The write and the rest each have a snapshot of their own. That can show only if both read tables.
local function sources_read_apart(statement, position, read_later)
  local sources, is_listed, first, has_several, rest_reads = {}, {}, nil, false, false
  for _, item in ipairs(statement.tables) do
    if item ~= item.query.target or item.query.kind ~= "insert" then
      local at = with_list.position_of(statement, item.query)
      first = first or at
      has_several, rest_reads = has_several or at ~= first, rest_reads or at > position or read_later[at]
      for _, source in ipairs(item.table.sources) do
        if not is_listed[source] then sources[#sources + 1], is_listed[source] = source, true end
      end
    end
  end
  return has_several and rest_reads and sources or nil
end

local function plan_write(statement, logical, write, position, read_later)
  local plan = { kind = "modifying_cte", target = write.target, command = write.kind, assigned = {}, tier = "gather",
    reason = "the write inside WITH runs first, and the rest over the rows that it returns" }
  for i, assignment in ipairs(shard_key_check.assignments(write)) do plan.assigned[i] = assignment.name end
  plan.filled_later, plan.collations = filled_later(statement, write), collations_of(statement, write)
  plan.neighbours = check_rest(statement, write, position, read_later)
  local pieces = with_list.ahead_of(statement, position)
  pieces[#pieces + 1] = layout.span(statement, write)
  local first = { kind = "substatement", template = template.compose(logical, pieces), is_first = true, inputs = {} }
  plan.returned = { as = "sql" }
  local overrides = { template.token("replace", clauses.cte_body(statement, write.cte.node), plan.returned) }
  for i = 1, position - 1 do
    local span = with_list.span(statement, i)
    span.last = span.last + 1
    overrides[#overrides + 1] = not read_later[i] and template.token("replace", span, "") or nil
  end
  plan.inputs = { first, { kind = "substatement", template = template.whole(logical, overrides), inputs = {} } }
  return { kind = "distributed", operator = plan }
end

---@param context moonshard.Context
---@param write moonshard.Query
---@return moonshard.Plan
function modifying_cte.plan(context, write)
  local statement = context.statement
  query_properties.find(statement, context.catalog)
  check_form(statement, write)
  local position = with_list.position_of(statement, write)
  local read_later = with_list.read_by(statement, position, function(at) return at > position end)
  local logical = Context.new(statement, context.rules, context.catalog)
  local kept = first_to_keep(statement, write, position, read_later)
  local reread = rereads(statement, write, position, read_later)
  local distributed = kept and plan_keeping(context, logical, kept)
    or reread and plan_rereading(context, logical, write, reread)
    or plan_write(statement, logical, write, position, read_later)
  distributed.watched_sources = sources_read_apart(statement, position, read_later)
  -- A WITH query that nothing reads is in neither part, so the whole statement is described to find its mistakes.
  local has_unread = false
  for i = 1, position - 1 do has_unread = has_unread or not statement.query.ctes[i].readers[1] end
  parameter_types.add(context, distributed, has_unread)
  if statement.params_repeat and not distributed.probe then
    refuse(write, "a parameter is used twice, and no data source has all the tables to tell its type")
  end
  return distributed
end

return modifying_cte
