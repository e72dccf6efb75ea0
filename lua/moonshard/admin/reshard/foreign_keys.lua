-- The foreign keys from and to the tables that move: which to drop at the switch, and which to add.
local collections = require "moonshard.util.collections"
local ddl = require "moonshard.admin.reshard.ddl"
local errors = require "moonshard.util.errors"
local json = require "cjson"
local later_tables = require "moonshard.admin.reshard.later_tables"
local physical = require "moonshard.topology.physical"
local plan = require "moonshard.admin.reshard.plan"
local planned = require "moonshard.plan.ddl.foreign_keys"
local quote = require "moonshard.sql.quote"
local shell = require "moonshard.topology.shell"

local foreign_keys = {}

local READ = [[
SELECT conname AS name, pg_get_constraintdef(k.oid) AS sql, convalidated AS is_valid,
  confrelid::regclass::text AS target, obj_description(k.oid, 'pg_constraint') AS comment,
  fn.nspname AS from_schema, f.relname AS from_name, f.relkind = 'p' AS is_partitioned,
  t.relkind = 'p' AS to_partitioned,
  EXISTS (SELECT FROM pg_trigger WHERE tgrelid = f.oid AND tgname = 'moonshard_shell') AS is_on_shell,
  ARRAY(SELECT json_build_object('schema', nspname, 'name', relname) FROM pg_partition_tree(f.oid)
    JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = c.relnamespace WHERE isleaf) AS leaves,
  tn.nspname AS to_schema, t.relname AS to_name, confupdtype AS fk_upd_action, confdeltype AS fk_del_action,
  ARRAY(SELECT attname FROM unnest(conkey) WITH ORDINALITY u (number, position)
    JOIN pg_attribute ON attrelid = conrelid AND attnum = number ORDER BY position) AS columns,
  ARRAY(SELECT attname FROM unnest(confkey) WITH ORDINALITY u (number, position)
    JOIN pg_attribute ON attrelid = confrelid AND attnum = number ORDER BY position) AS referenced
FROM pg_constraint k JOIN pg_class f ON f.oid = conrelid JOIN pg_namespace fn ON fn.oid = f.relnamespace
JOIN pg_class t ON t.oid = confrelid JOIN pg_namespace tn ON tn.oid = t.relnamespace
WHERE contype = 'f' AND conparentid = 0
  AND ARRAY[conrelid, confrelid] && ARRAY(SELECT to_regclass(json_array_elements_text($1))::oid) ORDER BY k.oid]]

-- One end of a foreign key, as the new rules see it.
local function end_of(job, find, source, schema, name)
  local place, move = find(source, schema, name)
  if place and move then
    return { table = move.new, name = move.name, schema = schema, move = move, is_retired = plan.is_retired(place) }
  end
  local logical = physical.owner(job.old, schema, name) or job.rules:table(schema, name)
  if logical.implicit then logical = physical.owner(job.old, nil, name) or job.rules:table(nil, name) end
  logical = job.rules:table(logical.schema, logical.name)
  return { table = logical, name = logical.name, schema = schema }
end

local function table_sql(side, source, name)
  for _, place in ipairs(side.move and side.move.places or {}) do
    if place.source == source then return quote.qualified(place.schema, name) end
  end
  return quote.qualified(side.schema, name)
end

