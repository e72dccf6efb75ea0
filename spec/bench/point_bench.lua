-- Eight concurrent point reads: the standalone engine beside pgbench on postgres_fdw partitions of the same tables.
local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local ROWS, SHARDS, CLIENTS, ROUNDS, SECONDS, TARGET = 100000, 4, 8, 5, 2, 3
local COLUMNS = "id bigint NOT NULL, name text, balance int"
local RULES = [[
dataSources:
  ds_0: { url: "%s" }
  ds_1: { url: "%s" }
rules:
- !SHARDING
  autoTables:
    account: { shardingStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } } }
  shardingAlgorithms:
    by_id: { type: PG_HASH, props: { sharding-count: 4 } }
]]

local server = postgres.shared()
local databases, coordinator = { [0] = server:fresh_database(), server:fresh_database() }, server:fresh_database()
local engine = Engine.new(config.parse(RULES:format(server:url(databases[0]), server:url(databases[1]))), host, {})

assert(engine:query("CREATE TABLE account (" .. COLUMNS .. ", PRIMARY KEY (id))"))
assert(engine:query("INSERT INTO account SELECT g, md5(g::text), g FROM generate_series(1, " .. ROWS .. ") g"))
assert(engine:query("VACUUM ANALYZE account"))

local function on_coordinator(sql, ...)
  return server:query(coordinator, sql:format(...))
end

on_coordinator("CREATE EXTENSION postgres_fdw")
on_coordinator("CREATE TABLE account (%s) PARTITION BY HASH (id)", COLUMNS)
for source = 0, 1 do
  on_coordinator("CREATE SERVER ds_%d FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '%s', port '%d', dbname '%s')",
    source, server.host, server.port, databases[source])
  on_coordinator("CREATE USER MAPPING FOR PUBLIC SERVER ds_%d OPTIONS (user '%s', password '%s')",
    source, server.user, server.password)
end
for shard = 0, SHARDS - 1 do
  on_coordinator("CREATE FOREIGN TABLE account_%d PARTITION OF account FOR VALUES WITH (MODULUS %d, REMAINDER %d) "
    .. "SERVER ds_%d", shard, SHARDS, shard, shard % 2)
end
on_coordinator("ANALYZE account")
assert(on_coordinator("SELECT * FROM account WHERE id = 77").count == 1)

local script = os.tmpname()
local SELECT = "SELECT id, name, balance FROM account WHERE id = "
process.write_file(script, "\\set id random(1, " .. ROWS .. ")\n" .. SELECT .. ":id;\n")

local function pgbench_rate()
  local run = process.run({
    "pgbench", "-n", "-M", "prepared", "-c", CLIENTS, "-T", SECONDS, "-f", script, server:url(coordinator),
  })
  return assert(tonumber(run.stdout:match("tps = (%S+)")), run.stderr)
end

local function engine_rate()
  local loop, done, started = cqueues.new(), 0, host.now()
  for _ = 1, CLIENTS do
    loop:wrap(function()
      while host.now() < started + SECONDS do
        local id = math.random(ROWS)
        assert(assert(engine:query(SELECT .. "$1", id))[1].id == id)
        done = done + 1
      end
    end)
  end
  assert(loop:loop())
  return done / (host.now() - started)
end

engine_rate()
local rounds = {}
for i = 1, ROUNDS do rounds[i] = { fdw = pgbench_rate(), engine = engine_rate() } end
os.remove(script)
table.sort(rounds, function(a, b) return a.engine / a.fdw < b.engine / b.fdw end)

local median = rounds[math.ceil(ROUNDS / 2)]
local ratio = median.engine / median.fdw
print(("point read, %d concurrent, standalone"):format(CLIENTS))
print(("  %-36s %12.0f /s"):format("pgbench on postgres_fdw", median.fdw))
print(("  %-36s %12.0f /s %8.2fx  target %gx: %s"):format(
  "engine:query", median.engine, ratio, TARGET, ratio >= TARGET and "met" or "MISSED"))
