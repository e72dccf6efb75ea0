-- Writes what rules/semi_join.lua has decided into the operators: the holes for keys, and where the keys come from.
local columns = require "moonshard.sql.columns"
local fetch = require "moonshard.plan.distributed.fetch"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local index_of = require("moonshard.util.collections").index_of
local inputs = require "moonshard.plan.distributed.inputs"
local layout = require "moonshard.sql.layout"
local map = require("moonshard.util.collections").map
local operator = require "moonshard.plan.operator"
local scatter = require "moonshard.plan.distributed.scatter"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local key_filters = {}

---The rows that matter have, in some columns, the values of one row of a Spool.
---@class moonshard.KeySource
---@field spool moonshard.SpoolOperator
---@field positions integer[] the Spool's columns
---@field names? string[] SQL for the columns that they are compared with, if the keys are sent as a filter
---@field routes? moonshard.Conditions the table whose nodes the keys choose
---@field cells? table<string, integer> for each of its sharding columns that has keys: the index in `positions`

---@class moonshard.KeyFilter
---@field hole moonshard.Hole at the end of a fetch's WHERE clause, or in its place
---@field keyword string " WHERE " or " AND "
---@field sources moonshard.KeySource[]

-- A table that the last step reads in place is also read ahead, for its keys alone, if it has fewer than this.
local MAX_KEYS_IN_PLACE, MAX_KEYS_OF_ALL_NODES = 10000, 100000
local NOTHING = {}

local function fill(hole)
  return function(call, place)
    local write = call.state[hole]
    return write and write(place) or NOTHING
  end
end

local function add_routes(context, source, item, compared)
  local found = item.table and item.table.kind == "sharded" and context.facts.conditions[item.index]
  local cells = {}
  for name in pairs(found and found.keys or NOTHING) do
    for i, column in pairs(compared) do
      if implied_predicates.equate(item.implied, columns.stored(item, name), column) then cells[name] = i end
    end
  end
  if not (found and next(cells)) then return false end
  source.routes, source.cells, found.key_sources = found, cells, found.key_sources or {}
  table.insert(found.key_sources, source)
  return true
end

local function position_of(input, spool, column)
  if input.kind == "table" then return index_of(spool.names, column.stored) end
  return index_of(column.item and column.item.columns or input.query.outputs, column)
end

