-- Plans an INSERT: which cell of each row holds which key, and which key must be generated.
local Builder = require "moonshard.plan.dml.write"
local collections = require "moonshard.util.collections"
local Context = require "moonshard.rewrite.context"
local broadcast_check = require "moonshard.plan.dml.broadcast_check"
local canonical = require "moonshard.key.canonical"
local colocation = require "moonshard.plan.analysis.colocation"
local defaults = require "moonshard.plan.dml.defaults"
local distributed = require "moonshard.plan.distributed"
local draws = require "moonshard.plan.dml.draws"
local errors = require "moonshard.util.errors"
local evaluation = require "moonshard.plan.dml.evaluation"
local insert_select = require "moonshard.plan.dml.insert_select"
local modify = require "moonshard.plan.dml.modify"
local parameter_types = require "moonshard.plan.dml.parameter_types"
local parent_lookup = require "moonshard.plan.dml.parent_lookup"
local placement = require "moonshard.topology.placement"
local point = require "moonshard.plan.point"
local query_properties = require "moonshard.sql.query_properties"
local shard_key_check = require "moonshard.plan.dml.shard_key_check"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"
local values = require "moonshard.sql.values"

local insert = {}

---@class moonshard.Insert
---@field target moonshard.Conditions
---@field names? string[] the column of each cell; nil when neither the statement nor a catalog tells
---@field cell_of table<string, integer>
---@field rows? moonshard.List nil for DEFAULT VALUES and for a query
---@field from_query? boolean
---@field expands? boolean its one row of VALUES calls a set-returning function, and is read as a select list
---@field drawn table<string, true> the columns whose default is drawn from a sequence first
---@field keeps_runs? boolean a unit takes only rows that follow one another
---@field updates? boolean ON CONFLICT DO UPDATE, which raises 21000 if two of its rows hit the same row
---@field generated? { column: string, generator: table, cell: integer?, definition: moonshard.StoredColumn? }

---@class moonshard.InsertOperator: moonshard.Write
---@field insert moonshard.Insert
---@field tables moonshard.Conditions[] every table in the template
---@field follows_parents boolean a Lookup around it finds each row's data source

---@class moonshard.LookupOperator: moonshard.Operator
---@field lookup moonshard.ParentLookup
---@field insert moonshard.Insert whose join keys it looks for

local function is_plain_values(source)
  local node = source.node
  return source.kind == "values" and not (node.sortClause or node.limitCount or node.limitOffset or node.withClause)
end

