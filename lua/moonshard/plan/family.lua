-- Writes the queries that find a child's parent rows and a parent's child rows.
local canonical = require "moonshard.key.canonical"
local conditions = require "moonshard.plan.conditions"
local defaults = require "moonshard.plan.write.defaults"
local errors = require "moonshard.errors"
local quote = require "moonshard.sql.quote"

local family = {}

---Finds the parents of the keys in `$1`. Each row of the answer is a position in that array.
---@class moonshard.ParentLookup
---@field tie moonshard.Tie
---@field sql table<string, string> by physical name
---@field narrowing? moonshard.KeyColumn the parent key, when it decides the physical table

---Looks for children of the keys in `$1`, and gives the key of one.
---@class moonshard.ChildProbe
---@field tie moonshard.Tie
---@field any string
---@field orphaned table<string, string> by source: only a child that has no parent there

-- A rule without a schema covers every schema, so the family is the one in the schema that the statement names.
local function schema_of(item, relative)
  return relative.schema or (not item.table.schema and item.node.schemaname or nil)
end

local function qualified(schema, name)
  return (schema and quote.name(schema) .. "." or "") .. quote.name(name)
end

local function definition_in(relation, name)
  local definition = relation and relation.column_named[name]
  if relation and not definition then
    errors.raise("undefined_column", 'column "%s" of relation "%s", which childTables names, does not exist',
      name, relation.name)
  end
  return definition or nil
end

local function cast_key(item, name)
  local definition = definition_in(item.relation, name)
  return definition and ("CAST(k.key AS %s)"):format(defaults.cast_type(definition)) or "k.key"
end

---Notes the column whose type an algorithm must see in place of a child's join key, since equal values of two
---types can hash apart.
---@param item moonshard.Item a table
---@param catalog moonshard.Catalog
function family.note_key_type(item, catalog)
  local logical = assert(item.table)
  local tie = logical.database and logical.tie
  if not tie then return end
  local own = definition_in(item.relation, tie.join_key)
  while tie.parent.tie do tie = tie.parent.tie end
  local root = definition_in(own and catalog:get(schema_of(item, tie.parent), tie.parent.name), tie.parent_key)
  if not own or not root or own.type == root.type then return end
  if canonical.family(own.type) ~= canonical.family(root.type) then
    errors.refuse("%s.%s (%s) cannot be placed as %s.%s (%s) is: give them one type",
      logical.name, own.name, own.type_sql, tie.parent.name, root.name, root.type_sql)
  end
  if canonical.family(own.type) == "integer" and not logical.database.by_value then item.placed_as = root end
end

local LOOKUP = "SELECT k.n FROM pg_catalog.unnest($1::pg_catalog.text[]) WITH ORDINALITY AS k (key, n)"
  .. " JOIN %s AS p ON p.%s = %s FOR KEY SHARE OF p"

---@param item moonshard.Item a child table whose parents are looked up
---@param catalog moonshard.Catalog
---@return moonshard.ParentLookup
function family.lookup(item, catalog)
  local tie = assert(item.table.tie)
  local parent, key = tie.parent, cast_key(item, tie.join_key)
  local lookup, schema = { tie = tie, sql = {} }, schema_of(item, parent)
  local relation = catalog:get(schema, parent.name)
  if relation == false then
    errors.raise("undefined_table", 'relation "%s", the parent of "%s", does not exist', parent.name, tie.child.name)
  end
  local own, theirs = definition_in(item.relation, tie.join_key), definition_in(relation, tie.parent_key)
  for _, node in ipairs(parent.nodes) do
    lookup.sql[node.table] = LOOKUP:format(qualified(schema, node.table), quote.name(tie.parent_key), key)
  end
  local is_alike = not own or not theirs or canonical.family(own.type) == canonical.family(theirs.type)
  if is_alike and parent.table and parent.table.columns[1] == tie.parent_key and not parent.table.columns[2] then
    lookup.narrowing = conditions.keys({ table = parent, relation = relation } --[[@as moonshard.Item]])[tie.parent_key]
  end
  return lookup
end

local PROBE = "SELECT c.%s FROM %s AS c WHERE c.%s"
  .. " IN (SELECT %s FROM pg_catalog.unnest($1::pg_catalog.text[]) AS k (key))"
local NO_PARENT = " AND NOT EXISTS (SELECT FROM %s AS p WHERE p.%s = c.%s)"

---@param item moonshard.Item a parent table
---@param tie moonshard.Tie
---@param catalog moonshard.Catalog
---@return moonshard.ChildProbe? probe nil while the child table does not exist
function family.probe(item, tie, catalog)
  local schema, join_key = schema_of(item, tie.child), quote.name(tie.join_key)
  if catalog:get(schema, tie.child.name) == false then return nil end
  local head = PROBE:format(join_key, qualified(schema, tie.child.name), join_key, cast_key(item, tie.parent_key))
  local probe = { tie = tie, any = head .. " LIMIT 1", orphaned = {} }
  for _, source in ipairs(tie.parent.sources) do
    local parts = { head }
    for i, node in ipairs(tie.parent.nodes_on[source]) do
      parts[i + 1] = NO_PARENT:format(qualified(item.node.schemaname, node.table), quote.name(tie.parent_key), join_key)
    end
    probe.orphaned[source] = table.concat(parts) .. " LIMIT 1"
  end
  return probe
end

return family
