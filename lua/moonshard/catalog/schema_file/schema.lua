-- Follows the statements of a schema file. Those that say nothing about tables, types or functions are skipped.
local Definition = require "moonshard.catalog.schema_file.definition"
local catalog = require "moonshard.catalog"
local filter = require("moonshard.util.collections").filter
local tree = require "moonshard.sql.tree"
local types = require "moonshard.catalog.schema_file.types"

---@class moonshard.Schema
---@field tables moonshard.TableDefinition[]
---@field domains table<string, moonshard.StoredColumn> by SQL name
---@field nondeterministic table<string, true> collations, by SQL name
---@field private table_named table<string, moonshard.TableDefinition>
---@field private known moonshard.Catalog
local Schema = {}
Schema.__index = Schema

local DEFAULT_SCHEMA = "public"

---@return moonshard.Schema
function Schema.new()
  local schema = { tables = {}, table_named = {}, domains = {}, nondeterministic = {}, known = catalog.new() }
  return setmetatable(schema, Schema)
end

local function key_of(schema, name)
  return (schema or DEFAULT_SCHEMA) .. "\0" .. name
end

local function find(self, range_var)
  return self.table_named[key_of(range_var.schemaname, range_var.relname)]
end

---@param range_var moonshard.Node
---@return moonshard.TableDefinition?
function Schema:table(range_var)
  return find(self, range_var)
end

local function tables_in(self, schema)
  return filter(self.tables, function(definition) return definition.schema == (schema or DEFAULT_SCHEMA) end)
end

local function move(self, definition, schema, name)
  self.table_named[key_of(definition.schema, definition.name)] = nil
  definition.schema, definition.name = schema, name
  self.table_named[key_of(schema, name)] = definition
end

local STATEMENTS = {}

function STATEMENTS.CreateStmt(self, statement, node)
  local name = node.relation
  if node.ofTypename or (node.if_not_exists and find(self, name)) then return end
  local definition = Definition.new(self, name.schemaname or DEFAULT_SCHEMA, name.relname, node.partspec and "p" or "r")
  -- A table that borrows columns from an unknown one stays unknown.
  for _, parent in ipairs(node.inhRelations or {}) do
    if not find(self, parent) then return end
    definition:copy_from(find(self, parent))
    table.insert(definition.parents, find(self, parent))
  end
  for _, element in ipairs(node.tableElts or {}) do
    if element.tag == "ColumnDef" then definition:add_column(statement, element) end
    if element.tag == "TableLikeClause" then
      if not find(self, element.relation) then return end
      definition:copy_from(find(self, element.relation), element.options or 0)
    end
  end
  for _, element in ipairs(node.tableElts or {}) do
    if element.tag == "Constraint" then definition:add_constraint(element) end
  end
  table.insert(self.tables, definition)
  self.table_named[key_of(name.schemaname, name.relname)] = definition
end

function STATEMENTS.AlterTableStmt(self, statement, node)
  local definition = node.objtype == "OBJECT_TABLE" and find(self, node.relation)
  if not definition then return end
  for _, command in ipairs(node.cmds) do definition:alter(statement, command) end
end

function STATEMENTS.IndexStmt(self, _, node)
  local definition, columns = find(self, node.relation), {}
  if not definition then return end
  for i, element in ipairs(node.indexParams) do columns[i] = element.name or false end
  local index = { columns = columns, unique = node.unique == true and not node.whereClause }
  for _, name in ipairs(columns) do index.columns = name and index.columns or nil end
  definition:add_index(node.idxname, "idx", index)
end

function STATEMENTS.RenameStmt(self, _, node)
  local kind = node.renameType
  for _, owner in ipairs(kind == "OBJECT_INDEX" and tables_in(self, node.relation.schemaname) or {}) do
    owner:rename_index(node.relation.relname, node.newname)
  end
  local definition = node.relation and find(self, node.relation)
  if not definition then return end
  if kind == "OBJECT_TABLE" then move(self, definition, definition.schema, node.newname) end
  if kind == "OBJECT_COLUMN" then definition:rename_column(node.subname, node.newname) end
  if kind == "OBJECT_TABCONSTRAINT" then definition:rename_index(node.subname, node.newname) end
end

function STATEMENTS.AlterObjectSchemaStmt(self, _, node)
  local definition = node.relation and find(self, node.relation)
  if definition then move(self, definition, node.newschema, definition.name) end
end

function STATEMENTS.DropStmt(self, _, node)
  local kind = node.removeType
  for _, object in ipairs((kind == "OBJECT_TABLE" or kind == "OBJECT_INDEX") and node.objects or {}) do
    local path = tree.names(object.items)
    local schema, name = path[#path - 1], path[#path]
    if kind == "OBJECT_TABLE" then self.table_named[key_of(schema, name)] = nil end
    for _, owner in ipairs(kind == "OBJECT_INDEX" and tables_in(self, schema) or {}) do owner:drop_index(name) end
  end
end

function STATEMENTS.CreateDomainStmt(self, statement, node)
  self.domains[types.visible_name(node.domainname)] = Definition.new(self, "", "", ""):add_column(statement, node)
end

local function add_routine(self, parts, flags)
  local name = parts[#parts].sval
  local earlier, routine = self.known:routine(name) or {}, { builtin = false }
  for _, flag in ipairs { "aggregate", "returns_set", "volatile", "stable" } do
    routine[flag] = flags[flag] or earlier[flag] or false
  end
  self.known:put_routine(name, routine)
end

function STATEMENTS.CreateFunctionStmt(self, _, node)
  local volatility = "volatile"
  for _, option in ipairs(node.options or {}) do
    if option.defname == "volatility" then volatility = option.arg.sval end
  end
  add_routine(self, node.funcname, { [volatility] = true, returns_set = node.returnType and node.returnType.setof })
end

local FALSE_WORDS = { ["false"] = true, off = true }

function STATEMENTS.DefineStmt(self, _, node)
  if node.kind == "OBJECT_AGGREGATE" then add_routine(self, node.defnames, { aggregate = true }) end
  for _, option in ipairs(node.kind == "OBJECT_COLLATION" and node.definition or {}) do
    local value = option.defname == "deterministic" and option.arg
    local word = value and (value.sval or (value.names and value.names[1].sval))
    if word and FALSE_WORDS[word:lower()] or (value and value.tag == "Integer" and not value.ival) then
      self.nondeterministic[types.visible_name(node.defnames)] = true
    end
  end
end

---@param statement moonshard.Statement
function Schema:apply(statement)
  local follow = STATEMENTS[statement.root.tag]
  if follow then follow(self, statement, statement.root) end
end

local function publish(known, schema, definition, relation)
  known:put(schema, definition.name, relation)
  for _, index in ipairs(definition.indexes) do known:put_index(schema, index.name, definition.name) end
end

---@return moonshard.TableDefinition[] tables without those that were dropped
function Schema:remaining_tables()
  return filter(self.tables, function(definition)
    return self.table_named[key_of(definition.schema, definition.name)] == definition
  end)
end

---@return moonshard.Catalog catalog tables in `public` are also there under their bare names
function Schema:catalog()
  for _, definition in ipairs(self:remaining_tables()) do
    local relation = definition:relation()
    publish(self.known, definition.schema, definition, relation)
    if definition.schema == DEFAULT_SCHEMA then publish(self.known, nil, definition, relation) end
  end
  return self.known
end

return Schema
