-- Writes the queries that find a child's parent rows and a parent's child rows.
local canonical = require "moonshard.key.canonical"
local conditions = require "moonshard.plan.analysis.conditions"
local defaults = require "moonshard.plan.dml.defaults"
local errors = require "moonshard.util.errors"
local quote = require "moonshard.sql.quote"

local parent_lookup = {}

---Finds which nodes of a table hold the keys in the array `$1`.
---@class moonshard.Lookup
---@field table moonshard.Table
---@field by_position boolean it answers with positions in that array, not with keys
---@field sql table<string, string> by physical name
---@field narrowing? moonshard.KeyColumn the key's column, when it decides the physical table

---@class moonshard.ParentLookup: moonshard.Lookup
---@field parent_link moonshard.ParentLink

---Looks for children of the keys in `$1`, and gives the keys that have some.
---@class moonshard.ChildQuery
---@field parent_link moonshard.ParentLink
---@field table string the child table, as SQL
---@field any string
---@field orphaned table<string, string> by source: only a child that has no parent there

-- A rule without a schema covers every schema. The parent of `eu.shipment` is then `eu.sale`.
local function schema_of(item, relative)
  return relative.schema or (not item.table.schema and item.node.schemaname or nil)
end

local function definition_in(relation, name)
  local definition = relation and relation.column_named[name]
  if relation and not definition then
    errors.raise("undefined_column", 'column "%s" of relation "%s", which childTables names, does not exist',
      name, relation.name)
  end
  return definition or nil
end

local function key_array(definition)
  return definition and ("CAST($1 AS %s[])"):format(defaults.cast_type(definition)) or "$1"
end

local function existing_link(item, logical, catalog)
  local link = logical.parent_link
  local other = link.other_spelling and link.other_spelling.looked_up == link.looked_up and link.other_spelling
  return other and catalog:get(schema_of(item, link.parent), link.parent.name) == false and other or link
end

---Notes a child's link, and the column whose type an algorithm must see in place of the join key's, since equal
---values of two types can hash apart.
---@param item moonshard.Item a table
---@param catalog moonshard.Catalog
function parent_lookup.resolve(item, catalog)
  local logical = assert(item.table)
  if not logical.parent_link then return end
  local link = existing_link(item, logical, catalog)
  item.parent_link = link
  if not logical.database then return end
  local own = definition_in(item.relation, link.join_key)
  while link.parent.parent_link do link = existing_link(item, link.parent, catalog) end
  local root = definition_in(own and catalog:get(schema_of(item, link.parent), link.parent.name), link.parent_key)
  if not own or not root or own.type == root.type then return end
  if canonical.family(own.type) ~= canonical.family(root.type) then
    errors.refuse("%s.%s (%s) cannot be placed as %s.%s (%s) is: give them one type",
      logical.name, own.name, own.type_sql, link.parent.name, root.name, root.type_sql)
  end
  if canonical.family(own.type) == "integer" and not logical.database.by_value then item.placed_as = root end
end

local BY_KEY = "SELECT p.%s FROM %s AS p WHERE p.%s = ANY (%s) FOR KEY SHARE"
local BY_POSITION = "SELECT k.n FROM pg_catalog.unnest(%s) WITH ORDINALITY AS k (key, n)"
  .. " JOIN %s AS p ON p.%s = k.key FOR KEY SHARE OF p"

-- Whether equal keys are written alike, so that a parent's text tells which key found it.
local function has_one_spelling(definition)
  local kind = canonical.family(definition.type)
  return definition.deterministic ~= false and (kind == "integer" or kind == "text")
end

---@param item moonshard.Item a child table whose parents are looked up
---@param catalog moonshard.Catalog
---@return moonshard.ParentLookup
function parent_lookup.lookup(item, catalog)
  local link = assert(item.parent_link)
  local parent, column = link.parent, quote.name(link.parent_key)
  local lookup, schema = { table = parent, parent_link = link, sql = {} }, schema_of(item, parent)
  local relation = catalog:get(schema, parent.name)
  if relation == false then
    errors.raise("undefined_table", 'relation "%s", the parent of "%s", does not exist', parent.name, link.child.name)
  end
  local own, theirs = definition_in(item.relation, link.join_key), definition_in(relation, link.parent_key)
  lookup.by_position = own ~= nil and theirs ~= nil and not (has_one_spelling(own) and has_one_spelling(theirs))
  for _, node in ipairs(parent.nodes) do
    local name = quote.qualified(schema, node.table)
    lookup.sql[node.table] = lookup.by_position and BY_POSITION:format(key_array(own), name, column)
      or BY_KEY:format(column, name, column, key_array(own))
  end
  local is_alike = not own or not theirs or canonical.family(own.type) == canonical.family(theirs.type)
  if is_alike and parent.table and parent.table.columns[1] == link.parent_key and not parent.table.columns[2] then
    local stand_in = { table = parent, relation = relation } --[[@as any]]
    lookup.narrowing = conditions.keys(stand_in)[link.parent_key]
  end
  return lookup
end

-- With a LIMIT the planner would expect an early match, and scan the table for it.
local CHILDREN = "SELECT DISTINCT c.%s FROM %s AS c WHERE c.%s = ANY (%s)"
local NO_PARENT = " AND NOT EXISTS (SELECT FROM %s AS p WHERE p.%s = c.%s)"

---@param item moonshard.Item a parent table
---@param link moonshard.ParentLink
---@param catalog moonshard.Catalog
---@return moonshard.ChildQuery? children nil while the child table does not exist
function parent_lookup.children(item, link, catalog)
  local schema, join_key = schema_of(item, link.child), quote.name(link.join_key)
  if catalog:get(schema, link.child.name) == false then return nil end
  local wanted = key_array(definition_in(item.relation, link.parent_key))
  local head = CHILDREN:format(join_key, quote.qualified(schema, link.child.name), join_key, wanted)
  local children = { parent_link = link, table = quote.qualified(schema, link.child.name), any = head, orphaned = {} }
  for _, source in ipairs(link.parent.sources) do
    local parts = { head }
    for i, node in ipairs(link.parent.nodes_on[source]) do
      local parent = quote.qualified(item.node.schemaname, node.table)
      parts[i + 1] = NO_PARENT:format(parent, quote.name(link.parent_key), join_key)
    end
    children.orphaned[source] = table.concat(parts)
  end
  return children
end

return parent_lookup
