-- Finds the data source that must make a query's calls of nextval and setval, and take its advisory locks.
local advisory_locks = require "moonshard.plan.analysis.advisory_locks"
local any = require("moonshard.util.collections").any
local errors = require "moonshard.util.errors"
local index_of = require("moonshard.util.collections").index_of
local references = require "moonshard.sql.references"
local tree = require "moonshard.sql.tree"

local sequences = {}

local USES_SEQUENCE = { nextval = true, setval = true }

---@param node moonshard.Node
---@return boolean? is_call of nextval or setval
function sequences.is_call(node)
  return node.tag == "FuncCall" and node.args and USES_SEQUENCE[tree.builtin_name(node.funcname)]
end

---@param node moonshard.Node
---@return boolean? is_draw it is a call of nextval
function sequences.is_draw(node)
  return node.tag == "FuncCall" and node.args and tree.builtin_name(node.funcname) == "nextval"
end

local function is_use(node)
  return sequences.is_call(node) or advisory_locks.kind_of(node)
end

---The plan then depends on that string.
---@param statement moonshard.Statement
---@param argument moonshard.Node
---@return string? written the text of a string constant, under any casts
function sequences.written_name(statement, argument)
  argument = tree.without_casts(argument)
  local written = argument.tag == "A_Const" and argument.sval and argument.sval.sval
  if written then statement:pin(statement.tokens.slot[statement.token_at[argument.location]] --[[@as integer]]) end
  return written or nil
end

---@param statement moonshard.Statement
---@param node moonshard.Node
---@return string? name of the sequence, if the expression is just nextval('name')
function sequences.drawn_by(statement, node)
  local is_draw = sequences.is_draw(node) and not node.args[2]
  return is_draw and sequences.written_name(statement, node.args[1]) or nil
end

---A table with a serial or identity column.
---@class moonshard.SequenceOwner
---@field table moonshard.Table
---@field schema? string
---@field name string

-- A sequence keeps its name when its column is renamed, so a single table's columns are searched for it.
local function owns_or_draws_from(relation, name)
  return any(relation.columns, function(column)
    local written = (column.default or ""):match "^nextval%('(.*)'::regclass%)$"
    return index_of(column.sequences or {}, name) ~= nil
      or written ~= nil and select(2, references.split_name(written)) == name
  end)
end

---The table whose column has this sequence, such as `account` for `account_id_seq`. The rules do not list sequences,
---yet that of a single table is on the table's source.
---@param context moonshard.Context|moonshard.Draft|moonshard.Inspector
---@param schema string|nil
---@param name string
---@return moonshard.SequenceOwner? owner nil too for a single table on the default source
function sequences.owner(context, schema, name)
  local stem = name:match "^(.*)_seq$" or ""
  for position in stem:gmatch "()_" do
    local table_name = stem:sub(1, position - 1)
    local logical = context.rules:table(schema, table_name)
    local is_single = logical.kind == "single"
    local is_at_home = is_single and logical.sources[1] == context.rules.default_source
    local relation = not is_at_home and context.catalog:get(schema, table_name)
    local column = relation and relation.column_named[stem:sub(position + 1)]
    if column and (column.identity or (column.default or ""):find(is_single and name or "nextval(", 1, true))
      or relation and is_single and owns_or_draws_from(relation, name) then
      return { table = logical, schema = schema, name = table_name }
    end
  end
end

---nextval($1) names no sequence that planning can see, so it goes to the default source.
---@param context moonshard.Context
---@param argument moonshard.Node the first of a sequence function
---@return string source
---@return moonshard.SequenceOwner? owner
---@return boolean? is_computed the name is not a literal
function sequences.source_of(context, argument)
  argument = tree.without_casts(argument)
  local is_of_column = argument.tag == "FuncCall" and argument.args
    and tree.builtin_name(argument.funcname) == "pg_get_serial_sequence"
  local written = sequences.written_name(context.statement, is_of_column and argument.args[1] or argument)
  if not written then return context.rules.default_source, nil, true end
  local schema, name = references.split_name(written)
  local named = context.rules:table(schema, name)
  local owner = is_of_column and { table = named, schema = schema, name = name }
    or sequences.owner(context, schema, name)
  local logical = owner and owner.table or named
  return logical.kind == "single" and logical.sources[1] or context.rules.default_source, owner
end

---@param context moonshard.Context
---@param query moonshard.Query
---@return string? source nil if neither it nor its subqueries use a sequence or an advisory lock
function sequences.source(context, query)
  local facts, found = context.facts, nil
  if facts.uses_sequences == nil then facts.uses_sequences = tree.find(context.statement.root, is_use) ~= nil end
  if not facts.uses_sequences then return nil end
  tree.walk(query.node, function(node)
    if not is_use(node) then return end
    local source = advisory_locks.kind_of(node) and context.rules.default_source
      or sequences.source_of(context, node.args[1])
    if found and source ~= found then
      errors.refuse("one query cannot use sequences or advisory locks of two data sources")
    end
    found = source
  end)
  return found
end

return sequences
