-- One table of a schema file, as its statements so far have left it.
local copy = require("moonshard.util.collections").copy
local index_of = require("moonshard.util.collections").index_of
local object_names = require "moonshard.catalog.object_names"
local quote = require "moonshard.sql.quote"
local tree = require "moonshard.sql.tree"
local types = require "moonshard.catalog.schema_file.types"

---@class moonshard.DeclaredForeignKey
---@field name string
---@field columns string[]
---@field target moonshard.TableDefinition
---@field referenced? string[] nil for the target's primary key
---@field constraint moonshard.Node

---@class moonshard.TableDefinition
---@field schema string
---@field name string
---@field kind string
---@field columns moonshard.StoredColumn[]
---@field indexes { name: string, columns?: string[], unique: boolean, primary?: boolean }[]
---@field foreign_keys moonshard.DeclaredForeignKey[]
---@field parents moonshard.TableDefinition[] those that it inherits from, or is a partition of
---@field given table<string, true> the index and constraint names that the file chose
---@field owner moonshard.Schema
local Definition = {}
Definition.__index = Definition

local KEYS = { CONSTR_PRIMARY = "pkey", CONSTR_UNIQUE = "key" }
local LIKE_DEFAULTS, LIKE_GENERATED, LIKE_IDENTITY, LIKE_INDEXES = 8, 16, 32, 64

---@param owner moonshard.Schema
---@param schema string
---@param name string
---@param kind string
---@return moonshard.TableDefinition
function Definition.new(owner, schema, name, kind)
  return setmetatable({
    owner = owner, schema = schema, name = name, kind = kind, columns = {}, indexes = {}, given = {},
    foreign_keys = {}, parents = {},
  }, Definition)
end

local function named(list, name)
  for i, entry in ipairs(list) do
    if entry.name == name then return entry, i end
  end
end

---@param name string?
---@param ending string of the name that PostgreSQL makes up
---@param index { name?: string, columns?: string[], unique: boolean, primary?: boolean }
function Definition:add_index(name, ending, index)
  if name then self.given[name] = true end
  local middle = index.primary and "" or table.concat(index.columns or { "expr" }, "_") .. "_"
  index.name = name or object_names.clip(("%s_%s%s"):format(self.name, middle, ending), 63)
  if not named(self.indexes, name) then table.insert(self.indexes, index) end
  for _, column_name in ipairs(index.primary and index.columns or {}) do
    local column = named(self.columns, column_name)
    if column then column.not_null = true end
  end
end

---@param name string
function Definition:drop_index(name)
  local _, position = named(self.indexes, name)
  if position then table.remove(self.indexes, position) end
  _, position = named(self.foreign_keys, name)
  if position then table.remove(self.foreign_keys, position) end
  self.given[name] = nil
end

---@param old string an index or a constraint
---@param new string
function Definition:rename_index(old, new)
  local index = named(self.indexes, old) or named(self.foreign_keys, old)
  if index then index.name = new end
  if index or self.given[old] then self.given[old], self.given[new] = nil, true end
end

local function add_foreign_key(self, constraint, columns)
  local written = constraint.pktable
  -- A table that is still being created is not in its schema yet, but may refer to itself.
  local target = self.owner:table(written) or written.relname == self.name and self
  if not target then return end
  table.insert(self.foreign_keys, {
    name = constraint.conname or ("%s_%s_fkey"):format(self.name, table.concat(columns, "_")), columns = columns,
    target = target, referenced = constraint.pk_attrs and tree.names(constraint.pk_attrs), constraint = constraint,
  })
end

---@param constraint moonshard.Node
---@param column_name? string
function Definition:add_constraint(constraint, column_name)
  local name, ending = constraint.conname, KEYS[constraint.contype]
  if name then self.given[name] = true end
  if constraint.contype == "CONSTR_FOREIGN" then
    add_foreign_key(self, constraint, column_name and { column_name } or tree.names(constraint.fk_attrs))
  end
  if not ending then return end
  local columns = column_name and { column_name } or tree.names(constraint.keys)
  if constraint.indexname then
    name, columns = name or constraint.indexname, (named(self.indexes, constraint.indexname) or {}).columns
    self:drop_index(constraint.indexname)
  end
  self:add_index(name, ending, { columns = columns, unique = not constraint.deferrable, primary = ending == "pkey" })
end

local function set_type(self, statement, column, node)
  local found, is_serial = types.read(statement, node.typeName)
  local domain = self.owner.domains[found.type_sql] or {}
  column.type, column.type_sql, column.typmod = domain.type or found.type, found.type_sql, domain.typmod or found.typmod
  column.collation = node.collClause and types.visible_name(node.collClause.collname) or domain.collation
  if column.collation == '"default"' then column.collation = nil end
  column.deterministic = not self.owner.nondeterministic[column.collation]
  column.not_null, column.default = column.not_null or domain.not_null or is_serial, column.default or domain.default
  if is_serial then
    local sequence = quote.name(("%s_%s_seq"):format(self.name, column.name))
    column.default = ("nextval(%s::regclass)"):format(quote.string(sequence))
  end
end

