-- Turns a finished logical plan into operators, and compiles their templates. It decides nothing.
local add = require("moonshard.util.collections").add
local choice = require "moonshard.plan.distributed.choice"
local clone = require "table.clone"
local derived_table = require "moonshard.plan.distributed.derived_table"
local fetch = require "moonshard.plan.distributed.fetch"
local functional_deps = require "moonshard.rewrite.functional_deps"
local index_of = require("moonshard.util.collections").index_of
local inputs = require "moonshard.plan.distributed.inputs"
local key_filters = require "moonshard.plan.distributed.key_filters"
local layout = require "moonshard.sql.layout"
local limit = require "moonshard.plan.distributed.limit"
local map = require("moonshard.util.collections").map
local operator = require "moonshard.plan.operator"
local row_locks = require "moonshard.plan.distributed.row_locks"
local scatter = require "moonshard.plan.distributed.scatter"
local target_rows = require "moonshard.plan.distributed.target_rows"
local template = require "moonshard.rewrite.template"

local emit = {}

---By the kind of logical node.
---@type table<string, fun(context: moonshard.Context, node: any): moonshard.Operator>
local EMIT = { table = fetch.table, subquery = fetch.subquery }

local function with_tier(root, tier, reason)
  root.tier, root.reason = tier, reason
  return root
end

