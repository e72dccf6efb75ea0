-- Plans one statement: parses it, runs the decorators over it, and hands it to the planner for its kind.
local collections = require "moonshard.util.collections"
local Context = require "moonshard.rewrite.context"
local Statement = require "moonshard.sql.statement"
local advisory_locks = require "moonshard.plan.analysis.advisory_locks"
local broadcast_locks = require "moonshard.plan.analysis.broadcast_locks"
local conditions = require "moonshard.plan.analysis.conditions"
local copy_from = require "moonshard.plan.copy_from"
local currval = require "moonshard.plan.analysis.currval"
local ddl = require "moonshard.plan.ddl"
local directories = require "moonshard.plan.analysis.directories"
local do_block = require "moonshard.plan.do_block"
local effects = require "moonshard.plan.analysis.effects"
local errors = require "moonshard.util.errors"
local explain = require "moonshard.plan.explain"
local implied_predicates = require "moonshard.plan.analysis.implied_predicates"
local insert = require "moonshard.plan.dml.insert"
local lookup_indexes = require "moonshard.plan.analysis.lookup_indexes"
local modify = require "moonshard.plan.dml.modify"
local modifying_cte = require "moonshard.plan.dml.modifying_cte"
local parent_lookup = require "moonshard.plan.dml.parent_lookup"
local parse = require "moonshard.ffi.parse"
local passes = require "moonshard.rewrite.passes"
local physical_names = require "moonshard.plan.analysis.physical_names"
local placement = require "moonshard.topology.placement"
local protected_columns = require "moonshard.plan.analysis.protected_columns"
local read = require "moonshard.plan.read"
local resolve = require "moonshard.sql.resolve"
local routines = require "moonshard.plan.analysis.routines"
local session = require "moonshard.plan.session"
local shape = require "moonshard.ffi.shape"
local views = require "moonshard.plan.views"

local planner = {}

---@class moonshard.Setting
---@field rules moonshard.Rules
---@field catalog moonshard.Catalog

---@class moonshard.PlanRequest
---@field decorator integer the first one to run
---@field distributed boolean plan it for many nodes
---@field unpushed? boolean and leave every expression that may fail to the last step
---@field fetches_all? boolean and fetch ahead all that a write reads
---@field reader table the router's functions that read a call, which holes use
---@field explains? boolean leave the rewrite context in `context`
---@field context? moonshard.Context

local BASE_BYTES, BYTES_PER_TOKEN = 2000, 150
-- A distributed plan may have an operator and a template for each table.
local BYTES_PER_TABLE, DISTRIBUTED_BYTES = 2000, 5000

