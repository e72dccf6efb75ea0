-- Plans INSERT ... SELECT into many nodes: the rows are read first, and then inserted as a VALUES list.
local Context = require "moonshard.rewrite.context"
local defaults = require "moonshard.plan.dml.defaults"
local distributed = require "moonshard.plan.distributed"
local errors = require "moonshard.util.errors"
local layout = require "moonshard.sql.layout"
local template = require "moonshard.rewrite.template"

local insert_select = {}

---@class moonshard.InsertSelect
---@field check moonshard.Template the statement for one node, which is only described, to get its errors
---@field width? moonshard.Template the query by itself, when only a server knows how many columns it has
---@field rows moonshard.Template the query with each value in its column's type; takes the width from the call
---@field nothing moonshard.Template the statement for one node, with a query that gives no rows
---@field insert moonshard.Template the logical statement around the call's VALUES list

local function with_clause(view, query)
  if not query.node.withClause then return nil end
  return { first = view:whole().first, last = query.target.span.first - 3 }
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

local function cast_list(context, query, plan)
  local relation, types = query.target.relation, {}
  for i, column in ipairs(relation and (query.node.cols or relation.columns) or {}) do
    if column.indirection then
      errors.refuse("INSERT ... SELECT into part of the column %s is not supported", column.name)
    end
    types[i] = defaults.cast_type(relation.column_named[column.name])
  end
  local known = query.node.cols and #query.node.cols or not query.source.open and #query.source.outputs
  if known == 0 then errors.refuse("INSERT ... SELECT needs a column") end
  local function listed(format)
    local function fill(call)
      local parts = {}
      for i = 1, known or call.state[plan] or 0 do
        parts[i] = format:format(i, types[i] or "text")
      end
      return { table.concat(parts, ", ") }
    end
    return { as = "sql", fill = fill, author = context.author }
  end
  return listed("CAST(q.c%d AS %s)"), listed("c%d"), listed("NULL"), known, types
end

-- A bare string or parameter is read as its column's type, but in a subquery it would become text first.
local function with_typed_outputs(view, source, types, overrides)
  local typed = table.move(overrides, 1, #overrides, 1, {})
  for i, output in ipairs(source.kind == "select" and not source.open and source.outputs or {}) do
    local node = output.target and output.expression
    if node and types[i] and (node.tag == "ParamRef" or (node.tag == "A_Const" and node.sval)) then
      local span = view:span(node)
      -- A bare cast would name the output after its type, where ORDER BY could find it.
      local after = (' AS %s) AS "?column?")'):format(types[i])
      typed[#typed + 1] = template.token("replace", span, "(SELECT CAST(", span, after)
    end
  end
  return typed
end

---@param context moonshard.Context after `merge.prepare`
---@return moonshard.InsertSelect
function insert_select.plan(context)
  local view, plan = context.statement, {}
  local query = view.query --[[@as moonshard.Query]]
  local with, source = with_clause(view, query), layout.span(view, query.source)
  local overrides = distributed.fetch_remote(context, query, false)
  local casts, names, nulls, known, types = cast_list(context, query, plan)
  local head = with or ""
  plan.check = template.whole(context, overrides)
  local keyword, rest = "", source
  if context.facts.insert.expands then
    keyword, rest = "SELECT ", { first = source.first + 2, last = source.last - 1 }
  end
  local rows = { head, " SELECT ", casts, " FROM (", keyword, rest, ") AS q (", names, ")" }
  plan.rows = template.compose(context, rows, with_typed_outputs(view, query.source, types, overrides))
  if not known then
    plan.width = template.compose(context, { head, " SELECT * FROM (", keyword, rest, ") AS q" }, overrides)
  end

  local no_rows = template.token("replace", source, "SELECT ", nulls, " WHERE false")
  plan.nothing = template.whole(context, table.move(overrides, 1, #overrides, 2, { no_rows }))

  local function values_list(call)
    return { call.values }
  end
  local logical = { template.token("replace", source, { as = "sql", fill = values_list }) }
  logical[2] = with and not reads_with_later(query) and template.token("replace", with, "") or nil
  plan.insert = template.whole(Context.new(view, context.rules, context.catalog), logical)
  return plan
end

return insert_select
