-- Plans currval and lastval, which the session answers, and finds how a statement changes what they give:
--   SELECT currval('ids')  ->  SELECT (SELECT $1::pg_catalog.int8 AS currval)
local any = require("moonshard.util.collections").any
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"
local references = require "moonshard.sql.references"
local sequences = require "moonshard.plan.analysis.sequences"
local template = require "moonshard.rewrite.template"
local tree = require "moonshard.sql.tree"

local currval = {}

---A call of a sequence function, or a default that makes one.
---@class moonshard.SequenceCall
---@field name? moonshard.Template gives the sequence's oid and name; nil for lastval
---@field source? string of the sequence
---@field beside? moonshard.SequenceCall[] of currval: the draws that a server makes in the same statement
---@field column? integer of nextval or setval in a select list
---@field is_setval? boolean

---@class moonshard.SequenceEffects
---@field outputs moonshard.SequenceCall[] the calls whose values are in the result
---@field inserted moonshard.SequenceCall[] the draws that an INSERT into a single table is sure to make
---@field read_back? string SQL for the oid and the currval of each of those
---@field is_unseen? boolean a server may draw other values too
---@field owners moonshard.SequenceOwner[] the tables of several nodes whose sequences it names
---@field computed? moonshard.SequenceCall[] the calls without a literal name, if a single table is on another source
---@field sets? boolean it calls setval

local function function_of(node)
  return node.tag == "FuncCall" and tree.builtin_name(node.funcname)
end

-- The argument is evaluated a second time, by itself.
local function can_stand_alone(node)
  return not tree.find(node, function(part)
    local name = function_of(part)
    return part.tag == "ColumnRef" or part.tag == "SubLink"
      or part.tag == "FuncCall" and name ~= "pg_get_serial_sequence" and name ~= "to_regclass"
  end)
end

local function naming(context, source, name)
  return { source = source, name = template.compose(context, { "SELECT s::pg_catalog.oid, s FROM CAST((", name,
    ") AS pg_catalog.regclass) AS s" }) }
end

local function call_of(context, node)
  return naming(context, sequences.source_of(context, node.args[1]), context.statement:span(node.args[1]))
end

local function find_outputs(context, effects, seen)
  local query = context.statement.query
  for i, target in ipairs(query.kind == "select" and query.node.targetList or {}) do
    local node = target.val
    if tree.is_star(node) then return end
    local name, is_called = function_of(node), true
    if name == "setval" and node.args and node.args[3] then
      is_called = references.constant(node.args[3]) == true
    end
    if (name == "nextval" or name == "setval") and node.args and can_stand_alone(node.args[1]) then
      -- setval(s, n, false) leaves currval as it is. The parser leaves out the value of a constant that is false.
      seen[node] = is_called or node.args[3].boolval ~= nil
      if is_called == true then
        local use = call_of(context, node)
        use.column, use.is_setval = i, name == "setval"
        table.insert(effects.outputs, use)
      end
    end
  end
end

-- pg_get_serial_sequence may name the sequence that the column had as a serial.
local IDENTITY_SEQUENCE = "(SELECT objid FROM pg_catalog.pg_depend JOIN pg_catalog.pg_attribute ON attrelid = refobjid "
  .. "AND attnum = refobjsubid WHERE refclassid = 'pg_catalog.pg_class'::pg_catalog.regclass AND classid = refclassid "
  .. "AND deptype = 'i' AND refobjid = %s::pg_catalog.regclass AND attname = %s)"

