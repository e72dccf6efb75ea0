-- Finds the code that a statement would run inside the database, and tells the planner what that code may do.
local any = require("moonshard.util.collections").any
local Inspector = require "moonshard.plan.analysis.routines.inspector"
local errors = require "moonshard.util.errors"
local exclusion = require "moonshard.plan.ddl.exclusion"
local references = require "moonshard.sql.references"
local referential_actions = require "moonshard.plan.analysis.referential_actions"
local tree = require "moonshard.sql.tree"

local routines = {}

local READ = { select = true }
local VIEWS = { v = true, m = true }

---@class moonshard.StatementCode: moonshard.CodeEffects
---@field source? string the data source that has the tables which the statement's functions use

local function add_sources(list, sources)
  for _, source in ipairs(sources) do
    if not list[source] then list[#list + 1], list[source] = source, true end
  end
end

-- Any expression may be evaluated wherever one of the tables is. A broadcast table is read where the others are.
local function sources_of(statement)
  local sources = {}
  for _, item in ipairs(statement.tables) do
    if item.table.kind ~= "broadcast" or item == item.query.target then add_sources(sources, item.table.sources) end
  end
  return sources[1] and sources or nil
end

local function inspect_table(context, item, effects)
  local events, relation = item == item.query.target and references.events_of(item.query.node), item.relation
  if not relation or relation.schema == "pg_catalog" or relation.schema == "information_schema" then return end
  if not (events or VIEWS[relation.kind] or relation.row_security) then return end
  if events and (events.insert or events.update) then exclusion.check_write(item.table, relation) end
  local inspector = Inspector.new(context.rules, context.catalog, effects, item.table.sources)
  local use = { schema = item.node.schemaname, name = item.node.relname, events = events or READ, relation = relation }
  effects.may_skip_row = nil
  for _, code in ipairs(inspector:attached({}, use, item.table)) do
    if code.action then referential_actions.check(context.rules, item, code.action) end
    if code.before_row and events and (events.insert or events.update) then
      item.has_before_trigger, item.may_skip_row = true, effects.may_skip_row
    end
  end
end

-- `c.label` calls label(c) if the table has no such column.
local function add_field_calls(statement, calls)
  for _, node in ipairs(statement.references) do
    local name = node.fields[2] and node.fields[#node.fields].sval
    if name and node.item and not node.column and not node.item.open and node.item.system_column ~= name then
      calls[#calls + 1] = { kind = "function", name = name, args = { node } }
    end
  end
end

local function is_operation(node)
  return node.tag == "A_Expr" or node.tag == "TypeCast"
end

-- A table's definition tells whether its database has such code, so most statements need not ask.
local function may_run_unnamed(statement, effects)
  if not statement.tables[1] then return effects.functions or tree.find(statement.root, is_operation) end
  return any(statement.tables, function(item) return item.relation and item.relation.has_unnamed_code end)
end

-- Most statements do not use that code, so it is only read again each second, and not checked on every call.
local function inspect_unnamed(setting, effects, sources)
  local own = { entries = {} }
  Inspector.new(setting.rules, setting.catalog, own, sources or { setting.rules.default_source }):unnamed()
  if not own.functions then return end
  table.move(own.entries, 1, #own.entries, #effects.entries + 1, effects.entries)
  effects.may_write = effects.may_write or own.may_write
  effects.leaves_session_state = effects.leaves_session_state or own.leaves_session_state
end

---Refuses a query whose functions, views or triggers would see only part of a table. Notes on its targets what
---their triggers may do.
---@param context moonshard.Context
---@return moonshard.StatementCode
function routines.of_query(context)
  local statement, effects = context.statement, { entries = {} }
  if not context.catalog.code then return effects end
  for _, item in ipairs(statement.tables) do inspect_table(context, item, effects) end
  local inspector = Inspector.new(context.rules, context.catalog, effects, sources_of(statement))
  local calls = references.of_query(statement.root).code
  add_field_calls(statement, calls)
  for _, call in ipairs(calls) do inspector:call({}, call, true) end
  if may_run_unnamed(statement, effects) then inspect_unnamed(context, effects, inspector.sources) end
  for _, item in ipairs(statement.tables) do
    local sources = item.relation and item.relation.unnamed_code_on
    if sources then inspect_unnamed(context, effects, sources) end
  end
  for _, item in ipairs(effects.runs_user_code and statement.tables or {}) do item.runs_user_code = true end
  effects.source = inspector.needs_source and assert(inspector.sources)[1] or nil
  return effects
end

-- A table's own check covers its triggers. It does not cover policies, rules, or a table that only code names.
local function needs_stamp(entry)
  if entry.kind ~= "table" then return false end
  return not entry.version or entry.version.row_security
    or any(entry.rows, function(code) return code.kind == "rule" end)
end

---@param plan moonshard.Plan
---@param code moonshard.StatementCode
function routines.apply(plan, code)
  plan.may_write = plan.may_write or plan.kind == "read" and code.may_write or nil
  plan.leaves_session_state = plan.leaves_session_state or code.leaves_session_state
  for name in pairs(code.functions or {}) do
    plan.functions = plan.functions or {}
    plan.functions[name] = true
  end
  plan.runs_user_code, plan.uses_unknown_tables = code.runs_user_code, code.uses_unknown_tables
  plan.may_catch_errors = code.may_catch_errors
  plan.stored_code = code.entries[1] and code.entries or nil
  for _, entry in ipairs(code.entries) do
    if needs_stamp(entry) then
      plan.functions, plan.stamped_code = plan.functions or {}, plan.stamped_code or {}
      table.insert(plan.stamped_code, entry)
    end
  end
  if not code.source then return end
  if (plan.sequence_source or code.source) ~= code.source then
    errors.refuse("one query cannot use a sequence of one data source and a function over the tables of another")
  end
  plan.function_source = code.source
end

---Finds the one data source that can run a DO block or a procedure.
---@param draft moonshard.Draft|moonshard.Context
---@param node moonshard.Node
---@return string source
---@return table<string, true>? advisory_locks as in a Plan
function routines.source_of_block(draft, node)
  local inspector = Inspector.new(draft.rules, draft.catalog, { entries = {} })
  if not draft.catalog.code then
    if inspector:has_everything(draft.rules.default_source) then return draft.rules.default_source end
    errors.refuse("DO and CALL cannot be routed without a connection: where they run depends on the code they reach")
  end
  inspector:body({ label = node.tag == "DoStmt" and "the DO block" or nil }, references.of_command(node))
  inspect_unnamed(draft, inspector.effects, inspector.sources)
  return inspector.sources and inspector.sources[1] or draft.rules.default_source, inspector.effects.advisory_locks
end

local function attached(inspector, range_var, events)
  local schema, name = range_var.schemaname, range_var.relname
  inspector:attached({}, { schema = schema, name = name, events = events }, inspector.rules:table(schema, name))
end

local function expressions(inspector, node)
  for _, call in ipairs(references.of_query(node).code) do inspector:call({}, call, true) end
end

local function query(inspector, node)
  expressions(inspector, node)
  for _, use in ipairs(references.of_query(node).tables) do
    attached(inspector, { schemaname = use.schema, relname = use.name }, use.events)
  end
end

-- The DDL that runs code. CREATE TRIGGER does not, but once it had succeeded every write would be refused.
local DEFINITIONS = { AlterTableStmt = expressions, AlterDomainStmt = expressions, IndexStmt = expressions }
DEFINITIONS.CreateTableAsStmt, DEFINITIONS.SelectStmt = query, query

function DEFINITIONS.RefreshMatViewStmt(inspector, node)
  attached(inspector, node.relation, READ)
end

function DEFINITIONS.TruncateStmt(inspector, node)
  for _, range_var in ipairs(node.relations) do
    inspector.sources = inspector.rules:table(range_var.schemaname, range_var.relname).sources
    attached(inspector, range_var, { truncate = true })
  end
end

function DEFINITIONS.CreateTrigStmt(inspector, node)
  local names, frame = tree.names(node.funcname), { transition_tables = {} }
  frame.label = ('trigger "%s" on "%s"'):format(node.trigname, node.relation.relname)
  frame.masked = inspector.rules:masked_columns(node.relation.schemaname, node.relation.relname)
  for i, transition in ipairs(node.transitionRels or {}) do frame.transition_tables[i] = transition.name end
  inspector:call(frame, { kind = "function", schema = names[#names - 1], name = names[#names], args = {} })
end

-- Statements do not name the function behind `a + b` or an implicit cast, so it is read when it gets that job.
local function unnamed_function(inspector, label, name_list)
  local names = tree.names(name_list)
  inspector:call({ label = label }, { kind = "function", schema = names[#names - 1], name = names[#names] })
end

function DEFINITIONS.DefineStmt(inspector, node)
  for _, option in ipairs(node.kind == "OBJECT_OPERATOR" and node.definition or {}) do
    if (option.defname == "function" or option.defname == "procedure") and option.arg and option.arg.names then
      unnamed_function(inspector, "the operator", option.arg.names)
    end
  end
end

function DEFINITIONS.CreateCastStmt(inspector, node)
  if node.func then unnamed_function(inspector, "the cast", node.func.objname) end
end

---@param draft moonshard.Draft with its places
---@param node moonshard.Node
function routines.check_definition(draft, node)
  local inspect, sources = DEFINITIONS[node.tag], {}
  -- The engine runs that query as a statement of its own, which is inspected then.
  if draft.facts.from_query and draft.facts.from_query.query then return end
  if not (inspect and draft.catalog.code and draft.places[1]) then return end
  for _, place in ipairs(draft.places) do add_sources(sources, { place.source }) end
  inspect(Inspector.new(draft.rules, draft.catalog, { entries = {} }, sources), node)
end

return routines