local function read(job)
  local keys, find = {}, plan.finder(job)
  for _, source in ipairs(job.old.source_names) do
    local names = {}
    for _, move in ipairs(job.moves) do
      for _, place in ipairs(move.places) do names[#names + 1] = place.source == source and place.sql or nil end
    end
    for _, key in ipairs(names[1] and job.readers[source]:catalog(READ, json.encode(names)) or {}) do
      key.source, key.from = source, end_of(job, find, source, key.from_schema, key.from_name)
      key.leaves = collections.map(key.leaves, function(leaf)
        return end_of(job, find, source, leaf.schema, leaf.name)
      end)
      key.to, keys[#keys + 1] = end_of(job, find, source, key.to_schema, key.to_name), key
    end
  end
  return keys
end

-- A later table may lack its neighbours' keys, since LIKE copies none. One that stays gets back just those it had.
local function referring_nodes(key)
  local from, move = key.from.table, key.from.move
  local suffix = not key.from.is_retired and later_tables.suffix_of(from, key.from_name)
  local own = suffix and later_tables.node(from, key.source, suffix)
  return collections.filter(from.nodes, function(node)
    return not node.dynamic or node == own or move and (move.place_of[node] or {}).is_staged
  end)
end

local function partner(key, node)
  local from, to = key.from.table, key.to.table
  local here = to.nodes_on[node.source]
  local found = here and (not here[2] and here[1] or from.binding == to.binding and to.nodes[node.index])
  if found and found.source == node.source then return found end
  errors.refuse('a foreign key from "%s" refers to "%s", which will not be on data source "%s": broadcast it',
    key.from.name, key.to.name, node.source)
end

---@class moonshard.ReshardForeignKeys
---@field drop moonshard.SourceSql[] before the tables change places
---@field add moonshard.SourceSql[] afterwards; they check no existing row
---@field on_shells string[] to add on the default source, where a shell may be missing
---@field validate moonshard.SourceSql[] after the switch
---@field refusals string[]

local function add_key(job, key, found, is_there)
  local merged = key.from.move and key.from.move.merged_into or key.to.move and key.to.move.merged_into
  if merged and key.is_on_shell then return end
  if merged then
    errors.refuse('the foreign key "%s" of "%s" is on or to a partition of "%s": add it to that table, or drop it',
      key.name, key.from.name, merged.name)
  end
  planned.check(key.from, key.to, key, key)
  local first, last = key.sql:find((") REFERENCES %s("):format(key.target), 1, true)
  local function addition(source, from_name, to_name, leaf)
    local name = quote.name(ddl.rename(key.name, key.from.name, key.from_name, from_name))
    local on = table_sql(leaf or key.from, source, leaf and leaf.name or from_name)
    local alter = "ALTER TABLE " .. on
    local id = table.concat({ source, alter, name }, "\0")
    if is_there[id] then return nil end
    is_there[id] = true
    return ("%s ADD CONSTRAINT %s %s) REFERENCES %s%s"):format(alter, name, key.sql:sub(1, first - 1),
      table_sql(key.to, source, to_name), key.sql:sub(assert(last))), ("%s VALIDATE CONSTRAINT %s"):format(alter, name),
      key.comment and ("COMMENT ON CONSTRAINT %s ON %s IS %s"):format(name, on, quote.string(key.comment))
  end
  local is_partitioned = key.is_partitioned and key.from.table.kind ~= "sharded"
  for _, node in ipairs(key.is_on_shell and {} or referring_nodes(key)) do
    local source, to_name = node.source, partner(key, node).table
    local sql, validation, comment = addition(source, node.table, to_name)
    local function put(list, text) list[#list + 1] = text and { source = source, sql = text } end
    if sql and (not key.is_valid or is_partitioned and key.to_partitioned) then
      put(found.add, sql)
    elseif sql and not is_partitioned then
      put(found.add, sql .. " NOT VALID")
      put(found.validate, validation)
    elseif sql then
      -- A partitioned table takes no key that is NOT VALID. Its partitions do, and it then adopts theirs with no scan.
      for _, leaf in ipairs(key.leaves) do
        local of_leaf, leaf_validation = addition(source, node.table, to_name, leaf)
        put(found.add, of_leaf and of_leaf .. " NOT VALID")
        put(found.validate, leaf_validation)
      end
      put(found.validate, sql)
    end
    put(is_partitioned and found.validate or found.add, comment)
  end
  if shell.is_wanted(job.rules, key.from.table) then
    local sql, _, comment = addition(job.rules.default_source, key.from.name, key.to.name)
    found.on_shells[#found.on_shells + 1] = sql
    found.on_shells[#found.on_shells + 1] = comment
  end
end

---@param job moonshard.ReshardJob
---@return moonshard.ReshardForeignKeys
function foreign_keys.plan(job)
  local keys, found, is_there = read(job), { drop = {}, add = {}, on_shells = {}, validate = {}, refusals = {} }, {}
  for _, key in ipairs(keys) do
    local alter, name = "ALTER TABLE " .. quote.qualified(key.from_schema, key.from_name), quote.name(key.name)
    if key.from.is_retired or key.to.is_retired then
      table.insert(found.drop, { source = key.source, sql = ("%s DROP CONSTRAINT %s"):format(alter, name) })
    else
      is_there[table.concat({ key.source, alter, name }, "\0")] = true
    end
  end
  for _, key in ipairs(keys) do
    local ok, failure = errors.try(add_key, job, key, found, is_there)
    if not (ok or collections.index_of(found.refusals, failure.message)) then
      table.insert(found.refusals, failure.message)
    end
  end
  return found
end

return foreign_keys
