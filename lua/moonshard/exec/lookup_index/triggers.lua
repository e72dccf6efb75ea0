-- The triggers that a built lookup index has on each node. docs/metadata.md describes them for other releases.
--
-- A trigger cannot write an entry, which may belong on another data source. So it lists the changed values in a
-- setting of the transaction, and the engine collects them after the statement (upkeep.lua). That finds every change,
-- also by upserts, cascades and other triggers. A writer that has not promised to collect them is refused.
local bit = require "bit"
local collections = require "moonshard.util.collections"
local hash = require "moonshard.ffi.hash"
local quote = require "moonshard.sql.quote"

local triggers = {}

triggers.PREFIX = "moonshard_lookup_v1_"
triggers.FUNCTION_PREFIX = "lookup_v1_"
triggers.WRITER_SETTING, triggers.CHANGES_SETTING = "moonshard.lookup_writer", "moonshard.lookup_changes"

---An index as it is, or would be, stored for one table.
---@class moonshard.StoredIndex
---@field id string 16 hexadecimal digits
---@field rule moonshard.LookupIndex
---@field schema string
---@field type string of the column
---@field reads table<table, table<string, table>> the queries that read entries, by form and source

local FUNCTION = [[
DECLARE added json; removed json;
BEGIN
  IF TG_OP = 'INSERT' THEN
    SELECT json_agg(ARRAY[v, r]) INTO added FROM ({new}) AS changed (v, r);
  ELSIF TG_OP = 'DELETE' THEN
    SELECT json_agg(ARRAY[v, r]) INTO removed FROM ({old}) AS changed (v, r);
  ELSIF TG_OP = 'UPDATE' THEN
    SELECT json_agg(ARRAY[v, r]) INTO added FROM ({new} EXCEPT ALL {old}) AS changed (v, r);
    SELECT json_agg(ARRAY[v, r]) INTO removed FROM ({old} EXCEPT ALL {new}) AS changed (v, r);
  END IF;
  IF added IS NULL AND removed IS NULL AND TG_OP <> 'TRUNCATE' THEN RETURN NULL; END IF;
  IF strpos(current_setting({writer}, true), {token}) > 0 THEN
    PERFORM set_config({changes}, concat(current_setting({changes}, true), ',', json_strip_nulls(json_build_object(
      'id', {id}, 'fingerprint', {fingerprint}, 'type', {type}, 'table', TG_ARGV[0], 'truncated', TG_OP = 'TRUNCATE',
      'added', added, 'removed', removed))), true);
  ELSIF added IS NOT NULL THEN
    RAISE feature_not_supported USING MESSAGE = {refusal};
  END IF;
  RETURN NULL;
END]]
local REFUSAL = "%s.%s has a lookup index that this write would not keep up to date: write to the table through rules "
  .. "that list it under lookupIndexes, or run `moonshard index` with rules that do not"

local EVENTS = {
  insert = "AFTER INSERT ON %s REFERENCING NEW TABLE AS new_rows",
  update = "AFTER UPDATE ON %s REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows",
  delete = "AFTER DELETE ON %s REFERENCING OLD TABLE AS old_rows",
  truncate = "AFTER TRUNCATE ON %s",
}

local stored_of = setmetatable({}, { __mode = "k" })

---@param rule moonshard.LookupIndex
---@param relation moonshard.Relation it has the index's column
---@return moonshard.StoredIndex
function triggers.stored_index(rule, relation)
  local known = stored_of[relation] or {}
  stored_of[relation] = known
  if not known[rule] then
    local type_name = relation.column_named[rule.column].type
    local id = bit.tohex(hash.partition.text(table.concat({ rule.fingerprint, relation.schema, type_name }, "\0")))
    known[rule] = { id = id, rule = rule, schema = relation.schema, type = type_name, reads = {} }
  end
  return known[rule]
end

local function position(rule, source)
  return collections.index_of(rule.table.sources, source) or 0
end

