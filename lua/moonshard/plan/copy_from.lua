-- Plans COPY ... FROM STDIN: its columns, its options, and the INSERT that would store the same rows.
--   COPY account (id, name) FROM STDIN  ->  INSERT INTO account (id, name) OVERRIDING SYSTEM VALUE VALUES ...
local collections = require "moonshard.util.collections"
local copy_ciphertext = require "moonshard.plan.copy_ciphertext"
local copy_options = require "moonshard.sql.copy_options"
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local passes = require "moonshard.rewrite.passes"
local quote = require "moonshard.sql.quote"
local tree = require "moonshard.sql.tree"

local copy_from = {}

---@class moonshard.CopyPlan: moonshard.Plan
---@field name string the table's
---@field table moonshard.Table
---@field schema? string as the statement has it
---@field columns moonshard.StoredColumn[] those of the input, in its order
---@field column_types string[] SQL types to which a value can be cast without being cut
---@field position_of table<string, integer> in `columns`
---@field column_list string as SQL
---@field options moonshard.CopyOptions
---@field insert_head string the INSERT, up to its rows; with no columns, all of it for one row
---@field is_encrypted boolean some column of the table is
---@field restored? moonshard.RestoredColumn[] those of the INSERT, if the input has ciphertext
---@field filter? { sql: string, positions: integer[] } WHERE, and the columns that it reads

local WRONG_KIND = { v = "view", m = "materialized view", S = "sequence" }

local function fail(sqlstate, format, ...)
  error(errors.new(sqlstate, format:format(...)), 0)
end

local function column_named(relation, name)
  local column = relation.column_named[name]
  if not column then
    errors.raise("undefined_column", 'column "%s" of relation "%s" does not exist', name, relation.name)
  end
  if column.generated then fail("42P10", 'column "%s" is a generated column', name) end
  return column
end

local function choose_columns(plan, relation, listed)
  plan.columns = listed and collections.map(tree.names(listed), function(name) return column_named(relation, name) end)
    or collections.filter(relation.columns, function(column) return not column.generated end)
  for i, column in ipairs(plan.columns) do
    if plan.position_of[column.name] then fail("42701", 'column "%s" specified more than once', column.name) end
    plan.position_of[column.name] = i
  end
  for _, option in ipairs { "force_not_null", "force_null" } do
    for _, name in ipairs(plan.options[option] or {}) do
      if not plan.position_of[column_named(relation, name).name] then
        fail("42P10", '%s column "%s" not referenced by COPY', option:upper(), name)
      end
    end
  end
end

-- A binary array names the type of its elements, so bit(3)[] cannot be read as varbit[].
local function binary_type(column)
  return column.type == "_bit" and 'pg_catalog."bit"[]' or defaults.cast_type(column)
end

local function is_encrypted(rules, plan, name)
  return collections.any(rules:encrypted_columns(plan.schema, plan.name) or {}, function(column)
    return column.name == name
  end)
end

-- A server evaluates WHERE ahead of the INSERT, so it sees only values of the input, and sees them in the clear.
local function filter_of(context, plan, relation)
  local statement, positions, seen = context.statement, {}, {}
  tree.find(statement.root.whereClause, function(node)
    if node.tag == "SubLink" then errors.refuse("cannot use subquery in COPY FROM WHERE condition") end
    if node.tag ~= "ColumnRef" then return false end
    local name = node.fields[#node.fields].sval or "*"
    if not (relation.column_named[name] or name == "*" or name == plan.name) then
      errors.raise("undefined_column", 'column "%s" does not exist', name)
    elseif not plan.position_of[name] or is_encrypted(context.rules, plan, name) then
      errors.refuse("the WHERE of COPY cannot read %s: it reads only columns of the input that are not encrypted", name)
    end
    if not seen[name] then positions[#positions + 1], seen[name] = plan.position_of[name], true end
    return false
  end)
  local whole = statement:whole()
  local at = whole.first
  while statement:token_text(at):lower() ~= "where" do at = at + 1 end
  return { sql = statement:text_of { first = at + 1, last = whole.last }, positions = positions }
end

---@param context moonshard.Context of any COPY
---@return moonshard.CopyPlan
function copy_from.plan(context)
  local node = context.statement.root
  if node.filename then
    errors.refuse("COPY cannot use a file or a program of the server, since there are several: use STDIN or STDOUT")
  end
  if not node.is_from then errors.refuse("COPY ... TO STDOUT needs somewhere to write: use session:copy_to") end
  local schema, name = node.relation.schemaname, node.relation.relname
  local found = passes.catalog(context, 1):get(schema, name)
  if not found then
    errors.raise("undefined_table", 'relation "%s%s" does not exist', schema and schema .. "." or "", name)
  end
  local relation = found --[[@as moonshard.Relation]]
  if WRONG_KIND[relation.kind] then fail("42809", 'cannot copy to %s "%s"', WRONG_KIND[relation.kind], name) end
  local plan = { kind = "copy_from", once = true, name = name, schema = schema, position_of = {},
    table = context.rules:table(schema, name), options = copy_options.read(node.options, true) }
  plan.uses = { { table = plan.table, relation = context.catalog:get(schema, name), schema = schema } }
  plan.restored = node.attlist
    and copy_ciphertext.columns(context.rules:encrypted_columns(schema, name), tree.names(node.attlist))
  if plan.restored then relation = plan.uses[1].relation --[[@as moonshard.Relation]] end
  choose_columns(plan, relation, node.attlist)
  plan.column_types = collections.map(plan.columns, binary_type)
  plan.column_list = table.concat(collections.map(plan.restored or plan.columns,
    function(each) return quote.name(each.name) end), ", ")
  plan.insert_head = ("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE VALUES ")
    :format(quote.qualified(schema, name), plan.column_list)
  if not plan.columns[1] then
    plan.insert_head = ("INSERT INTO %s DEFAULT VALUES"):format(quote.qualified(schema, name))
  end
  plan.reads_clock = collections.any(relation.columns, function(column)
    return not plan.position_of[column.name] and defaults.reads_clock(column)
  end)
  plan.is_encrypted = context.rules:encrypted_columns(schema, name) ~= nil
  plan.filter = node.whereClause and filter_of(context, plan, relation)
  return plan
end

return copy_from