-- With no pieces, the SQL is the statement as typed, with its comments.
local function scatters_of(context, branches, pieces, overrides)
  local scatters = {}
  for i, branch in ipairs(branches) do
    local all = table.move(branch.overrides, 1, #branch.overrides, #overrides + 1, clone(overrides))
    local steps = pieces and template.compose(context, pieces, all) or template.whole(context, all[1] and all)
    scatters[i] = scatter.new(context, steps, branch.tables, branch.distribution)
  end
  return scatters
end

local function add_hidden(statement, query, hidden, overrides, pieces)
  for i, node in ipairs(hidden) do
    add(pieces, (pieces[1] or query.node.targetList) and ", " or " ", statement:span(node), " AS moonshard_" .. i)
  end
  table.insert(overrides, template.token("append", layout.clauses(statement, query).select, unpack(pieces)))
end

---@param node moonshard.LogicalMerge
function EMIT.merge(context, node)
  local statement, query, overrides = context.statement, node.query, {}
  local locker, added = nil, {}
  if node.locks then locker, added = row_locks.plan(context, node, overrides) end
  if node.hidden[1] or locker then add_hidden(statement, query, node.hidden, overrides, added) end
  local top = limit.plan(context, query, overrides)
  local pieces = (query.parent or node.tier ~= "concat") and { layout.span(statement, query) }
  local scatters = scatters_of(context, node.branches, pieces, overrides)
  local rows = node.tier == "concat" and operator.append(scatters) or {
    kind = node.tier == "ordered" and "merge_sort" or "sort", inputs = { operator.scatter(scatters) },
    order = node.order, hidden = #node.hidden, distinct = node.distinct, has_runs = node.has_runs,
    label = scatters[1].driver.table.name,
  }
  local sender = rows.inputs[1] --[[@as moonshard.ScatterOperator]]
  sender.reads_latest = query.node.lockingClause and not locker or nil
  sender.skips = locker and locker.skips or sender.reads_latest and not node.waits_on_shards or nil
  if query.node.lockingClause then sender.locks = node.waits_on_shards end
  if node.waits_on_shards and not (top or node.order[1] or query.parent or scatters[2]) then
    sender.targets = target_rows.of_select(context, query)
  end
  if locker then
    locker.inputs, locker.scatter, locker.row_count = { rows }, scatters[1], top and top.row_count
    rows = locker
  end
  if top then table.insert(top.inputs, 1, rows) end
  return with_tier(top or rows, node.tier, node.reason)
end

local function partial_query(statement, node, clauses)
  local pieces, first = {}, layout.span(statement, node.query).first
  if first < clauses.select.first then add(pieces, { first = first, last = clauses.select.first - 1 }, " ") end
  for i, selected in ipairs(node.selected) do
    add(pieces, i == 1 and "SELECT " or ", ", unpack(selected))
  end
  add(pieces, " ", { first = clauses.from.first, last = (clauses.where or clauses.from).last })
  return add(pieces, node.grouped[1] and " GROUP BY " .. table.concat(node.grouped, ", "))
end

local function combining_query(context, node, clauses, hole)
  local overrides = clone(node.overrides)
  -- `count(*)` becomes a sum, and must keep its name.
  for i, span in ipairs(layout.targets(context.statement, node.query)) do
    local output = node.query.outputs[i]
    add(overrides, not output.target.name and template.token("append", span, " AS " .. context:quote_name(output.name))
      or nil)
  end
  local pieces = { clauses.select, " FROM (", hole, ") AS moonshard" }
  for _, name in ipairs({ "group", "having", "window", "order", "offset", "limit" }) do
    if clauses[name] then add(pieces, " ", clauses[name]) end
    if name == "group" and node.dependents[1] then add(pieces, ", " .. table.concat(node.dependents, ", ")) end
  end
  return template.compose(context, pieces, overrides)
end

---@param node moonshard.LogicalAggregate
function EMIT.aggregate(context, node)
  local clauses, names, tables = layout.clauses(context.statement, node.query), {}, {}
  for i = 1, #node.selected do names[i] = "moonshard_" .. i end
  for _, branch in ipairs(node.branches) do add(tables, unpack(branch.tables)) end
  local scatters = scatters_of(context, node.branches, partial_query(context.statement, node, clauses), {})
  local spool, hole = inputs.new(operator.append(scatters), tables, names)
  spool.type_holes = node.type_holes
  local finish = operator.finish(combining_query(context, node, clauses, hole))
  return with_tier(finish, "finish", "partial aggregates must be combined")
end

---@param node moonshard.LogicalSubplan
function EMIT.subplan(context, node)
  return (inputs.new(emit.operator(context, node.inputs[1]), node.tables))
end

---@param context moonshard.Context
---@param node moonshard.LogicalGather
---@return moonshard.Token[] overrides put the rows of each input in the place of its text
---@return table<moonshard.Logical, moonshard.SpoolOperator> spool_of by input
function emit.replacements(context, node)
  local overrides, spool_of = clone(node.rewrites or {}), {}
  key_filters.prepare(context, node)
  for _, input in ipairs(node.inputs) do
    local spool = emit.operator(context, input) --[[@as moonshard.SpoolOperator]]
    spool.probed, spool_of[input] = input.probed, spool
    for _, token in ipairs(input.grouping and input.grouping.rewrites or {}) do table.insert(overrides, token) end
    if input.kind == "table" then
      derived_table.replace(context, input.item, spool.hole, overrides)
    else
      local query = input.query or input.item.body
      -- The COLLATE that restores a column's collation would win over the other arm's, unless it is in a subquery.
      local pieces = query.parent.arms and { "SELECT * FROM (", spool.hole, ") AS moonshard" } or { spool.hole }
      table.insert(overrides, template.token("replace", layout.span(context.statement, query), unpack(pieces)))
    end
  end
  key_filters.connect(context, node, spool_of)
  for _, query in ipairs(node.queries) do
    functional_deps.cover(context, query, overrides, function(item) return not node.in_place[item] end)
  end
  return overrides, spool_of
end

---@param node moonshard.LogicalChoice
function EMIT.choice(context, node)
  return choice.write(context, node, emit)
end

---@param node moonshard.LogicalGather
function EMIT.gather(context, node)
  local span = layout.span(context.statement, node.query)
  local pieces = node.with and add(clone(node.with), "SELECT * FROM (", span, ") AS moonshard") or { span }
  if node.first_match then pieces = { "SELECT DISTINCT * FROM (", span, ") AS moonshard" } end
  local overrides, spool_of = emit.replacements(context, node)
  local finish = operator.finish(template.compose(context, pieces, overrides), node.source)
  if not node.first_match then return with_tier(finish, "gather", node.reason) end
  local driver = spool_of[node.first_match.driver]
  local positions = map(node.first_match.columns, function(column) return index_of(driver.names, column.stored) end)
  local root = { kind = "first_match", inputs = { finish }, driver = driver, positions = positions }
  return with_tier(root, "gather", node.reason)
end

---@param context moonshard.Context
---@param node moonshard.Logical
---@return moonshard.Operator
function emit.operator(context, node)
  return EMIT[node.kind](context, node)
end

return emit
