-- Puts the logical database's definitions together from pg_dump's output for each data source.
--
--   the default source     shared objects, views, sequences, and tables: a shell defines a sharded one
--   one node of a table    its triggers and policies, which a shell lacks
--   any other source       its single tables, views and sequences
local adopt = require "moonshard.exec.sequences.adopt"
local collections = require "moonshard.util.collections"
local common_sql = require "moonshard.admin.common_sql"
local corrections = require "moonshard.admin.dump.corrections"
local pg_dump = require "moonshard.admin.dump.pg_dump"
local quote = require "moonshard.sql.quote"

local definitions = {}

local key_of = pg_dump.key

local ONLY_ON_NODES = { TRIGGER = true, POLICY = true, RULE = true, ["ROW SECURITY"] = true }
local OWN_TRIGGERS = { " moonshard_shell$", " moonshard_lookup_v1_[%w_]+$", " moonshard_reshard_[%w_]+$" }

local function is_engines(entry)
  if entry.type == "STATISTICS" then return entry.name:find "^moonshard_shell_%x+$" end
  if entry.type == "COMMENT" then return entry.sql:find " IS 'moonshard:1 [^']*';\n$" end
  return entry.type == "TRIGGER" and collections.any(OWN_TRIGGERS, function(name) return entry.name:find(name) end)
end

---@return moonshard.DumpEntry[] entries
---@return string preamble
local function read(dump, source, flag, relations)
  if flag == "table" and not relations[1] then return {}, "" end
  local flags = { "--exclude-schema=" .. common_sql.OWN_SCHEMAS, unpack(dump.flags) }
  for _, relation in ipairs(relations) do flags[#flags + 1] = pg_dump.naming(flag, relation) end
  local entries, preamble = pg_dump.entries(dump.rules.source_named[source],
    { program = dump.options.pg_dump, snapshot = dump.snapshots[source], flags = flags })
  return collections.filter(entries, function(entry) return not is_engines(entry) end), preamble
end

local function read_source(dump, source)
  return read(dump, source, "exclude-table", collections.filter(dump.relations[source], function(relation)
    return not (relation.is_defining or relation.is_replaced)
  end))
end

-- The keys of the entries that describe the shells of single tables.
local function shell_keys(dump)
  local home, keys, kept = dump.rules.default_source, {}, {}
  for _, relation in ipairs(dump.relations[home]) do
    if relation.kind == "S" and relation.is_defining then kept[relation.schema .. "." .. relation.name] = true end
  end
  local shells = collections.filter(dump.relations[home], function(relation) return relation.is_replaced end)
  for _, entry in ipairs((read(dump, home, "table", shells))) do
    keys[key_of(entry)] = not kept[entry.schema .. "." .. entry.name:gsub("^SEQUENCE ", "")]
  end
  return keys
end

-- A single table takes its shell's place, since views and functions that come later may need it.
local function merge(at_home, of_shells, others)
  local merged, is_done, place_of, taken = {}, {}, {}, {}
  for _, entry in ipairs(at_home) do is_done[key_of(entry)] = not of_shells[key_of(entry)] end
  for _, entries in ipairs(others) do
    for i, entry in ipairs(entries) do place_of[key_of(entry)] = { entries, i } end
  end
  local function take(entries, last)
    for i = (taken[entries] or 0) + 1, last do
      local key = key_of(entries[i])
      if not is_done[key] then merged[#merged + 1] = entries[i] end
      is_done[key], taken[entries] = true, i
    end
  end
  for _, entry in ipairs(at_home) do
    local place = place_of[key_of(entry)]
    if not of_shells[key_of(entry)] then
      merged[#merged + 1] = entry
    elseif place and (entry.type == "TABLE" or entry.type == "CONSTRAINT" or entry.type == "INDEX") then
      take(place[1], place[2])
    end
  end
  for _, entries in ipairs(others) do take(entries, #entries) end
  return merged
end

local function add_node_entries(dump, source, entries, names)
  local models, known = {}, {}
  for _, relation in ipairs(dump.relations[dump.rules.default_source]) do
    local model = relation.is_shell and relation.nodes and relation.nodes[1]
    if model and model.source == source then models[#models + 1] = model end
  end
  for _, entry in ipairs(entries) do known[entry.sql] = true end
  for _, entry in ipairs((read(dump, source, "table", models))) do
    if ONLY_ON_NODES[entry.type] or entry.type == "COMMENT" and ONLY_ON_NODES[entry.name:match "^%u+"] then
      entry.sql = corrections.rename(entry.sql, names)
      if not known[entry.sql] then entries[#entries + 1] = entry end
    end
  end
end

---@return table<string, string> tables the logical name for each physical one
---@return table<string, string> parts the same for the indexes and constraints of nodes that stand in for a shell
local function logical_names(dump)
  local tables, parts = {}, {}
  for _, relation in ipairs(dump.relations[dump.rules.default_source]) do
    if relation.nodes and relation.logical.kind == "sharded" then
      for _, node in ipairs(relation.nodes) do tables[quote.name(node.name)] = quote.name(relation.name) end
      if not relation.is_shell then corrections.add_part_names(relation, parts) end
    end
  end
  return tables, parts
end

---@param dump moonshard.Dump
---@return moonshard.DumpEntry[] entries
---@return string preamble
function definitions.read(dump)
  local rules, others = dump.rules, {}
  local at_home, preamble = read_source(dump, rules.default_source)
  for _, source in ipairs(rules.source_names) do
    local defines = collections.any(dump.relations[source], function(relation) return relation.is_defining end)
    if defines and source ~= rules.default_source then others[#others + 1] = read_source(dump, source) end
  end
  local entries = merge(at_home, shell_keys(dump), others)
  local tables, parts = logical_names(dump)
  for _, entry in ipairs(entries) do
    entry.sql = corrections.rename(entry.sql, parts)
    if entry.type == "FK CONSTRAINT" then entry.sql = corrections.rename(entry.sql, tables) end
    if entry.type == "COMMENT" then entry.sql = entry.sql:gsub(" " .. adopt.MARK .. "';\n$", "';\n") end
    if entry.type == "MATERIALIZED VIEW" then entry.sql = corrections.materialized_view(entry.sql) end
  end
  for _, source in ipairs(rules.source_names) do add_node_entries(dump, source, entries, tables) end
  return entries, preamble
end

return definitions
