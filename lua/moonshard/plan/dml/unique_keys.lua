-- Finds the unique keys that no single node can enforce, and writes the queries that enforce them.
-- Every query takes a batch of rows: one text array for each of the key's columns. A batch of one row has plain texts,
-- since a server plans a prepared statement anew for each array.
local canonical = require "moonshard.key.canonical"
local collections = require "moonshard.util.collections"
local defaults = require "moonshard.plan.dml.defaults"
local object_names = require "moonshard.catalog.object_names"
local placement = require "moonshard.topology.placement"
local protection = require "moonshard.topology.protection"
local quote = require "moonshard.sql.quote"

local unique_keys = {}

---@class moonshard.UniqueKey
---@field name string the logical name of its index
---@field index moonshard.UniqueIndex
---@field table moonshard.Table
---@field relation moonshard.Relation
---@field columns string[] those that its parts and its predicate read
---@field spans_nodes boolean rows on different nodes can have the same value
---@field of_parent? boolean it is the `parentKey` of a child table, and no index. It may repeat within a data source.
---@field values string a FROM item `k`: the position and the parts of each row in the batch that the index would hold
---@field value string the same for a batch of one row
---@field hash string of such a row, equal for values that the index takes for equal

local TEMPORAL = { date = true, timestamp = true, timestamptz = true }
local NONE = {}

---What goes around a value to make it text that reads back as the same value. JSON has dates in ISO form.
---@param definition moonshard.StoredColumn
---@return string before
---@return string after
function unique_keys.as_text(definition)
  if TEMPORAL[definition.type] then return "pg_catalog.to_json(", ") #>> '{}'" end
  return "CAST(", " AS pg_catalog.text)"
end

local function list(items, format_item, separator)
  return table.concat(collections.map(items, format_item), separator or ", ")
end

local function part_name(_, i)
  return "v" .. i
end

local function part_list(index)
  return list(index.parts, function(part, i)
    return ("(%s)%s AS v%d"):format(part.sql, part.collation and " COLLATE " .. part.collation or "", i)
  end)
end

-- The inner query gives the texts their columns' names and types, so the index's own expressions apply to them.
local VALUES = "(SELECT * FROM (SELECT moonshard_n AS n, %s FROM (SELECT u.n AS moonshard_n, %s FROM %s "
  .. "AS u (%s, n)) AS r%s) AS p%s) AS k"
local MANY_ROWS = { from = "ROWS FROM (%s) WITH ORDINALITY", column = "pg_catalog.unnest($%d::pg_catalog.text[])" }
-- OFFSET keeps the planner from computing the parts ahead of the predicate.
local ONE_ROW = { from = "(SELECT %s, 1 OFFSET 0)", column = "$%d::pg_catalog.text" }

local function values_sql(index, relation, form)
  local typed = list(index.columns, function(name, i)
    local definition = relation.column_named[name]
    return ("CAST(u.c%d AS %s)%s AS %s"):format(i, defaults.cast_type(definition),
      definition.collation and " COLLATE " .. definition.collation or "", quote.name(name))
  end)
  return VALUES:format(part_list(index), typed,
    form.from:format(list(index.columns, function(_, i) return form.column:format(i) end)),
    list(index.columns, function(_, i) return "c" .. i end),
    -- OFFSET keeps a part from being computed for a row that the predicate excludes, where it might fail.
    index.predicate and " WHERE " .. index.predicate .. " OFFSET 0" or "",
    index.nulls_equal and "" or (" WHERE pg_catalog.num_nulls(%s) = 0"):format(list(index.parts, part_name)))
end

