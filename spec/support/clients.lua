-- Runs the programs of spec/clients/ against `moonshard serve` and against one PostgreSQL, on fresh databases.
local assert = require "luassert"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local serve = require "spec.support.serve"

local clients = {}

-- Debian's modules are installed for Debian's interpreter, which may not be the first on PATH.
clients.PYTHON = "/usr/bin/python3"

local Pair = {}
Pair.__index = Pair

local function start(target, words)
  local wait = process.start { "env", "PGHOST=127.0.0.1", "PGPORT=" .. target.port, "PGUSER=" .. target.user,
    "PGPASSWORD=" .. target.password, "PGDATABASE=" .. target.database, "PYTHONDONTWRITEBYTECODE=1",
    "timeout", 300, unpack(words) }
  return function()
    local outcome = wait()
    assert(outcome.status == 0, outcome.stdout .. outcome.stderr)
    return outcome.stdout
  end
end

-- Runs a command on both, and returns what it printed with the engine and without.
function Pair:run(words)
  local sharded, plain = start(self.sharded, words), start(self.plain, words)
  return sharded(), plain()
end

-- The command must print the same on both, but for the database's name.
function Pair:same(words)
  local function lines(text)
    local list = {}
    for line in text:gsub("spec_%d+", "database"):gmatch "[^\n]+" do list[#list + 1] = line end
    return list
  end
  local sharded, plain = self:run(words)
  assert.same(lines(plain), lines(sharded))
  return sharded
end

function Pair:psql(...)
  return self:same { postgres.shared().bin .. "/psql", "-XA", ... }
end

function Pair:close()
  self.server:stop()
  process.remove_folder(self.folder)
end

-- `schema` is a file of SQL to run first.
function clients.new(schema)
  local database, folder = postgres.shared(), process.make_folder()
  local rules = process.read_file("spec/clients/rules.yaml"):gsub("postgresql://127.0.0.1:1/ds_%d", function()
    return database:url(database:fresh_database())
  end)
  local server = serve.start(process.write_file(folder .. "/rules.yaml", rules))
  local self = setmetatable({
    folder = folder, server = server,
    sharded = { port = server.port, user = "app", password = "secret", database = "spec_0" },
    plain = { port = database.port, user = database.user, password = database.password,
      database = database:fresh_database() },
  }, Pair)
  if schema then self:psql("-v", "ON_ERROR_STOP=1", "-f", schema) end
  return self
end

return clients