-- The names, as SQL, of the sequences that each column of an INSERT's VALUES is sure to draw from.
local function inserted_names(context, insert, effects, seen)
  local statement, names = context.statement, {}
  local query = statement.query
  local relation, is_single = query.target.relation, query.target.table.kind == "single"
  for _, definition in ipairs(relation and relation.columns or {}) do
    local cell = insert.cell_of[definition.name]
    for _, row in ipairs(cell and insert.rows and query.source.node.valuesLists or {}) do
      local name = sequences.drawn_by(statement, row.items[cell])
      seen[row.items[cell]], names[#names + 1] = name and true, name and quote.string(name)
    end
    if is_single and defaults.is_serial(definition)
      and (not cell or insert.rows and defaults.says_default(statement, insert.rows, cell)) then
      local name = definition.identity and IDENTITY_SEQUENCE:format(
        quote.string(quote.qualified(relation.schema, relation.name)), quote.string(definition.name))
        or definition.default:match "^nextval%(('[^']*')::regclass%)$"
      local is_sure = name and not insert.from_query and relation.kind ~= "v"
      names[#names + 1], effects.is_unseen = is_sure and name or nil, effects.is_unseen or not is_sure
    end
  end
  return is_single and names or {}
end

local READ_BACK = "%s::pg_catalog.oid, CASE WHEN pg_catalog.has_sequence_privilege(%s, 'SELECT, USAGE') "
  .. "THEN pg_catalog.currval(%s) END"

local function find_inserted(context, insert, effects, seen)
  local columns, is_listed = {}, {}
  for _, name in ipairs(inserted_names(context, insert, effects, seen)) do
    if not is_listed[name] then
      local sequence = name .. "::pg_catalog.regclass"
      is_listed[name], columns[#columns + 1] = true, READ_BACK:format(sequence, sequence, sequence)
      table.insert(effects.inserted, naming(context, insert.target.table.sources[1], name))
    end
  end
  effects.read_back = columns[1] and "SELECT " .. table.concat(columns, ", ")
end

local function has_serial(relation)
  return any(relation and relation.columns or {}, defaults.is_serial)
end

-- An INSERT inside WITH, MERGE or `SET id = DEFAULT` on a single table.
local function may_draw_by_default(statement)
  for _, query in ipairs(statement.queries) do
    local target = query.target
    if target and target.table.kind == "single" and has_serial(target.relation) then
      if query.kind == "merge" or query.kind == "insert" and query ~= statement.query then return true end
      local assigning = query.kind == "update" and query.node or query.node.onConflictClause
      if query.node.override == "OVERRIDING_USER_VALUE" or assigning and tree.find(assigning, tree.is_default) then
        return true
      end
    end
  end
  return false
end

local function replace(context, node, effects)
  local name = function_of(node)
  if effects.outputs[1] or effects.is_unseen or name == "lastval" and effects.inserted[1] then
    errors.refuse("%s cannot be used in a statement that may draw from the same sequence: use RETURNING", name)
  elseif node.args and not can_stand_alone(node.args[1]) then
    errors.refuse("currval needs a constant or a parameter for the name of its sequence")
  end
  local use = node.args and call_of(context, node) or {}
  use.beside = effects.inserted
  local function fill(call)
    return call.is_live and not call.is_explained and call.session:sequence_value(call, use) or nil
  end
  local span = context.statement:span(node)
  context:replace(span, context:hole(fill, { before = "(SELECT ", after = ("::pg_catalog.int8 AS %s)"):format(name),
    otherwise = { span } }))
  context.statement.fetched[node] = true
end

local function has_single_elsewhere(rules)
  for _, source in pairs(rules.homes) do
    if source ~= rules.default_source then return true end
  end
  for _, logical in ipairs(rules.spellings) do
    if logical.kind == "single" and logical.sources[1] ~= rules.default_source then return true end
  end
  return false
end

-- A write draws where it runs, or on the default source, and would find the unused sequence of the owner's shell.
local function check_writes_beside(context, owner)
  local source = owner.table.sources[1]
  for _, query in ipairs(source ~= context.rules.default_source and context.statement.queries or {}) do
    local target = query.target and query.target.table
    if target and not (target.kind == "single" and target.sources[1] == source) then
      errors.refuse('a write to %s cannot use the sequence of %s, which is on data source "%s": select the value first',
        target.name, owner.name, source)
    end
  end
end

local function note_name(context, node, effects, is_listed)
  local _, owner, is_computed = sequences.source_of(context, node.args[1])
  if is_computed and has_single_elsewhere(context.rules) then
    effects.computed = effects.computed or {}
    table.insert(effects.computed, can_stand_alone(node.args[1]) and call_of(context, node) or {})
  elseif owner and owner.table.kind == "single" then
    check_writes_beside(context, owner)
  elseif owner and not is_listed[owner.table] then
    is_listed[owner.table], effects.owners[#effects.owners + 1] = true, owner
  end
end

---Call before the statement's templates are compiled.
---@param context moonshard.Context
---@param code moonshard.StatementCode
---@return moonshard.SequenceEffects? effects nil if it leaves sequences alone
function currval.plan(context, code)
  local effects, seen, readers = { outputs = {}, inserted = {}, owners = {} }, {}, {}
  local is_listed = {}
  find_outputs(context, effects, seen)
  if context.facts.insert then find_inserted(context, context.facts.insert, effects, seen) end
  tree.walk(context.statement.root, function(node)
    local name, count = function_of(node), node.args and #node.args or 0
    if name == "currval" and count == 1 or name == "lastval" and count == 0 then readers[#readers + 1] = node end
    if (name == "nextval" or name == "setval") and count > 0 then note_name(context, node, effects, is_listed) end
    effects.sets = effects.sets or name == "setval"
    effects.is_unseen = effects.is_unseen or (name == "nextval" or name == "setval") and not seen[node]
  end)
  effects.is_unseen = effects.is_unseen or may_draw_by_default(context.statement)
  for _, node in ipairs(readers) do replace(context, node, effects) end
  effects.is_unseen = effects.is_unseen or code.runs_user_code and code.may_write
  local has_any = effects.outputs[1] or effects.read_back or effects.is_unseen or effects.sets or effects.owners[1]
  return has_any and effects or nil
end

return currval
