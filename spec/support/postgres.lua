-- One real PostgreSQL server for a whole test run.
local sandbox = require "moonshard.sandbox.postgres"

local postgres = {}

-- busted reloads modules for each spec file; the registry outlives that.
local registry = debug.getregistry()
local SHARED = "moonshard.spec.postgres"

local helpers = {}

function helpers.fresh_database(server)
  server.databases = server.databases + 1
  local name = "spec_" .. server.databases
  server:create_database(name)
  return name
end

-- A data source as the rules describe it.
function helpers.source(server, name, database, pool)
  pool = pool or {}
  return {
    name = name, host = server.host, port = server.port, database = database,
    user = server.user, password = server.password, options = {},
    pool = {
      size = pool.size or 4, connect_timeout = pool.connect_timeout or 10,
      idle_timeout = pool.idle_timeout or 60, lifetime = pool.lifetime or 600,
    },
  }
end

-- Runs one statement on a connection of its own and returns the raw result. Raises on failure.
function helpers.query(server, database, sql, params)
  local source = server:source(database, database)
  local rules = { sources = { source }, source_named = { [database] = source } }
  local pools = require("moonshard.exec.pools").new(rules, require "moonshard.standalone.host")
  local link = require("moonshard.exec.link").new(pools)
  local ok, cursors = pcall(link.run, link, { { source = database, sql = sql, params = params } }, false)
  pools:close()
  if not ok then error(cursors, 0) end
  return require("moonshard.exec.result").raw(cursors[1])
end

-- The server stops when this process ends.
function postgres.shared()
  local server = registry[SHARED]
  if not server then
    server = sandbox.start {
      icu_locale = "en-US",
      settings = { max_prepared_transactions = 200, max_connections = 300 },
    }
    server.databases = 0
    registry[SHARED] = server
  end
  for name, helper in pairs(helpers) do server[name] = helper end
  return server
end

return postgres
