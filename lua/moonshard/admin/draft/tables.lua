-- The tables of a schema file as a graph, joined by their foreign keys.
local collections = require "moonshard.util.collections"
local names = require "moonshard.topology.names"
local schema_file = require "moonshard.catalog.schema_file"

local tables = {}

---@class moonshard.SchemaReference a foreign key
---@field from moonshard.SchemaTable
---@field to moonshard.SchemaTable
---@field columns string[]
---@field referenced string[]
---@field constraint moonshard.Node

---@class moonshard.SchemaTable
---@field schema string
---@field name string
---@field label string as a rule names it: with its schema only where that tells it from another table
---@field relation moonshard.Relation
---@field column_named table<string, moonshard.StoredColumn>
---@field references moonshard.SchemaReference[] its own foreign keys
---@field referrers moonshard.SchemaReference[] the foreign keys that refer to it
---@field relatives moonshard.SchemaTable[] its parents and children by partitioning or inheritance
---@field is_nameable boolean a rule can name it, and no other table with it

---@param name string
---@return boolean fits a rules file would read it as this one name, and not as a list or a placeholder
function tables.fits_in_rules(name)
  return not (names.fault(name) or name:find "%$%${" or name:find "^%s" or name:find "%s$")
end

-- A rule for the bare name covers statements that give the schema and those that rely on `search_path`.
local function describe(definition, namesakes)
  local schema, name, relation, column_named = definition.schema, definition.name, definition:relation(), {}
  for _, column in ipairs(relation.columns) do column_named[column.name] = column end
  return {
    schema = schema, name = name, label = (schema == "public" or namesakes == 1) and name or schema .. "." .. name,
    relation = relation, column_named = column_named, references = {}, referrers = {}, relatives = {},
    is_nameable = tables.fits_in_rules(schema) and tables.fits_in_rules(name) and not (schema .. name):find "%.",
  }
end

local function add_reference(from, to, key)
  local referenced = key.referenced or to.relation.primary_key or {}
  local exist = #referenced == #key.columns
    and collections.all(key.columns, function(name) return from.column_named[name] end)
    and collections.all(referenced, function(name) return to.column_named[name] end)
  if not exist then return end
  local reference = {
    from = from, to = to, columns = key.columns, referenced = referenced, constraint = key.constraint,
  }
  table.insert(from.references, reference)
  table.insert(to.referrers, reference)
end

---Raises if the file cannot be read or parsed.
---@param path string
---@return moonshard.SchemaTable[] tables in the file's order
function tables.read(path)
  local definitions, table_of, folded_to = schema_file.tables(path), {}, {}
  local all, count = {}, {}
  for _, definition in ipairs(definitions) do
    local name = names.fold(definition.name)
    count[name] = (count[name] or 0) + 1
  end
  for i, definition in ipairs(definitions) do
    all[i] = describe(definition, count[names.fold(definition.name)])
    table_of[definition] = all[i]
  end
  for i, own in ipairs(all) do
    for _, key in ipairs(definitions[i].foreign_keys) do
      if table_of[key.target] then add_reference(own, table_of[key.target], key) end
    end
    for _, parent in ipairs(definitions[i].parents) do
      if table_of[parent] then
        table.insert(own.relatives, table_of[parent])
        table.insert(table_of[parent].relatives, own)
      end
    end
    -- A rule for "Users" also covers `users`.
    local twin = folded_to[names.fold(own.label)]
    if twin then own.is_nameable, twin.is_nameable = false, false end
    folded_to[names.fold(own.label)] = own
  end
  return all
end

---@param own moonshard.SchemaTable
---@return boolean
function tables.is_partitioned_or_inherited(own)
  return own.relation.kind == "p" or own.relatives[1] ~= nil
end

return tables