-- Those that a fetched input gets keys from, directly or along a chain, and that some condition can narrow.
local function tables_in_place(node)
  local is_unfetched, wanted, list = {}, {}, {}
  for _, input in ipairs(node.unfetched) do is_unfetched[input] = true end
  local function is_narrowed(input, seen)
    if seen[input] then return false end
    seen[input] = true
    local found = not input.where or input.where[1] ~= nil
    for _, each in ipairs(input.semi_joins or NOTHING) do found = found or is_narrowed(each.source, seen) end
    return found
  end
  local function visit(input)
    for _, each in ipairs(input.semi_joins or NOTHING) do
      local source = each.source
      if is_unfetched[source] and not wanted[source] and is_narrowed(source, { [input] = true }) then
        wanted[source], list[#list + 1] = true, source
        visit(source)
      end
    end
  end
  for _, input in ipairs(node.inputs) do visit(input) end
  return list
end

local function columns_asked_of(input, askers)
  local asked = {}
  for _, asker in ipairs(askers) do
    for _, each in ipairs(asker.semi_joins or NOTHING) do
      for _, column in ipairs(each.source == input and each.theirs or NOTHING) do
        asked[#asked + 1] = not index_of(asked, column) and column or nil
      end
    end
  end
  return asked
end

local function reader_of(context, node, input, steps)
  local item = input.item
  if input.distribution then return operator.append({ scatter.new(context, steps, { item }, input.distribution) }) end
  local is_there = node.source and item.table.nodes_on[node.source]
  return operator.finish(steps, is_there and node.source or item.table.sources[1])
end

local function read_keys(context, node, input, askers)
  local item, names, selected = input.item, {}, {}
  local name_of, units = fetch.column_names(context, item), input.distribution and #item.table.nodes or 1
  local share = math.floor(math.min(MAX_KEYS_OF_ALL_NODES, context.rules.limits.rows) / units)
  local limit = math.min(MAX_KEYS_IN_PLACE, share)
  for i, column in ipairs(columns_asked_of(input, askers)) do names[i], selected[i] = column.stored, name_of(column) end
  local pieces = { "SELECT DISTINCT " .. table.concat(selected, ", ") }
  fetch.add_where(fetch.add_table(pieces, context, item, fetch.alias_of(context, item)), input.where)
  pieces[#pieces + 1] = input.key_filter and input.key_filter.hole
  pieces[#pieces + 1] = (" LIMIT %d"):format(limit)
  local steps = template.compose(context, pieces, input.overrides)
  local spool = inputs.new(reader_of(context, node, input, steps), { item }, names)
  spool.key_limit = limit
  return spool
end

local function add_to_where(statement, input, hole)
  local where, overrides = input.query.node.whereClause, input.inputs[1].branches[1].overrides
  if not where then
    return table.insert(overrides, template.token("append", layout.clauses(statement, input.query).from, hole))
  end
  table.insert(overrides, template.token("replace", statement:span(where), "(", statement:span(where), ")", hole))
end

local function new_filter(context, input)
  if not input.semi_joins then return end
  local hole = { as = "sql", author = "moonshard" }
  hole.fill = fill(hole)
  local has_where = input.where and input.where[1] or input.query and input.query.node.whereClause
  input.key_filter = { hole = hole, keyword = has_where and " AND " or " WHERE ", sources = {} }
  if input.kind == "subplan" then add_to_where(context.statement, input, hole) end
end

---Gives the inputs of a gather their holes. Call it before their SQL is written.
---@param context moonshard.Context
---@param node moonshard.LogicalGather
function key_filters.prepare(context, node)
  for _, input in ipairs(node.inputs) do new_filter(context, input) end
end

local function column_names(context, input)
  if input.kind ~= "subplan" then return fetch.column_names(context, input.item) end
  return function(column)
    local reference = assert((column.item and column.from or column).expression)
    return table.concat(map(reference.fields, function(field) return context:quote_name(field.sval) end), ".")
  end
end

local function add_source(context, input, semi_join, spool)
  local source, compared = { spool = spool, positions = {}, names = {} }, {}
  local name_of = column_names(context, input)
  for i, own in ipairs(semi_join.own) do
    source.positions[i] = position_of(semi_join.source, spool, semi_join.theirs[i])
    source.names[i], compared[i] = name_of(own), columns.base(own)
    if not source.positions[i] then return end
  end
  add_routes(context, source, compared[1].item, compared)
  return source
end

---Has the keys of Spools choose the nodes of an input that stays on the shards.
---@param context moonshard.Context
---@param input moonshard.LogicalFetch
---@param spool_of table<moonshard.Logical, moonshard.SpoolOperator> by input
function key_filters.route_by_inputs(context, input, spool_of)
  for _, each in ipairs(input.semi_joins or NOTHING) do
    if spool_of[each.source] then add_source(context, input, each, spool_of[each.source]) end
  end
end

---Tells each Spool of a gather which others can give it keys.
---@param context moonshard.Context
---@param node moonshard.LogicalGather
---@param spool_of table<moonshard.Logical, moonshard.SpoolOperator> by input
function key_filters.connect(context, node, spool_of)
  local in_place = tables_in_place(node)
  local all = table.move(in_place, 1, #in_place, #node.inputs + 1, { unpack(node.inputs) })
  for _, input in ipairs(in_place) do
    new_filter(context, input)
    spool_of[input] = read_keys(context, node, input, all)
  end
  local holder
  for _, input in ipairs(all) do
    local spool = spool_of[input]
    for _, each in ipairs(input.semi_joins or NOTHING) do
      local source = spool_of[each.source] and add_source(context, input, each, spool_of[each.source])
      if source then table.insert(input.key_filter.sources, source) end
    end
    spool.key_filter, spool.is_filtered = input.key_filter, input.kind ~= "table" or input.where[1] ~= nil
    holder = holder or spool.key_filter and spool
  end
  -- No SQL holds these rows, but whatever walks the tree must find them, to take a snapshot where they are read.
  for _, input in ipairs(in_place) do table.insert(holder.inputs, spool_of[input]) end
end

---Has the rows of an uncorrelated subquery choose the nodes, as in `WHERE user_id IN (SELECT ...)`.
---@param context moonshard.Context
---@param query moonshard.Query the subquery, which runs first
---@param spool moonshard.SpoolOperator
function key_filters.route_by_subquery(context, query, spool)
  local sublink, outer, statement = query.sublink, assert(query.parent), context.statement
  local is_equality = not sublink.operName or tree.builtin_name(sublink.operName) == "="
  if sublink.subLinkType ~= "ANY_SUBLINK" or not is_equality then return end
  if not index_of(tree.conjuncts(outer.node.whereClause), sublink) then return end
  if statement.query.kind ~= "select" or inputs.locks_rows(statement.query --[[@as moonshard.Query]]) then return end
  local test, positions, compared = sublink.testexpr, {}, {}
  for i, cell in ipairs(test.tag == "RowExpr" and test.args or { test }) do
    if tree.is_star(cell) then return end
    positions[i], compared[i] = i, columns.of(cell)
  end
  -- Under another collation, 'a' may equal 'A', which lies on another node.
  if inputs.has_collations(statement) then return end
  for _, item in ipairs(statement.tables) do
    if item.query == outer then add_routes(context, { spool = spool, positions = positions }, item, compared) end
  end
end

return key_filters
