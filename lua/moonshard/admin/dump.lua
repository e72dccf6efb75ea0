-- Writes the logical database as SQL, as it is at one moment. See docs/dump.md.
--
-- One REPEATABLE READ transaction takes a snapshot on every data source. pg_dump imports those for the definitions, and
-- the rows are relayed from each node's COPY in that same transaction.
local collections = require "moonshard.util.collections"
local copy = require "moonshard.pg.copy"
local corrections = require "moonshard.admin.dump.corrections"
local definitions = require "moonshard.admin.dump.definitions"
local errors = require "moonshard.util.errors"
local inventory = require "moonshard.admin.dump.inventory"
local omissions = require "moonshard.admin.dump.omissions"
local quote = require "moonshard.sql.quote"
local result = require "moonshard.pg.result"
local sequences = require "moonshard.exec.sequences.definitions"
local shell_scan = require "moonshard.exec.catalog.shell_scan"
local version = require "moonshard.version"

local dump = {}

---@class moonshard.DumpOptions
---@field decrypt? boolean
---@field incomplete? boolean warn of what the dump cannot hold, instead of failing
---@field no_owner? boolean
---@field no_privileges? boolean
---@field pg_dump? string

---@class moonshard.Dump
---@field session moonshard.Session
---@field rules moonshard.Rules
---@field options moonshard.DumpOptions
---@field flags string[] for every pg_dump
---@field snapshots table<string, string> by data source
---@field relations moonshard.Inventory
---@field write fun(text: string)

-- Values must read back exactly, and no policy may hide a row.
local SETTINGS = {
  "DateStyle = ISO", "IntervalStyle = postgres", "extra_float_digits = 3", "row_security = off",
  "statement_timeout = 0", "idle_in_transaction_session_timeout = 0",
}
-- pg_class is read through the snapshot, but the two functions see the present.
local CHANGED = [[
SELECT name FROM unnest($1::oid[]) id JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = relnamespace,
  format('%I.%I', nspname, relname) name
WHERE to_regclass(name) IS DISTINCT FROM c.oid OR relfilenode IS DISTINCT FROM pg_relation_filenode(c.oid)]]

local function must(answer, message, sqlstate)
  return answer or error(errors.new(sqlstate, message), 0)
end

local function ask(self, source, sql, params)
  return result.raw(self.session.dispatcher:run({ { source = source, sql = sql, params = params } })[1]).rows
end

local function name_list(names)
  return names[1] and " (" .. table.concat(collections.map(names, quote.name), ", ") .. ")" or ""
end

-- A backup needs every row as it is stored, so masks and the user's decorators are turned off.
local function read_everything(rules)
  rules.masked = {}
  rules.decorators = collections.filter(rules.decorators, function(decorator)
    return decorator.name == "sharding" or decorator.name == "encrypt"
  end)
  for _, logical in ipairs(rules.spellings) do logical.requires_key = nil end
end

-- A table from an earlier release gets its shell and its one sequence at first use, which this may be.
local function complete_shells(session)
  local rules = session.generation.rules
  shell_scan.run(session.dispatcher, rules)
  for _, logical in ipairs(rules.tables) do
    if logical.kind ~= "single" then
      errors.if_allowed(sequences.ensure, session, { schema = logical.schema, name = logical.name, table = logical })
    end
  end
end

