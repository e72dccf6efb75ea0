-- Refuses statements that would change an entry of a directory, and so leave a tenant's rows where nobody looks.
local any = require("moonshard.util.collections").any
local directory = require "moonshard.topology.directory"
local errors = require "moonshard.util.errors"
local tree = require "moonshard.sql.tree"

local directories = {}

local NONE = {}
local WAY_OUT = "use `moonshard tenant`, engine:move_tenant or engine:remove_tenant"

-- A table with capitals in its name has two spellings.
local function is_table_of(found, logical)
  return logical.kind == "broadcast" and logical.name:lower() == found.name:lower()
end

local function is_read(found, column)
  return column == found.key_column or column == found.value_column
end

-- `action` is an UPDATE, an ON CONFLICT clause or a WHEN clause of MERGE.
local function sets_entry(found, action)
  return any(action and action.targetList or NONE, function(assignment) return is_read(found, assignment.name) end)
end

local function changes_entries(found, node)
  if node.tag == "InsertStmt" then return sets_entry(found, node.onConflictClause) end
  if node.tag ~= "MergeStmt" then return node.tag == "DeleteStmt" or sets_entry(found, node) end
  return any(node.mergeWhenClauses, function(clause)
    return clause.commandType == "CMD_DELETE" or clause.commandType == "CMD_UPDATE" and sets_entry(found, clause)
  end)
end

local function refuse(found)
  errors.refuse('the directory "%s" says where rows are, so SQL cannot delete an entry or change its %s or %s: %s',
    found.name, found.key_column, found.value_column, WAY_OUT)
end

---@param context moonshard.Context
function directories.check_query(context)
  for _, found in ipairs(context.rules.directories or NONE) do
    for _, query in ipairs(context.statement.queries) do
      if query.target and is_table_of(found, query.target.table) and changes_entries(found, query.node) then
        refuse(found)
      end
    end
  end
end

local function check_emptied(context, found, relations, verb)
  local rules, is_named, has_directory = context.rules, {}, false
  for _, named in ipairs(relations) do
    local logical = rules:table(named.schemaname, named.relname)
    is_named[logical.name:lower()], has_directory = true, has_directory or is_table_of(found, logical)
  end
  for _, logical in ipairs(has_directory and rules.tables or NONE) do
    if directory.routes(logical, found) and not is_named[logical.name:lower()]
      and context.catalog:get(logical.schema, logical.name) ~= false then
      errors.refuse('the directory "%s" says where the rows of "%s" are: %s both in one statement', found.name,
        logical.name, verb)
    end
  end
end

local function check_truncate(context, found, root)
  check_emptied(context, found, root.relations, "truncate")
end

local function check_drop(context, found, root)
  local relations = {}
  for i, object in ipairs(root.removeType == "OBJECT_TABLE" and root.objects or NONE) do
    local path = tree.names(object.items)
    relations[i] = { schemaname = path[#path - 1], relname = path[#path] }
  end
  check_emptied(context, found, relations, "drop")
end

local function names_directory(context, found, relation)
  return is_table_of(found, context.rules:table(relation.schemaname, relation.relname))
end

-- Another column could then take the name, and with it say where the rows are.
local function check_rename(context, found, root)
  local is_column = root.renameType == "OBJECT_COLUMN" and is_read(found, root.subname)
  if is_column and names_directory(context, found, root.relation) then refuse(found) end
end

-- ALTER TABLE tenant ALTER source TYPE text USING 'ds_1' is an UPDATE too.
local function check_alter(context, found, root)
  local function loses_values(command)
    local kind = command.subtype
    return (kind == "AT_DropColumn" or kind == "AT_AlterColumnType" and command.def.raw_default)
      and is_read(found, command.name)
  end
  if names_directory(context, found, root.relation) and any(root.cmds, loses_values) then refuse(found) end
end

local CHECKS = {
  TruncateStmt = check_truncate, DropStmt = check_drop, RenameStmt = check_rename, AlterTableStmt = check_alter,
}

---@param context moonshard.Context of a statement that is no query
function directories.check_definition(context)
  local root = context.statement.root
  for _, found in ipairs(CHECKS[root.tag] and context.rules.directories or NONE) do
    CHECKS[root.tag](context, found, root)
  end
end

return directories
