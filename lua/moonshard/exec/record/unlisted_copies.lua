-- Notices a broadcast or child table that the rules leave out before it has a placement record. As a single table it
-- would be read and written on one source. The only trace is a table of the same name and columns on another source.
-- An empty one is no such trace: it is what loading one schema into every database leaves behind.
local errors = require "moonshard.util.errors"
local health = require "moonshard.pg.health"
local names = require "moonshard.topology.names"
local null = require "moonshard.util.null"
local shell_sql = require "moonshard.exec.catalog.shell_sql"
local side_connections = require "moonshard.exec.side_connections"
local word_set = require("moonshard.util.collections").word_set

local unlisted_copies = {}

local MESSAGE = 'table "%s" is in no rule but exists on "%s" and "%s", so only a part of it might be used: give it its '
  .. "broadcast, child or sharding rule, or name its data source under !SINGLE"

-- A migration tool that is run on each database keeps its own history in each.
local MIGRATION_HISTORY = word_set [[schema_migrations ar_internal_metadata lapis_migrations flyway_schema_history
  databasechangelog databasechangeloglock alembic_version django_migrations goose_db_version knex_migrations
  knex_migrations_lock _prisma_migrations _sqlx_migrations]]

local OWN_PATH = { "SET LOCAL search_path TO DEFAULT" }
-- The first column tells two tables from one that two data sources can both see. The last tells if it may have rows.
local FIND = [[
SELECT pg_catalog.concat_ws(' ', pg_catalog.extract('epoch', pg_catalog.pg_postmaster_start_time()),
    pg_catalog.current_database(), c.oid),
  ARRAY(SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    ORDER BY 1),
  c.relkind = 'p' OR pg_catalog.pg_relation_size(c.oid) > 0
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.relname = $2 AND coalesce(n.nspname = $1, pg_catalog.pg_table_is_visible(c.oid)) AND c.relkind IN ('r', 'p')
  AND n.nspname NOT IN ('moonshard', 'moonshard_commit') AND NOT ]] .. shell_sql.is_shell:format "c.oid" .. [[

  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')]]

-- The tables that every source has been asked about. A table that is made later gets a record if it has copies.
---@type table<moonshard.Rules, table<string, true>>
local cleared = setmetatable({}, { __mode = "k" })

local function find(control, schema, name)
  return control:batch({ OWN_PATH, { FIND, { schema or null, name } } }, "READ ONLY").rows[1]
end

---@return string? source one that has a copy
---@return boolean? is_complete every source has answered
local function search(controls, rules, logical, schema)
  local pools, home, is_complete = controls.pools, logical.sources[1], true
  local function ask(source)
    if not health.is_avoided(pools.named[source].source, pools.host.now()) then
      local ok, found = errors.try(controls.on_source_briefly, controls, source, find, schema, logical.name)
      if ok then return found end
    end
    -- A single table works while other sources are down. They are asked again when the catalog expires.
    is_complete = false
  end
  for _, source in ipairs(rules.source_names) do
    local other = source ~= home and ask(source)
    local own = other and other[3] == "t" and ask(home)
    if own and other and own[1] ~= other[1] and own[2] == other[2] then return source end
  end
  return nil, is_complete
end

---@param dispatcher moonshard.Dispatcher
---@param rules moonshard.Rules
---@param logical moonshard.Table one that no rule names
---@param schema? string nil for each data source's own search path
---@return string? refusal
function unlisted_copies.refusal(dispatcher, rules, logical, schema)
  cleared[rules] = cleared[rules] or {}
  local key = names.key(schema, logical.name)
  if cleared[rules][key] or not rules.source_names[2] or MIGRATION_HISTORY[logical.name] then return nil end
  local controls = side_connections.new(dispatcher.pools, dispatcher)
  local source, is_complete = controls:run(search, controls, rules, logical, schema)
  cleared[rules][key] = is_complete or nil
  return source and MESSAGE:format(logical.name, logical.sources[1], source)
end

return unlisted_copies