---What a writer puts in WRITER_SETTING. It also says which of the table's sources the writer takes this one for.
---@param rule moonshard.LookupIndex
---@param source string
---@return string
function triggers.token(rule, source)
  return ("%s_%d;"):format(rule.fingerprint, position(rule, source))
end

---The trigger that never fires, and whose state ENABLE ALWAYS says that the index is complete. Dropping the table or
---the column, or disabling its triggers, therefore also stops the index from being read.
---@param index moonshard.StoredIndex
---@param source string
---@return string name
function triggers.marker(index, source)
  return ("%s%s_ready_%d"):format(triggers.PREFIX, index.id, position(index.rule, source))
end

---@param index moonshard.StoredIndex
---@param source string
---@return string[] names of all its triggers on a node
function triggers.names(index, source)
  local names = { triggers.marker(index, source) }
  for event in pairs(EVENTS) do names[#names + 1] = triggers.PREFIX .. index.id .. "_" .. event end
  return names
end

---@param index moonshard.StoredIndex
---@param primary_key string[]
---@return string sql the select list of a row's entry: its value, and a hash that tells it from other rows
function triggers.entry_columns(index, primary_key)
  local key = collections.map(primary_key, function(name) return "t." .. quote.name(name) end)
  return ('t.%s::pg_catalog.text COLLATE "C", pg_catalog.hashtextextended('
    .. 'pg_catalog.json_build_array(%s)::pg_catalog.text COLLATE "C", 0)::pg_catalog.text')
    :format(quote.name(index.rule.column), table.concat(key, ", "))
end

local function function_name(index, metadata_schema)
  return ("%s.%s%s"):format(metadata_schema, triggers.FUNCTION_PREFIX, index.id)
end

---@param index moonshard.StoredIndex
---@param primary_key string[]
---@param source string
---@param metadata_schema string
---@return string sql
function triggers.create_function(index, primary_key, source, metadata_schema)
  local rule = index.rule
  local function entries_of(rows)
    return ("SELECT %s FROM %s t WHERE t.%s IS NOT NULL")
      :format(triggers.entry_columns(index, primary_key), rows, quote.name(rule.column))
  end
  local body = FUNCTION:gsub("{(%a+)}", {
    new = entries_of "new_rows", old = entries_of "old_rows", id = quote.string(index.id),
    writer = quote.string(triggers.WRITER_SETTING), changes = quote.string(triggers.CHANGES_SETTING),
    token = quote.string(triggers.token(rule, source)), fingerprint = quote.string(rule.fingerprint),
    type = quote.string(index.type), refusal = quote.string(REFUSAL:format(rule.table.name, rule.column)),
  })
  return ("CREATE OR REPLACE FUNCTION %s() RETURNS trigger LANGUAGE plpgsql "
    .. "SET search_path = pg_catalog, pg_temp AS %s"):format(function_name(index, metadata_schema), quote.string(body))
end

---@param index moonshard.StoredIndex
---@param node moonshard.DataNode
---@param name string
---@return string sql has the trigger fire whatever session_replication_role says
function triggers.enable_always(index, node, name)
  return ("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s"):format(quote.qualified(index.schema, node.table), name)
end

---@param index moonshard.StoredIndex
---@param node moonshard.DataNode
---@param metadata_schema string
---@return string[] statements
function triggers.create(index, node, metadata_schema)
  local on = quote.qualified(index.schema, node.table)
  local call = ("EXECUTE FUNCTION %s(%s)"):format(function_name(index, metadata_schema), quote.string(node.table))
  -- Naming the column makes PostgreSQL refuse to change its type, which would rewrite values and fire no trigger.
  local statements = { ("CREATE TRIGGER %s AFTER UPDATE OF %s ON %s WHEN (false) %s")
    :format(triggers.marker(index, node.source), quote.name(index.rule.column), on, call) }
  for event, clause in pairs(EVENTS) do
    local name = triggers.PREFIX .. index.id .. "_" .. event
    statements[#statements + 1] = ("CREATE TRIGGER %s %s %s"):format(name, clause:format(on), call)
    statements[#statements + 1] = triggers.enable_always(index, node, name)
  end
  return statements
end

return triggers
