-- A rules file on two fresh databases, for specs that drive the command line.
local cqueues = require "cqueues"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local shards = {}

local Shards = {}
Shards.__index = Shards

-- The fixture's rules, with its tables created.
function shards.new()
  local server, folder = postgres.shared(), process.make_folder()
  local self = setmetatable({ server = server, folder = folder, databases = {} }, Shards)
  local text = process.read_file("spec/fixtures/rules.yaml"):gsub("postgresql://127.0.0.1:1/ds_%d", function()
    table.insert(self.databases, server:fresh_database())
    return server:url(self.databases[#self.databases])
  end)
  self.rules = process.write_file(folder .. "/rules.yaml", text)
  local schema = process.write_file(folder .. "/schema.sql", process.read_file "spec/fixtures/schema.sql")
  local outcome = process.run { "build/moonshard", "run", self.rules, schema }
  assert(outcome.status == 0, outcome.stderr)
  return self
end

-- Waits until the servers are running this many calls of pg_sleep.
function Shards:await_sleepers(count)
  local sql = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname IN ($1, $2)"
  for _ = 1, 1000 do
    if self.server:query(self.databases[1], sql, self.databases).rows[1][1] == tostring(count) then return end
    cqueues.sleep(0.02)
  end
  error(("there were never %d sleeping statements"):format(count), 2)
end

function Shards:close()
  process.remove_folder(self.folder)
end

return shards