local function column_names(query)
  local relation, source = query.target.relation, query.source
  local names = collections.map(query.node.cols or {}, function(column) return column.name end)
  if query.node.cols or not source then return names end
  if not relation then return nil end
  for i = 1, math.min(#source.outputs, #relation.columns) do
    names[i] = relation.columns[i].name
  end
  return names
end

local function note_parameter_types(query, names)
  local relation = query.target.relation
  for _, row in ipairs(relation and query.source.node.valuesLists or {}) do
    for j, cell in ipairs(row.items) do
      local definition = relation.column_named[names[j]]
      if cell.tag == "ParamRef" and definition then cell.family = canonical.family(definition.type) end
    end
  end
end

local function has_star(source)
  return collections.any(source.node.valuesLists, function(row) return collections.any(row.items, tree.is_star) end)
end

-- PostgreSQL allows `VALUES (generate_series(1, 3))` only if the list has one row.
local function returns_sets(source, known)
  local found = query_properties.any_own(source.node, function(node)
    local routine = node.tag == "FuncCall" and known:routine(node.funcname[#node.funcname].sval)
    return routine and routine.returns_set
  end)
  if found and source.node.valuesLists[2] then errors.refuse("set-returning functions are not allowed in VALUES") end
  return found
end

-- A cell cannot be evaluated by itself if it reads a WITH query, or has a subquery that must not run first.
local function needs_query(source)
  local is_tied = source.reads_outer_cte or (source.statement.unpushed and source.children[1])
  return is_tied and not tree.find(source.node, tree.is_default)
end

---@param context moonshard.Context
---@param query moonshard.Query
---@param target moonshard.Conditions
---@return moonshard.Insert
function insert.describe(context, query, target)
  local statement = context.statement
  local found = { target = target, names = column_names(query), cell_of = {} }
  for j, name in ipairs(found.names or {}) do
    found.cell_of[name] = j
  end
  local source = query.source
  local expands = source and is_plain_values(source) and returns_sets(source, context.catalog)
  found.expands = source and expands and not tree.find(source.node, tree.is_default) or nil
  found.from_query = found.expands
    or source and (not is_plain_values(source) or has_star(source) or needs_query(source))
  if query.source and not found.from_query then
    note_parameter_types(query, found.names)
    found.rows = values.rows(statement, query.source.node)
    if not found.rows then errors.raise("syntax", "VALUES lists must all be the same length") end
    if found.names and #found.names ~= found.rows.arity then
      local excess = #found.names < found.rows.arity and "expressions than target columns"
        or "target columns than expressions"
      errors.raise("syntax", "INSERT has more %s", excess)
    end
  end
  local key = target.table.key
  local cell = key and found.cell_of[key.column]
  if key and found.names and (not cell or not found.rows or defaults.says_default(statement, found.rows, cell)) then
    local definition = query.target.relation and query.target.relation.column_named[key.column]
    found.generated = { column = key.column, generator = key.generator, cell = cell, definition = definition }
    if expands and found.rows then
      errors.refuse("the rows of a set would share one generated %s: leave out each DEFAULT", key.column)
    end
  end
  found.drawn = draws.by_default(statement, query, found)
  if expands and found.rows and next(found.drawn) then
    errors.refuse("the rows of a set would share one value of %s: leave out each DEFAULT", (next(found.drawn)))
  end
  return found
end

local function check_columns(query)
  local relation = query.target.relation
  for _, column in ipairs(relation and query.node.cols or {}) do
    if not relation.column_named[column.name] then
      errors.raise("undefined_column", 'column "%s" of relation "%s" does not exist', column.name, relation.name)
    end
  end
end

local function check_keys(query)
  local relation, logical = query.target.relation, query.target.table
  for _, name in ipairs(relation and placement.of(logical).columns or {}) do
    local definition = relation.column_named[name] or {}
    if definition.identity and query.node.override == "OVERRIDING_USER_VALUE" and logical.key
      and logical.key.column == name then
      errors.refuse("OVERRIDING USER VALUE would replace %s.%s, which decides the row's node", logical.name, name)
    elseif definition.generated then
      errors.refuse("%s.%s decides the row's node, so it cannot be a generated column", logical.name, name)
    end
  end
end

local function calls_nextval(node)
  return node.tag == "FuncCall" and node.funcname[#node.funcname].sval == "nextval"
end

local function looks_up_parents(query)
  local link = query.target.table.parent_link
  return link ~= nil and link.looked_up
end

local function takes_default(statement, query, found, test)
  local relation = found.rows and query.target.relation
  for _, definition in ipairs(relation and relation.columns or {}) do
    local cell = found.cell_of[definition.name]
    if test(definition) and (not cell or defaults.says_default(statement, found.rows, cell)) then return true end
  end
  return false
end

local function takes_key_from_default(statement, query, found)
  return takes_default(statement, query, found, function(definition)
    return defaults.places_row(found, definition)
  end)
end

local function prepare(context)
  local statement, found = context.statement, context.facts.insert
  local query, logical = assert(statement.query), found.target.table
  modify.check(statement)
  check_columns(query)
  check_keys(query)
  if not found.names and not found.from_query and logical.kind ~= "broadcast" then
    errors.refuse("without the columns of %s, this INSERT cannot be routed: list them, or name a schema file",
      logical.name)
  end
  local node = query.node
  -- If rows may be skipped, we cannot tell which row of VALUES a returned row is. To keep RETURNING in order, each
  -- run of neighbouring rows for one node is then a statement of its own.
  local conflict = node.onConflictClause or {}
  local may_skip = conflict.action == "ONCONFLICT_NOTHING" or conflict.whereClause ~= nil or query.target.may_skip_row
  found.keeps_runs = node.returningList and may_skip
  found.updates = conflict.action == "ONCONFLICT_UPDATE"
  return statement, query, found
end

local function evaluates_defaults(query, found)
  for _, definition in ipairs(query.target.relation and query.target.relation.columns or {}) do
    if defaults.runs_first(found, definition) or found.drawn[definition.name] then return true end
  end
  return false
end

-- DEFAULT VALUES  ->  VALUES (DEFAULT), so that there is a row to which the evaluated defaults can be added.
local function as_row_of_defaults(context, query)
  local statement = context.statement
  local first = query.target.span.last + (query.node.relation.alias and 3 or 1)
  local row = template.token("replace", { first = first, last = first + 1 }, "VALUES (DEFAULT)")
  local steps = template.whole(Context.new(statement, context.rules, context.catalog), { row })
  return { kind = "rewrite", template = steps, next = context.facts.decorator, transforms = {} }
end

---@param context moonshard.Context
---@return moonshard.Plan
function insert.plan(context)
  local statement, query, found = prepare(context)
  if not query.source and evaluates_defaults(query, found) then return as_row_of_defaults(context, query) end
  local is_plain = found.target.table.kind ~= "broadcast" and not found.from_query
  is_plain = is_plain and not statement.queries[found.rows and 3 or 2]
  is_plain = is_plain and not looks_up_parents(query) and not shard_key_check.is_wanted(statement, query, found)
  is_plain = is_plain and not takes_key_from_default(statement, query, found)
  if not is_plain or next(found.drawn) or tree.find(query.node, calls_nextval) then
    return { kind = "insert", always_distributed = true }
  end
  local plan = { kind = "insert", insert = found, tables = context.facts.conditions }
  -- A repeated parameter gets its type from its first use, which only one unit may keep.
  plan.template, plan.shares_params = template.whole(context), statement.params_repeat or nil
  plan.reads_clock = takes_default(statement, query, found, defaults.reads_clock)
  plan.point = point.of_insert(found, plan.template)
  return plan
end

local function only_write(statement)
  local writes = collections.filter(statement.queries, function(query) return query.target end)
  return not writes[2] and writes[1] or nil
end

---Plans a SELECT around one plain INSERT inside WITH, which is sent whole if one node has all its rows.
---@param context moonshard.Context
---@return moonshard.Plan? plan nil for any other statement
function insert.plan_inside_with(context)
  local statement, tables = context.statement, context.facts.conditions
  local query = only_write(statement)
  local logical = query and query.cte and query.kind == "insert" and query.target.table
  if not (query and logical and logical.nodes[2]) or logical.kind == "broadcast" then return nil end
  local found = insert.describe(context, query, tables[query.target.index])
  if not (found.rows and found.names) or found.generated or query.node.override == "OVERRIDING_USER_VALUE"
    or looks_up_parents(query) or shard_key_check.is_wanted(statement, query, found)
    or takes_key_from_default(statement, query, found) or next(found.drawn) or tree.find(query.node, calls_nextval) then
    return nil
  end
  modify.check(statement)
  check_columns(query)
  local plan = { kind = "write", tables = tables, template = template.whole(context) }
  plan.inner = { insert = found, tables = { found.target } }
  plan.reads_clock = takes_default(statement, query, found, defaults.reads_clock)
  return plan
end

local function reads_other_nodes(query)
  for _, item in ipairs(colocation.tables(query)) do
    if item ~= query.target and item.table.kind ~= "broadcast" then return true end
  end
  return false
end

-- A subquery that every node runs, or a WITH query that several cells read, must give the same rows on each.
local function nodes_may_disagree(query)
  for _, part in ipairs { query, query.source } do
    for _, sublink in ipairs(part.sublinks) do
      local is_shared = part == query or sublink.query.reads_outer_cte
      if is_shared and not colocation.is_whole(sublink.query, {}) then return true end
    end
  end
  return false
end

local function plan_values(context, query, found)
  local logical, overrides, tables = found.target.table, {}, {}
  if reads_other_nodes(query) or nodes_may_disagree(query) then
    overrides = distributed.fetch_remote(context, query, true)
    if logical.nodes[2] and nodes_may_disagree(query) then
      errors.refuse("the nodes of %s cannot each be given the rows that this write reads", logical.name)
    end
  end
  for i, item in ipairs(colocation.tables(query)) do
    if item ~= query.target and item.table.kind ~= "broadcast" then
      errors.refuse("the VALUES of an INSERT into %s cannot read %s in this way", logical.name, item.table.name)
    end
    tables[i] = context.facts.conditions[item.index]
  end
  local lookup = looks_up_parents(query) and parent_lookup.lookup(query.target, context.catalog)
  local as_typed = template.whole(context, overrides[1] and overrides)
  local drawn = draws.plan(context, found)
  local evaluations = evaluation.plan(context, found, drawn)
  modify.require_sharable(context.statement, logical)
  local builder = Builder.new(context, overrides, { kind = "insert", insert = found, tables = tables,
    follows_parents = looks_up_parents(query), tier = "concat", reason = "each node changes its own rows" }, tables)
  shard_key_check.wrap(builder)
  broadcast_check.wrap(builder, found.names)
  if lookup then
    builder:wrap { kind = "lookup", lookup = lookup, insert = found, tier = "lookup",
      reason = "these units find the parents, and then each row goes to its parent's source" }
  end
  builder:wrap { kind = "evaluate", insert = found, tables = tables, evaluations = evaluations, as_typed = as_typed,
    draws = drawn }
  return builder:finish()
end

---Plans an INSERT that needs a server before its rows can be placed, or a check after.
---@param context moonshard.Context
---@return moonshard.Plan
function insert.plan_distributed(context)
  local _, query, found = prepare(context)
  local plan = distributed.prepare(context)
  plan.operator = found.from_query and insert_select.plan(context) or plan_values(context, query, found)
  plan.writes_copies = found.target.table.kind == "broadcast"
  parameter_types.add(context, plan)
  return plan
end

return insert
