-- Plans INSERT ... SELECT into many nodes: the rows are read first, and then inserted as VALUES lists.
--   INSERT INTO word SELECT name FROM customer
--   ->  SELECT CAST(q.c1 AS text) FROM (SELECT name FROM ...) AS q (c1), then INSERT INTO word VALUES ('a'),('b')
local Context = require "moonshard.rewrite.context"
local colocation = require "moonshard.plan.analysis.colocation"
local defaults = require "moonshard.plan.dml.defaults"
local distributed = require "moonshard.plan.distributed"
local errors = require "moonshard.util.errors"
local layout = require "moonshard.sql.layout"
local template = require "moonshard.rewrite.template"
local unique_check = require "moonshard.plan.dml.unique_check"

local insert_select = {}

---Its inputs are the Spools that the query reads, and last the Substatement that inserts the rows.
---@class moonshard.InsertSelect: moonshard.Operator
---@field target moonshard.Conditions
---@field tables moonshard.Conditions[]
---@field schema? string the target's, as the statement has it
---@field obstacle? string what in the statement keeps its rows from going in batches
---@field hinders_staging? string what in it keeps them from being staged
---@field types string[] of the target's columns
---@field lists table<string, moonshard.Piece> from `column_lists`; holes if it has `width`
---@field check moonshard.Template the statement for one node, which is only described, to get its errors
---@field width? moonshard.Template the query by itself, when only a server knows how many columns it has
---@field rows moonshard.Template the query with each value in its column's type
---@field nothing moonshard.Template the statement for one node, with a query that gives no rows
---@field values moonshard.Hole for the VALUES list in the Substatement

local function with_clause(statement, query)
  if not query.node.withClause then return nil end
  return { first = statement:whole().first, last = query.target.span.first - 3 }
end

-- ON CONFLICT and RETURNING are in the second statement, where a WITH query that they read runs again.
local function reads_with_later(query)
  local reads = false
  for _, sublink in ipairs(query.sublinks) do reads = reads or sublink.query.reads_outer_cte end
  for _, cte in ipairs(reads and query.ctes or {}) do
    if cte.body.properties.volatile then
      errors.refuse("ON CONFLICT and RETURNING cannot read a volatile WITH query")
    end
  end
  return reads
end

-- ON CONFLICT DO UPDATE raises 21000 when two rows hit the same row, and a server notices that only within one
-- statement. A subquery must not see the rows of an earlier batch.
local function obstacle_to_batches(query)
  local conflict = query.node.onConflictClause
  return conflict and conflict.action == "ONCONFLICT_UPDATE" and "ON CONFLICT DO UPDATE"
    or query.sublinks[1] and "a subquery in ON CONFLICT or RETURNING" or nil
end

-- The nodes would return their rows in another order than the query's. And to skip a row for the sake of one on another
-- node, the engine must find that one stored.
local function hindrance_to_staging(query)
  local conflict = query.node.onConflictClause
  return query.node.returningList and "RETURNING"
    or conflict and conflict.action == "ONCONFLICT_NOTHING" and unique_check.redirects(query)
    and "DO NOTHING on a key across nodes" or nil
end

local function target_types(query)
  local relation, types = query.target.relation, {}
  for i, column in ipairs(relation and (query.node.cols or relation.columns) or {}) do
    if column.indirection then
      errors.refuse("INSERT ... SELECT into part of the column %s is not supported", column.name)
    end
    types[i] = defaults.cast_type(relation.column_named[column.name])
  end
  local known = query.node.cols and #query.node.cols or not query.source.open and #query.source.outputs
  if known == 0 then errors.refuse("INSERT ... SELECT needs a column") end
  return types, known
end

---@param types string[]
---@param width integer how many columns the query has
---@return table<string, string> lists as SQL
function insert_select.column_lists(types, width)
  local lists = { casts = "CAST(q.c%d AS %s)", names = "c%d", nulls = "NULL" }
  for name, format in pairs(lists) do
    local parts = {}
    for i = 1, width do parts[i] = format:format(i, types[i] or "text") end
    lists[name] = table.concat(parts, ", ")
  end
  return lists
end

local function new_hole()
  return { as = "sql", placeholder = {} }
end

-- A bare string or parameter is read as its column's type, but in a subquery it would become text first.
local function with_typed_outputs(statement, source, types, overrides)
  local typed = table.move(overrides, 1, #overrides, 1, {})
  for i, output in ipairs(source.kind == "select" and not source.open and source.outputs or {}) do
    local node = output.target and output.expression
    if node and types[i] and (node.tag == "ParamRef" or (node.tag == "A_Const" and node.sval)) then
      local span = statement:span(node)
      -- A bare cast would name the output after its type, where ORDER BY could find it.
      local after = (' AS %s) AS "?column?")'):format(types[i])
      typed[#typed + 1] = template.token("replace", span, "(SELECT CAST(", span, after)
    end
  end
  return typed
end

---@param context moonshard.Context after `distributed.prepare`
---@return moonshard.InsertSelect
function insert_select.plan(context)
  local statement = context.statement
  local plan = { kind = "insert_select", target = context.facts.insert.target, tables = {}, values = new_hole(),
    tier = "gather", reason = "the rows are read first, and then each goes to its node" }
  local query = statement.query --[[@as moonshard.Query]]
  local with, source = with_clause(statement, query), layout.span(statement, query.source)
  local overrides = distributed.fetch_remote(context, query, false)
  for i, item in ipairs(colocation.tables(query)) do plan.tables[i] = context.facts.conditions[item.index] end
  local head, types, known = with or "", target_types(query)
  local lists = known and insert_select.column_lists(types, known)
    or { casts = new_hole(), names = new_hole(), nulls = new_hole() }
  plan.types, plan.lists = types, lists
  plan.schema, plan.obstacle = query.target.node.schemaname, obstacle_to_batches(query)
  plan.hinders_staging = hindrance_to_staging(query)
  plan.check = template.whole(context, overrides)
  local keyword, rest = "", source
  if context.facts.insert.expands then
    keyword, rest = "SELECT ", { first = source.first + 2, last = source.last - 1 }
  end
  local rows = { head, " SELECT ", lists.casts, " FROM (", keyword, rest, ") AS q (", lists.names, ")" }
  plan.rows = template.compose(context, rows, with_typed_outputs(statement, query.source, types, overrides))
  if not known then
    plan.width = template.compose(context, { head, " SELECT * FROM (", keyword, rest, ") AS q" }, overrides)
  end

  local no_rows = template.token("replace", source, "SELECT ", lists.nulls, " WHERE false")
  plan.nothing = template.whole(context, table.move(overrides, 1, #overrides, 2, { no_rows }))

  local logical = { template.token("replace", source, plan.values) }
  logical[2] = with and not reads_with_later(query) and template.token("replace", with, "") or nil
  local whole = template.whole(Context.new(statement, context.rules, context.catalog), logical)
  plan.inputs = { unpack(plan.check.inputs or {}) }
  table.insert(plan.inputs, { kind = "substatement", template = whole, inputs = {} })
  return plan
end

return insert_select
