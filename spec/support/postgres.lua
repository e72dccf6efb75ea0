-- One real PostgreSQL server for a whole test run.
local dispatchers = require "moonshard.exec.dispatcher"
local errors = require "moonshard.util.errors"
local host = require "moonshard.standalone.host"
local pools = require "moonshard.exec.pools"
local process = require "spec.support.process"
local result = require "moonshard.pg.result"
local sandbox = require "moonshard.sandbox.postgres"

local postgres = {}

local shared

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
  return result.raw(postgres.run(server:source(database, database), sql, params))
end

-- The same for any source, returning the cursor.
function postgres.run(source, sql, params)
  local all = pools.new({ sources = { source } }, host)
  local dispatcher = dispatchers.new(all)
  local ok, cursors = pcall(dispatcher.run, dispatcher, { { source = source.name, sql = sql, params = params } }, false)
  all:close()
  if not ok then error(cursors, 0) end
  return cursors[1]
end

-- Starts pg_ctl. The function returned waits for it, as that of `process.start` does.
function postgres.control(server, arguments)
  return process.start { "sh", "-c", 'cd "$1" && ' .. server.as_owner .. '"$2/pg_ctl" -D data -w ' .. arguments,
    "sh", server.directory, server.bin }
end

-- Another server, for a spec that must stop one.
function postgres.start()
  local server = sandbox.start {
    icu_locale = "en-US",
    settings = {
      max_prepared_transactions = 200, max_connections = 300,
      -- It would take locks, and change plans and so the order of rows, at moments of its own.
      autovacuum = package.loaded.busted and "off" or "on",
    },
  }
  server.databases = 0
  for name, helper in pairs(helpers) do server[name] = helper end
  return server
end

-- Files that are deleted young never reach the disk, and a run makes hundreds of databases.
local function drop_databases()
  for number = shared.dropped + 1, shared.databases do
    pcall(shared.query, shared, "postgres", ("DROP DATABASE spec_%d WITH (FORCE)"):format(number))
  end
  shared.dropped = shared.databases
  return nil, true
end

-- The server stops when this process ends. Under busted, its databases last as long as the spec file that made them.
function postgres.shared()
  if not shared then
    shared = postgres.start()
    shared.dropped = 0
    if package.loaded.busted then require("busted").subscribe({ "file", "end" }, drop_databases) end
  end
  return shared
end

-- Calls a function that must raise one of the engine's errors, and returns that error.
function postgres.failure_of(fn, ...)
  local ok, failure = pcall(fn, ...)
  assert(not ok, "the call succeeded")
  assert(errors.is(failure), failure)
  return failure
end

return postgres
