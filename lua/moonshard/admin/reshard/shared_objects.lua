-- Gives a new data source what DDL has made on every source: schemas, extensions, types, functions and the like.
local collections = require "moonshard.util.collections"
local common_sql = require "moonshard.admin.common_sql"
local errors = require "moonshard.util.errors"
local pg_dump = require "moonshard.admin.dump.pg_dump"
local quote = require "moonshard.sql.quote"

local shared_objects = {}

local IS_SHARED = collections.word_set [[SCHEMA EXTENSION SHELL TYPE DOMAIN FUNCTION PROCEDURE AGGREGATE OPERATOR CAST
  COLLATION TEXT DEFAULT]]

-- Without any such object, pg_dump need not be installed.
local HAS_ANY = [[
SELECT FROM pg_namespace n WHERE ]] .. common_sql.IS_USER_SCHEMA .. "\n" .. [[
  AND (nspname <> 'public' OR EXISTS (SELECT FROM pg_depend WHERE refclassid = n.tableoid AND refobjid = n.oid
    AND (classid NOT IN ('pg_class'::regclass, 'pg_statistic_ext'::regclass))))
UNION ALL SELECT FROM pg_default_acl UNION ALL SELECT FROM pg_extension WHERE extname <> 'plpgsql']]

-- A function may name a table that is only on the default source. If a staged table needs what is skipped, making that
-- table fails. The role may not be allowed to comment on an extension, or to grant on the schema `public`.
local SKIPPABLE = "BEGIN EXECUTE %s; EXCEPTION WHEN undefined_table OR undefined_object OR undefined_function%s "
  .. "THEN NULL; END"

local function is_note(entry)
  return entry.type == "ACL" or entry.type == "COMMENT"
end

local function entries_of(job, source)
  job.shared = job.shared or {}
  if not job.shared[source] then
    local named = job.rules.source_named[source] or job.old.source_named[source]
    local all = job.readers[source]:catalog(HAS_ANY)[1] and pg_dump.entries(named,
      { program = job.options.pg_dump,
        flags = { "--exclude-table=*.*", "--exclude-schema=" .. common_sql.OWN_SCHEMAS } })
    job.shared[source] = collections.filter(all or {}, function(entry)
      return IS_SHARED[(is_note(entry) and entry.name or entry.type):match "^%u*"]
    end)
  end
  return job.shared[source]
end

-- PostgreSQL may print a copied expression with other casts and parentheses, as in CHECK (VALUE IN ('a', 'b')).
local function essence(entry)
  return (entry.sql:gsub("\nALTER [^\n]* OWNER TO [^\n]*", ""):gsub("(['%])])::[%l%d_ .]+", "%1")
    :gsub("[%s()%[%]]", ""))
end

-- DDL reaches only the old sources, so a copy is stale if its original has changed since, as after --abandon.
local function check_same(job, on, entry, copy)
  if entry.type == "SCHEMA" or entry.type == "EXTENSION" or essence(entry) == essence(copy) then return end
  errors.raise("wrong_state", '%s %s is not the same on "%s" as on "%s": change or drop it on "%s"', entry.type:lower(),
    entry.name, on.name, job.old.default_source, on.name)
end

local function copy_missing(job, on)
  local wanted, copies = entries_of(job, job.old.default_source), {}
  for _, entry in ipairs(wanted[1] and entries_of(job, on.name) or {}) do copies[pg_dump.key(entry)] = entry end
  for _, entry in ipairs(wanted) do
    local copy, is_new = copies[pg_dump.key(entry)], not job.old.source_named[on.name]
    local can_repeat = is_note(entry) or entry.type == "DEFAULT ACL"
    if copy and is_new and not can_repeat then
      check_same(job, on, entry, copy)
    elseif not copy or is_new and copy.sql ~= entry.sql then
      local is_optional = copy or entry.type == "COMMENT" or entry.type == "DEFAULT ACL" or entry.name:find "public$"
      on:run { "DO " .. quote.string(
        SKIPPABLE:format(quote.string(entry.sql), is_optional and " OR insufficient_privilege" or "")) }
    end
  end
end

---@param job moonshard.ReshardJob
---@param on moonshard.ReshardConnection in a transaction
function shared_objects.create(job, on)
  local is_next_home = job.moves_unlisted and on.name ~= job.old.default_source
  if is_next_home or not job.old.source_named[on.name] then copy_missing(job, on) end
  local schemas = {}
  for _, move in ipairs(job.moves) do
    for _, place in ipairs(move.places) do
      if place.source == on.name and place.is_new then schemas[quote.name(place.schema)] = true end
    end
  end
  for _, object in ipairs(job.objects) do
    if object.destination == on.name then schemas[quote.name(object.stored)] = true end
  end
  for name in pairs(schemas) do
    if not on:value("SELECT pg_catalog.to_regnamespace($1)", name) then on:run { "CREATE SCHEMA " .. name } end
  end
end

---@param job moonshard.ReshardJob
function shared_objects.create_everywhere(job)
  for _, source in ipairs(job.rules.source_names) do
    job.writers[source]:run { "BEGIN" }
    shared_objects.create(job, job.writers[source])
    job.writers[source]:run { "COMMIT" }
  end
  job.shared = nil
end

return shared_objects