---@param statement moonshard.Statement
---@param node moonshard.Node a ColumnDef, or a domain
---@return moonshard.StoredColumn
function Definition:add_column(statement, node)
  local name = node.colname or "value"
  local column = named(self.columns, name)
  if not column then
    column = { name = name, not_null = false, identity = false, generated = false }
    table.insert(self.columns, column)
  end
  if node.typeName then set_type(self, statement, column, node) end
  for i, constraint in ipairs(node.constraints or {}) do
    local kind, attribute = constraint.contype, (node.constraints[i + 1] or {}).contype
    if kind == "CONSTR_DEFAULT" then column.default = statement:text_of(statement:span(constraint.raw_expr)) end
    column.identity = column.identity or kind == "CONSTR_IDENTITY"
    if kind == "CONSTR_IDENTITY" and constraint.generated_when == "a" then column.always = true end
    column.generated = column.generated or kind == "CONSTR_GENERATED"
    column.not_null = column.not_null or column.identity or kind == "CONSTR_NOTNULL"
    constraint.deferrable = attribute == "CONSTR_ATTR_DEFERRABLE" or attribute == "CONSTR_ATTR_DEFERRED"
    self:add_constraint(constraint, name)
  end
  return column
end

---Copies another table's columns, for LIKE or INHERITS.
---@param other moonshard.TableDefinition
---@param options? integer LIKE's; nil for a child table
function Definition:copy_from(other, options)
  options = options or LIKE_DEFAULTS + LIKE_GENERATED
  local function includes(option) return bit.band(options, option) ~= 0 end
  for _, original in ipairs(other.columns) do
    local column = copy(original)
    column.default = includes(LIKE_DEFAULTS) and column.default or nil
    column.generated = column.generated and includes(LIKE_GENERATED)
    column.identity = column.identity and includes(LIKE_IDENTITY)
    column.always = column.identity and column.always or nil
    if not named(self.columns, column.name) then table.insert(self.columns, column) end
  end
  for _, original in ipairs(includes(LIKE_INDEXES) and other.indexes or {}) do
    local index = copy(original)
    index.columns = index.columns and copy(index.columns)
    self:add_index(nil, index.primary and "pkey" or index.unique and "key" or "idx", index)
  end
end

local function rename_in_foreign_keys(self, old, new)
  for _, other in ipairs(self.owner.tables) do
    for i = #other.foreign_keys, 1, -1 do
      local key = other.foreign_keys[i]
      for _, list in ipairs { other == self and key.columns or {}, key.target == self and key.referenced or {} } do
        local position = index_of(list, old)
        if position and new then list[position] = new elseif position then other:drop_index(key.name) end
      end
    end
  end
end

---@param old string
---@param new string|nil nil drops the column, with its indexes and foreign keys
function Definition:rename_column(old, new)
  local column, position = named(self.columns, old)
  if not column then return end
  if new then column.name = new else table.remove(self.columns, position) end
  rename_in_foreign_keys(self, old, new)
  for i = #self.indexes, 1, -1 do
    local index = self.indexes[i]
    for j, name in ipairs(index.columns or {}) do
      if name == old and new then index.columns[j] = new elseif name == old then self:drop_index(index.name) end
    end
  end
end

local COLUMN_CHANGES = {
  AT_AlterColumnType = function(self, statement, column, command) set_type(self, statement, column, command.def) end,
  AT_ColumnDefault = function(_, statement, column, command)
    column.default = command.def and statement:text_of(statement:span(command.def))
  end,
  AT_SetNotNull = function(_, _, column) column.not_null = true end,
  AT_DropNotNull = function(_, _, column) column.not_null = false end,
  AT_AddIdentity = function(_, _, column, command)
    column.identity, column.always = true, command.def.generated_when == "a" or nil
  end,
  AT_DropIdentity = function(_, _, column) column.identity, column.always = false, nil end,
  AT_DropExpression = function(_, _, column) column.generated = false end,
  AT_DropColumn = function(self, _, column) self:rename_column(column.name, nil) end,
}

---@param statement moonshard.Statement
---@param command moonshard.Node an AlterTableCmd
function Definition:alter(statement, command)
  local kind, column = command.subtype, named(self.columns, command.name)
  if kind == "AT_AddColumn" and not named(self.columns, command.def.colname) then
    self:add_column(statement, command.def)
  end
  if kind == "AT_AddConstraint" then self:add_constraint(command.def) end
  if kind == "AT_DropConstraint" then self:drop_index(command.name) end
  local partition = kind == "AT_AttachPartition" and self.owner:table(command.def.name)
  if partition then table.insert(partition.parents, self) end
  if kind == "AT_AddInherit" then table.insert(self.parents, (self.owner:table(command.def))) end
  if column and COLUMN_CHANGES[kind] then COLUMN_CHANGES[kind](self, statement, column, command) end
end

---@return moonshard.Relation
function Definition:relation()
  local relation = { schema = self.schema, name = self.name, kind = self.kind, columns = self.columns, indexes = {} }
  for _, index in ipairs(self.indexes) do
    if index.primary then relation.primary_key = index.columns end
    if index.columns then table.insert(relation.indexes, { columns = index.columns, unique = index.unique }) end
  end
  relation.given_names = self.given
  return relation
end

return Definition
