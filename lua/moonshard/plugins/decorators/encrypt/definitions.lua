-- Rewrites CREATE TABLE, ALTER TABLE and CREATE INDEX: one logical column becomes its stored columns.
--   CREATE TABLE t (card text)  ->  CREATE TABLE t (card_cipher text, card_lookup text)
local columns = require "moonshard.plugins.decorators.encrypt.columns"
local lengths = require "moonshard.plugins.decorators.encrypt.lengths"

local definitions = {}

-- The server sees only ciphertext, so it cannot pad a char(n) or normalise a number. Only these types need neither.
local STORED_TYPE = { text = "text", varchar = "varchar" }
local HARMLESS = { CONSTR_NULL = true, CONSTR_NOTNULL = true, CONSTR_UNIQUE = true, CONSTR_PRIMARY = true }

local function token(index)
  return { first = index, last = index }
end

local function name_at(statement, i)
  return statement:word(i)
    or (statement.tokens.kind[i] == "quoted" and statement:token_text(i):sub(2, -2):gsub('""', '"')) or nil
end

local function end_of_entry(statement, first)
  local i, last = first, statement:whole().last
  while i < last and statement.tokens.kind[i + 1] ~= "," and statement.enclosing[i + 1] >= statement.enclosing[first] do
    i = math.max(i + 1, statement.partner[i + 1] or 0)
  end
  return i
end

local function constraints_of(rule, definition)
  local has = {}
  for _, constraint in ipairs(definition.constraints or {}) do
    if not HARMLESS[constraint.contype] then columns.refuse(rule, "a default, check or reference") end
    has[constraint.contype] = true
  end
  local unique = has.CONSTR_UNIQUE or has.CONSTR_PRIMARY
  if unique and not columns.searched(rule) then columns.refuse(rule, "a unique constraint") end
  return unique, has.CONSTR_NOTNULL or has.CONSTR_PRIMARY
end

