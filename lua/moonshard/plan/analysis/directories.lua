-- Refuses statements that would change an entry of a directory, and so leave a tenant's rows where nobody looks.
local any = require("moonshard.util.collections").any
local directory = require "moonshard.topology.directory"
local errors = require "moonshard.util.errors"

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
  errors.refuse('the directory "%s" says where rows are, so SQL cannot delete an entry or set its %s or %s: %s',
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

local function check_truncate(rules, found, root)
  local is_named, names_directory = {}, false
  for _, named in ipairs(root.relations) do
    local logical = rules:table(named.schemaname, named.relname)
    is_named[logical.name:lower()], names_directory = true, names_directory or is_table_of(found, logical)
  end
  for _, logical in ipairs(names_directory and rules.tables or NONE) do
    if directory.routes(logical, found) and not is_named[logical.name:lower()] then
      errors.refuse('the directory "%s" says where the rows of "%s" are: truncate both in one statement', found.name,
        logical.name)
    end
  end
end

-- ALTER TABLE tenant ALTER source TYPE text USING 'ds_1' is an UPDATE too.
local function check_alter(rules, found, root)
  local function rewrites(command)
    return command.subtype == "AT_AlterColumnType" and command.def.raw_default and is_read(found, command.name)
  end
  if is_table_of(found, rules:table(root.relation.schemaname, root.relation.relname)) and any(root.cmds, rewrites) then
    refuse(found)
  end
end

local CHECKS = { TruncateStmt = check_truncate, AlterTableStmt = check_alter }

---@param context moonshard.Context of a statement that is no query
function directories.check_definition(context)
  local root = context.statement.root
  for _, found in ipairs(CHECKS[root.tag] and context.rules.directories or NONE) do
    CHECKS[root.tag](context.rules, found, root)
  end
end

return directories