local function weight_of(statement, request)
  local per_table = request.distributed and DISTRIBUTED_BYTES or BYTES_PER_TABLE
  return BASE_BYTES + BYTES_PER_TOKEN * statement.tokens.n + (statement.tables and #statement.tables * per_table or 0)
end

local function require_tables(statement)
  for _, item in ipairs(statement.tables) do
    if item.missing then
      local schema = item.node.schemaname and item.node.schemaname .. "." or ""
      errors.raise("undefined_table", 'relation "%s%s" does not exist', schema, item.node.relname)
    end
  end
end

---A list that is compared with a sharding column.
---@class moonshard.KeyList
---@field list moonshard.List
---@field share fun(call: moonshard.Execution, place: moonshard.Place): integer[]? the unit's items, from 0; nil for all
---@field elements fun(call: moonshard.Execution): any[] of a list that is one array value

local function keyed_list(reader, found, test)
  return {
    list = test.list,
    share = function(call, place)
      local node = place[found.index]
      return node and reader.share(call, found, test, node)
    end,
    elements = function(call)
      return reader.elements(call, test.list)
    end,
  }
end

local function analyse(context)
  local statement, found, lists = context.statement, {}, {}
  implied_predicates.find(statement)
  for i, item in ipairs(statement.tables) do
    parent_lookup.resolve(item, context.catalog)
    found[i] = conditions.of(item)
    local is_inserted = item.query.kind == "insert" and item == item.query.target
    if item.table.requires_key and not found[i].groups and not is_inserted and not item.table.hinted then
      errors.refuse("the rules require a condition on a sharding column of %s", item.table.name)
    end
    for _, test in ipairs(found[i].lists) do
      lists[#lists + 1] = keyed_list(context.reader, found[i], test)
    end
  end
  context.facts.conditions, context.facts.lists = found, lists
  if statement.query.kind == "insert" then
    context.facts.insert = insert.describe(context, statement.query, found[statement.query.target.index])
  end
end

local function writes_anything(statement)
  return collections.any(statement.queries, function(query) return query.target end)
end

---A table as a plan assumes it.
---@class moonshard.TableUse
---@field table moonshard.Table
---@field relation moonshard.Relation
---@field schema? string as the statement has it

local function uses_of(statement)
  local uses, seen, only = {}, {}, not statement.tables[2] and statement.tables[1]
  for _, item in ipairs(statement.tables) do
    if item.relation and not seen[item.relation] then
      seen[item.relation] = true
      uses[#uses + 1] = { table = item.table, relation = item.relation, schema = item.node.schemaname }
    end
  end
  if not only or not only.relation then return uses end
  -- Most plans have one table, and can share this list.
  only.relation.sole_use = only.relation.sole_use or uses
  return only.relation.sole_use[1].schema == uses[1].schema and only.relation.sole_use or uses
end

-- The tables that a write changes. Nil if it names only one table, since that must be the target.
local function written_relations(statement)
  if not statement.tables[2] then return nil end
  local written = {}
  for _, query in ipairs(statement.queries) do
    if query.target and query.target.relation then written[query.target.relation] = true end
  end
  return written
end

-- Without a catalog, a key's type is guessed from its value, and "7" may belong elsewhere than 7.
local function untyped_keys(context)
  local names = {}
  for _, found in ipairs(context.facts.conditions) do
    local is_routed = found.groups or context.facts.insert and context.facts.insert.target == found
    for _, column in ipairs(is_routed and found.table.kind == "sharded" and placement.of(found.table).columns or {}) do
      local name = found.table.name .. "." .. column
      if not (found.keys[column].type or names[name]) then names[#names + 1], names[name] = name, true end
    end
  end
  return names[1] and table.concat(names, ", ")
end

-- A cursor's rows are read ahead, so no server knows which of them is the current one.
local function refuse_current_of(statement)
  for _, query in ipairs(statement.queries) do
    if query.node.whereClause and query.node.whereClause.tag == "CurrentOfExpr" then
      errors.refuse("WHERE CURRENT OF is not supported: fetch the row's key, and name it in WHERE")
    end
  end
end

local function plan_query(context, request)
  local statement = context.statement
  resolve.statement(statement, statement.root, context.rules, passes.catalog(context, request.decorator))
  refuse_current_of(statement)
  local physical = physical_names.check_query(statement, context.rules)
  require_tables(statement)
  local inlined = request.decorator == 1 and views.first_pass(context)
  if inlined then return inlined end
  if request.decorator == 1 then protected_columns.check_query(context) end
  local rewritten = passes.first_pass(context, request.decorator, "decorate", analyse)
  if rewritten then return rewritten end
  statement.unpushed, statement.fetches_all = request.unpushed, request.fetches_all
  local code = routines.of_query(context)
  analyse(context)
  passes.last_pass(context, "decorate")
  broadcast_locks.check(context)
  directories.check_query(context)
  local may_write, leaves_session_state = effects.of(statement, context.catalog)
  local sequence_effects = currval.plan(context, code)
  local inserts = context.facts.insert and statement.query.target.table.kind ~= "single"
  local kind = inserts and insert or writes_anything(statement) and modify or read
  local inner = request.distributed and modifying_cte.first_write(statement)
  local plan = inner and modifying_cte.plan(context, inner) or request.distributed and kind.plan_distributed(context)
    or kind == modify and insert.plan_inside_with(context) or kind.plan(context)
  plan.decorator, plan.once = context.facts.decorator, plan.once or context.facts.provisional
  plan.uses, plan.may_write, plan.leaves_session_state = uses_of(statement), may_write, leaves_session_state
  for _, use in ipairs(plan.uses) do plan.has_dynamic_nodes = plan.has_dynamic_nodes or use.table.dynamic and true end
  plan.untyped, plan.sequence_effects = untyped_keys(context), sequence_effects
  plan.written = kind ~= read and written_relations(statement) or nil
  routines.apply(plan, code)
  advisory_locks.apply(context, plan, code.advisory_locks)
  lookup_indexes.apply(context, plan)
  -- Each alternative of a Choose is a whole plan.
  plan.bytes = (context.facts.alternatives or 0) * weight_of(statement, request)
  plan.by_position = inserts and not statement.root.cols or nil
  -- The short path for points reads no hint.
  if physical then plan.physical, plan.point = physical, nil end
  return plan
end

local function plan_statement(statement, setting, request)
  if statement.root.tag == "ExplainStmt" then return explain.plan(statement, statement.root) end
  local plan = session.plan(statement)
  if plan then return plan end
  local context = Context.new(statement, setting.rules, setting.catalog, request.reader)
  if request.explains then request.context = context end
  if resolve.is_query(statement.root) and not statement.root.intoClause then return plan_query(context, request) end
  if statement.root.tag == "CopyStmt" then return copy_from.plan(context) end
  physical_names.check_definition(context)
  protected_columns.check_definition(context)
  directories.check_definition(context)
  plan = passes.first_pass(context, request.decorator, "decorate_definition") or do_block.plan(context)
    or ddl.plan(context)
  plan.once, plan.from_query = true, context.facts.from_query
  lookup_indexes.apply_to_definition(context, plan)
  local defined = (statement.root.tag == "CreateStmt" or statement.root.tag == "AlterTableStmt")
    and statement.root.relation
  plan.defines = defined and { schemaname = defined.schemaname, relname = defined.relname } or nil
  return plan
end

---Fails the statement, since the text that a decorator made of it is not one statement.
---@param rules moonshard.Rules
---@param next_decorator integer
---@param fault string
function planner.blame_rewrite(rules, next_decorator, fault)
  local author = rules.decorators[next_decorator - 1].name
  errors.raise("plugin_failed", 'the SQL that "%s" wrote is invalid: %s', author, fault)
end

local function parse_statement(text, setting, request)
  if request.decorator == 1 then return Statement.parse(text) end
  local ok, outcome = errors.try(Statement.parse, text)
  if ok then return outcome end
  if outcome.sqlstate ~= errors.sqlstate.syntax then error(outcome, 0) end
  planner.blame_rewrite(setting.rules, request.decorator, outcome.message)
end

local function compile(text, setting, request)
  local statement = parse_statement(text, setting, request)
  if not statement then return { kind = "empty", bytes = BASE_BYTES }, {} end
  local plan = plan_statement(statement, setting, request)
  plan.bytes = (plan.bytes or 0) + weight_of(statement, request)
  return plan, statement.pins
end

---@param text string one statement
---@param setting moonshard.Setting
---@param request moonshard.PlanRequest
---@return moonshard.Plan plan
---@return integer[] pins the slots whose text the plan depends on
function planner.compile(text, setting, request)
  local ok, plan, pins = pcall(compile, text, setting, request)
  if ok then return plan, pins end
  if type(plan) == "string" and plan:find("stack overflow", 1, true) then
    errors.raise("too_complex", "the statement is nested too deeply")
  elseif type(plan) == "string" and plan:find("too many results to unpack", 1, true) then
    errors.raise("too_complex", "the statement is too complex to plan")
  end
  error(plan, 0)
end

---Splits a string of several statements. As in PostgreSQL, all must parse before any runs.
---@param text string
---@param param_count integer
---@return moonshard.Plan
function planner.script(text, param_count)
  local prepares = collections.any(parse.statement(text), function(each) return each.stmt.PrepareStmt end)
  if param_count > 0 or shape.state.max_param > 0 and not prepares then
    errors.raise("syntax", "cannot insert multiple commands into a prepared statement")
  end
  local texts = collections.map(shape.split(text), function(span) return text:sub(span.start + 1, span.stop) end)
  return { kind = "script", texts = texts, once = true, bytes = 0 }
end

return planner