local function limit_of(rule, type_name)
  local given = type_name.typmods
  if not given then return nil end
  if given[2] or not given[1].ival or type_name.names[#type_name.names].sval ~= "varchar" then
    columns.refuse(rule, "this type modifier")
  end
  return given[1].ival.ival or 0
end

local function define(ctx, rule, definition, separator)
  local statement, type_name = ctx.statement, definition.typeName
  local stored_type = not type_name.arrayBounds and STORED_TYPE[type_name.names[#type_name.names].sval]
  if not stored_type or definition.collClause then columns.refuse(rule, "a type other than text or varchar") end
  local first, searched, entries = statement.token_at[definition.location], columns.searched(rule), {}
  local unique, not_null = constraints_of(rule, definition)
  -- Random ciphertext is always unique, so the constraints as written go to the assisted column, which comes next.
  local holder = unique and searched == rule.assisted and not rule.cipher.encryptor.deterministic and 2 or 1
  local limit = limit_of(rule, type_name)
  for i, stored in ipairs(rule.stored) do
    local type_sql = limit and stored == rule.cipher and lengths.cipher_type(limit) or stored_type
    entries[i] = (i > 1 and separator or "") .. ctx:quote_name(stored.column) .. " " .. type_sql
    if i < holder and not_null then entries[i] = entries[i] .. " NOT NULL" end
    if i > holder and unique and stored == searched then entries[i] = entries[i] .. " UNIQUE" end
  end
  ctx:replace({ first = first, last = statement:span(type_name).last }, table.concat(entries, "", 1, holder))
  if entries[holder + 1] then
    ctx:append({ first = first - 1, last = end_of_entry(statement, first) }, table.concat(entries, "", holder + 1))
  end
end

local function rename_keys(ctx, rules, from, choose)
  local statement, open = ctx.statement, from
  while statement.tokens.kind[open] ~= "(" do
    open = open + 1
  end
  for _, entry in ipairs(statement:split({ first = open + 1, last = statement.partner[open] - 1 })) do
    local rule = statement.tokens.kind[entry.first + 1] ~= "(" and rules.named[name_at(statement, entry.first)]
    local stored = rule and ((choose or columns.searched)(rule) or columns.refuse(rule, "an index"))
    if stored then ctx:replace(token(entry.first), ctx:quote_name(stored.column)) end
  end
  local after = statement.partner[open] + 1
  if statement:word(after) == "include" then rename_keys(ctx, rules, after, columns.read) end
end

local function alter(ctx, rule, command, span)
  local statement, name, repeated = ctx.statement, span.last, {}
  while name_at(statement, name) ~= rule.name do
    name = name - 1
  end
  if command.subtype == "AT_DropColumn" then
    for i, stored in ipairs(rule.stored) do
      local head = command.missing_ok and ", DROP COLUMN IF EXISTS " or ", DROP COLUMN "
      repeated[#repeated + 1] = i > 1 and head .. ctx:quote_name(stored.column) or nil
    end
  elseif command.subtype == "AT_DropNotNull" then
    repeated[1] = rule.assisted and ", ALTER COLUMN " .. ctx:quote_name(rule.assisted.column) .. " DROP NOT NULL"
  elseif command.subtype ~= "AT_SetNotNull" then
    columns.refuse(rule, "this ALTER TABLE")
  end
  ctx:replace(token(name), ctx:quote_name(rule.cipher.column))
  if repeated[1] then ctx:append(span, table.concat(repeated)) end
end

local function visit(ctx, rules, node, separator)
  local tested = node.tag == "NullTest" and node.arg.fields and rules.named[node.arg.fields[#node.arg.fields].sval]
  if tested then return ctx:replace(node.arg, ctx:quote_name(tested.cipher.column)) end
  local rule = rules.named[node.colname or (node.fields and node.fields[#node.fields].sval) or false]
  if node.tag == "ColumnDef" and rule and node.typeName then return define(ctx, rule, node, separator) end
  if node.tag == "ColumnRef" and rule then columns.refuse(rule, "an expression in a definition") end
  for _, name in ipairs(node.fk_attrs or {}) do
    if rules.named[name.sval] then columns.refuse(rules.named[name.sval], "a foreign key") end
  end
  if node.tag == "Constraint" and node.keys then rename_keys(ctx, rules, ctx.statement.token_at[node.location]) end
  if node.subtype then separator = node.missing_ok and ", ADD COLUMN IF NOT EXISTS " or ", ADD COLUMN " end
  for _, child in ipairs(node) do
    visit(ctx, rules, child, separator)
  end
end

local function alter_columns(ctx, rules, root, after_name)
  local statement = ctx.statement
  for i, span in ipairs(statement:split({ first = after_name, last = statement:whole().last })) do
    local command = root.cmds[i]
    local names_column = command and not command.subtype:find("Constraint") and rules.named[command.name or false]
    if names_column then alter(ctx, names_column, command, span) end
  end
end

local function comment_on_column(ctx, names)
  local statement, schema = ctx.statement, names[#names - 2]
  local rules = names[2] and ctx:encrypted_columns(schema and schema.sval, names[#names - 1].sval)
  local rule = rules and rules.named[names[#names].sval]
  if rule then ctx:replace(token(statement:whole().first + 1 + 2 * #names), ctx:quote_name(rule.cipher.column)) end
end

local function analyze_columns(ctx, entry)
  local relation = entry.va_cols and entry.relation
  local rules = relation and ctx:encrypted_columns(relation.schemaname, relation.relname)
  if rules then
    rename_keys(ctx, rules, ctx.statement.token_at[relation.location], function(rule)
      return columns.searched(rule) or rule.cipher
    end)
  end
end

-- A table made LIKE another, or inheriting from it, would show the stored columns under no rule.
local function is_copied(node, relation)
  local found = node.tag == "TableLikeClause" and node.relation == relation
  for _, parent in ipairs(node.inhRelations or {}) do
    found = found or parent == relation and not node.partbound
  end
  for _, child in ipairs(node) do
    found = found or is_copied(child, relation)
  end
  return found
end

---@param ctx moonshard.PluginContext
function definitions.rewrite(ctx)
  local statement, root = ctx.statement, ctx.statement.root
  if root.tag == "CommentStmt" and root.objtype == "OBJECT_COLUMN" then comment_on_column(ctx, root.object.items) end
  for _, entry in ipairs(root.tag == "VacuumStmt" and root.rels or {}) do
    analyze_columns(ctx, entry)
  end
  for _, relation in ipairs(ctx:relations_named()) do
    local rules = ctx:encrypted_columns(relation.schemaname, relation.relname)
    local is_bare_copy = rules and root.relation and is_copied(root, relation)
      and not ctx:encrypted_columns(root.relation.schemaname, root.relation.relname)
    local is_copy = root.query and not root.view or root.intoClause
    if rules and (is_copy or is_bare_copy) then columns.refuse(rules[1], "a copy") end
    if rules and root.tag == "RuleStmt" then columns.refuse(rules[1], "a rule") end
    if rules and root.policy_name then visit(ctx, rules, root) end
    if rules and relation == root.relation then
      local after_name = statement.token_at[relation.location] + (relation.schemaname and 3 or 1)
      local renamed = root.renameType == "OBJECT_COLUMN" and (rules.named[root.subname] or rules.named[root.newname])
        or root.renameType == "OBJECT_TABLE" and rules[1]
      if renamed then columns.refuse(renamed, "RENAME") end
      visit(ctx, rules, root, ", ")
      if root.tag == "IndexStmt" then rename_keys(ctx, rules, after_name) end
      if root.tag == "AlterTableStmt" then alter_columns(ctx, rules, root, after_name) end
    end
  end
end

return definitions