local function take_snapshots(self)
  local session = self.session
  for _, setting in ipairs(SETTINGS) do must(session:query("SET " .. setting)) end
  must(session:query "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
  must(session:query "SET LOCAL search_path = ''")
  must(session:query "SELECT 1")
  if session.generation.rules ~= self.rules then
    errors.raise("serialization_failure", "a resharding switched over as the dump began: run it again")
  end
  for _, source in ipairs(self.rules.source_names) do
    self.snapshots[source] = ask(self, source, "SELECT pg_export_snapshot()")[1][1]
  end
end

---@return moonshard.DumpRelation[] relations that the dump defines, each after those that place its rows
local function defined(self, kind)
  local list, is_listed = {}, {}
  local function add(relation)
    if not relation or is_listed[relation] or not relation.is_defining or relation.kind ~= kind then return end
    is_listed[relation] = true
    local link = relation.logical.parent_link
    for _, each in ipairs { link, link and link.other_spelling } do
      add(self.relations[relation.source][quote.qualified(relation.schema, each.parent.name)])
    end
    list[#list + 1] = relation
  end
  for _, directory in ipairs(self.rules.directories or {}) do
    for _, source in ipairs(self.rules.source_names) do
      for _, relation in ipairs(self.relations[source]) do add(relation.name == directory.name and relation) end
    end
  end
  for _, source in ipairs(self.rules.source_names) do
    for _, relation in ipairs(self.relations[source]) do add(relation) end
  end
  return list
end

-- After TRUNCATE or a rewrite, a table looks empty to an older snapshot. The locks keep that from happening later.
local function lock_nodes(self, tables)
  for _, source in ipairs(self.rules.source_names) do
    local names, oids = {}, {}
    for _, relation in ipairs(tables) do
      for _, node in ipairs(relation.nodes) do
        if node.source == source then names[#names + 1], oids[#oids + 1] = node.sql, node.oid end
      end
    end
    if names[1] then ask(self, source, ("LOCK %s IN ACCESS SHARE MODE"):format(table.concat(names, ", "))) end
    local changed = ask(self, source, CHANGED, { "{" .. table.concat(oids, ",") .. "}" })[1]
    if changed then
      errors.raise("serialization_failure", "%s was truncated or altered as the dump began: run it again", changed[1])
    end
  end
  -- Like any read, this is refused if the rules are not those that placed the rows, or have the wrong key.
  for _, relation in ipairs(tables) do must(self.session:query(("SELECT 1 FROM %s LIMIT 0"):format(relation.sql))) end
end

local function encrypted_columns(self, relation)
  return self.options.decrypt and self.rules:encrypted_columns(relation.schema, relation.name) or nil
end

local function logical_columns(relation, encrypted)
  local shown_as, names = {}, {}
  for _, column in ipairs(encrypted) do
    for _, stored in ipairs(column.stored) do shown_as[stored.column] = stored == column.cipher and column.name end
  end
  for _, name in ipairs(relation.columns) do
    if shown_as[name] ~= false then names[#names + 1] = shown_as[name] or name end
  end
  return names
end

local function write_rows(self, relation)
  local encrypted = encrypted_columns(self, relation)
  local columns = name_list(encrypted and logical_columns(relation, encrypted) or relation.columns)
  self.write(("COPY %s%s FROM stdin;\n"):format(relation.sql, columns))
  if encrypted then must(self.session:copy_to(("COPY %s%s TO STDOUT"):format(relation.sql, columns), self.write)) end
  for _, node in ipairs(encrypted and {} or relation.nodes) do
    -- A round trip first, which sends whatever the transaction has queued there.
    ask(self, node.source, "SELECT")
    local connection = assert(self.session.dispatcher.transaction).branch_on[node.source].connection
    local rows = copy.to_stdout(connection, ("COPY %s%s TO STDOUT"):format(node.sql, columns))
    local ok, failure = pcall(function()
      for chunk in rows.next, rows do self.write(chunk) end
    end)
    rows:close()
    if not ok then error(failure, 0) end
  end
  self.write "\\.\n\n"
end

local function write_entries(self, entries, is_post_data)
  local settings = ""
  for _, entry in ipairs(entries) do
    if entry.is_post_data == is_post_data and entry.sql ~= "" then
      if entry.settings ~= settings then self.write(entry.settings) end
      settings = entry.settings
      self.write(entry.sql .. "\n")
    end
  end
end

local function write_values(self)
  for _, sequence in ipairs(defined(self, "S")) do
    local row = ask(self, sequence.source, "SELECT last_value, is_called::text FROM " .. sequence.sql)[1]
    self.write(("SELECT pg_catalog.setval(%s, %s, %s);\n\n"):format(quote.string(sequence.sql), row[1], row[2]))
  end
end

local function write_refreshes(self, entries)
  local is_populated = {}
  for _, view in ipairs(defined(self, "m")) do is_populated[view.sql] = view.is_populated end
  for _, entry in ipairs(entries) do
    local name = entry.type == "MATERIALIZED VIEW" and quote.qualified(entry.schema, entry.name)
    if is_populated[name] then self.write(("REFRESH MATERIALIZED VIEW %s;\n\n"):format(name)) end
  end
end

local function check_sources(self, warn)
  local home, left_out = self.rules.source_named[self.rules.default_source], {}
  for _, source in ipairs(self.rules.sources) do
    if source.options.currentSchema ~= home.options.currentSchema then
      errors.refuse('data sources "%s" and "%s" differ in currentSchema, so a table has no one name to dump it under: '
        .. "use pg_dump on each source", home.name, source.name)
    end
    for _, what in ipairs(omissions.find(function(sql) return ask(self, source.name, sql) end)) do
      left_out[#left_out + 1] = ('%s on data source "%s"'):format(what, source.name)
    end
  end
  if not left_out[1] then return end
  if self.options.incomplete then return warn("left out: " .. table.concat(left_out, "; ")) end
  errors.refuse("a dump cannot hold %s: save that with pg_dump on its data source, and add --incomplete here",
    table.concat(left_out, "; "))
end

local function run(self, warn)
  complete_shells(self.session)
  take_snapshots(self)
  check_sources(self, warn)
  self.relations = inventory.read(self.rules, function(source, sql) return ask(self, source, sql) end, warn)
  -- No lock is held yet: pg_dump could otherwise wait behind DDL that waits for this transaction.
  local entries, preamble = definitions.read(self)
  local tables = defined(self, "r")
  lock_nodes(self, tables)
  for _, relation in ipairs(tables) do
    local encrypted = encrypted_columns(self, relation)
    for _, entry in ipairs(encrypted and entries or {}) do corrections.decrypt(entry, relation, assert(encrypted)) end
  end
  self.write(("-- Dumped by moonshard %s.\n\n%s\nBEGIN;\n\n"):format(version, preamble))
  write_entries(self, entries, false)
  for _, relation in ipairs(tables) do write_rows(self, relation) end
  write_values(self)
  write_entries(self, entries, true)
  write_refreshes(self, entries)
  self.write "COMMIT;\n\n-- The dump is complete.\n"
end

---Raises on failure. What it has written by then lacks its COMMIT, and so loads nothing.
---@param engine moonshard.Engine which has run nothing, and is fit for nothing else afterwards
---@param options moonshard.DumpOptions
---@param write fun(text: string)
---@param warn fun(message: string)
function dump.run(engine, options, write, warn)
  engine:follow_record()
  read_everything(engine.rules)
  engine.pools.consistent_reads = true
  local flags = {}
  if options.no_owner then flags[#flags + 1] = "--no-owner" end
  if options.no_privileges then flags[#flags + 1] = "--no-privileges" end
  local session = engine:session()
  local self = { session = session, rules = engine.rules, options = options, flags = flags, snapshots = {},
    write = write }
  local ok, failure = pcall(run, self, warn)
  session:close()
  if not ok then error(failure, 0) end
end

return dump