-- A part whose type has no hash function is left out, so values that differ only there share a lock.
local function hash_sql(index, relation)
  local hash = ("pg_catalog.hashtextextended(%s, 0)"):format(quote.string(
    ("%s.%s(%s)"):format(relation.schema, relation.name, table.concat(index.columns, ","))))
  local hashes = { hash }
  for i, part in ipairs(index.parts) do
    hashes[#hashes + 1] = part.hashable and ("pg_catalog.hash_array_extended(ARRAY[k.v%d], 0)"):format(i) or nil
  end
  return ("pg_catalog.hash_array_extended(ARRAY[%s], 0)"):format(table.concat(hashes, ", "))
end

---Whether a column is, as it stands, one of an index's parts.
---@param index moonshard.UniqueIndex
---@param name string
---@return boolean
function unique_keys.has_part(index, name)
  return collections.any(index.parts, function(part) return part.column == name and not part.loose end)
end

local function spans_nodes(logical, index)
  local columns = placement.of(logical).columns
  local function is_left_out(name) return not unique_keys.has_part(index, name) end
  return logical.hinted == true or not columns[1] or collections.any(columns, is_left_out)
end

local function new_key(logical, relation, index, name)
  return { name = name, index = index, table = logical, relation = relation, columns = index.columns,
    spans_nodes = spans_nodes(logical, index), values = values_sql(index, relation, MANY_ROWS),
    value = values_sql(index, relation, ONE_ROW), hash = hash_sql(index, relation) }
end

local function is_unique(keys, name)
  return collections.any(keys, function(key)
    return key.index.parts[1].column == name and not (key.index.parts[2] or key.index.predicate)
  end)
end

local function parent_key(logical, relation, definition)
  local name = definition.name
  local part = { sql = quote.name(name), column = name, equals = "=" }
  part.hashable = canonical.family(definition.type) ~= nil
  local key = new_key(logical, relation, { name = name, table = "", columns = { name }, parts = { part } }, name)
  key.of_parent = true
  return key
end

local function describe(logical, relation)
  local keys = {}
  for _, index in ipairs(relation.unique_indexes) do
    local name = next(object_names.forms({ index.name }, logical.name, index.table))
    keys[#keys + 1] = new_key(logical, relation, index, name)
  end
  for _, link in ipairs(logical.child_links or NONE) do
    local definition = relation.column_named[link.parent_key]
    if definition and not is_unique(keys, link.parent_key) then
      keys[#keys + 1] = parent_key(logical, relation, definition)
    end
  end
  -- All hosts lock the keys in one order.
  table.sort(keys, function(a, b) return a.name < b.name end)
  return keys
end

---Whether the engine enforces a table's unique keys across its nodes.
---@param logical moonshard.Table
---@return boolean
function unique_keys.apply_to(logical)
  return logical.kind == "sharded" and (logical.nodes[2] or logical.dynamic) ~= nil and not logical.unique_per_node
end

---@param logical moonshard.Table
---@param relation? moonshard.Relation|false only one from a server has any
---@return moonshard.UniqueKey[] keys also those that each node enforces by itself
function unique_keys.of(logical, relation)
  if not (relation and relation.unique_indexes and unique_keys.apply_to(logical)) then return NONE end
  relation.unique_keys = relation.unique_keys or describe(logical, relation)
  return relation.unique_keys
end

local PROBE = "SELECT k.n, t.xmin, t.xmax FROM %s JOIN (SELECT xmin, xmax, %s FROM %s%s) AS t ON %s"
-- Left to itself, the planner would read a whole table of 100,000 rows rather than look up 500 values in its index.
local PROBE_EACH = "SELECT k.n, t.xmin, t.xmax FROM %s, LATERAL (SELECT xmin, xmax FROM (SELECT xmin, xmax, %s "
  .. "FROM %s%s) AS t WHERE %s OFFSET 0) AS t"

---The query that gives the position of each row in the batch whose value a node has, with that row's xmin and xmax.
---@param key moonshard.UniqueKey
---@param node moonshard.DataNode
---@param values string the key's `values` or `value`
---@return string sql
function unique_keys.probe(key, node, values)
  local index = key.index
  local matches = list(index.parts, function(part, i)
    local equal = ("t.v%d %s k.v%d"):format(i, part.equals, i)
    return index.nulls_equal and ("(%s OR t.v%d IS NULL AND k.v%d IS NULL)"):format(equal, i, i) or equal
  end, " AND ")
  local uses_index = values == key.values and not (key.of_parent or index.nulls_equal)
  local form = uses_index and PROBE_EACH or PROBE
  return form:format(values, part_list(index), quote.qualified(key.relation.schema, node.table),
    index.predicate and " WHERE " .. index.predicate or "", matches)
end

---The query that gives each row's position in the batch, and that of the first row with the same value.
---@param key moonshard.UniqueKey
---@return string sql
function unique_keys.repeats(key)
  return ("SELECT n, pg_catalog.min(n) OVER (PARTITION BY %s) FROM %s"):format(list(key.index.parts, part_name),
    key.values)
end

---@param rules moonshard.Rules
---@param key moonshard.UniqueKey
---@param row any[]
---@return string shown such as `(email)=(ann@example.org)`, for an error
function unique_keys.shown(rules, key, row)
  local texts = list(key.columns, function(_, i) return type(row[i]) == "string" and row[i] or "null" end)
  return ("(%s)=(%s)"):format(table.concat(key.columns, ", "),
    protection.is_mentioned(rules, key.table.name) and protection.HIDDEN or texts)
end

return unique_keys
