-- Reads across four shards beside postgres_fdw over the same tables, and the memory that streaming them takes.
local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local harness = require "spec.bench.harness"
local host = require "moonshard.standalone.host"
local postgres = require "spec.support.postgres"

local ROWS, SHARDS, MOST_GROWTH_MB = 1e6, 4, 32
local COLUMNS = "id bigint NOT NULL, region int, amount numeric(12, 2), note text"
-- Two data sources with two tables each, so that both kinds of fan-out are in play.
local RULES = [[
dataSources:
  ds_0: { url: "%s" }
  ds_1: { url: "%s" }
  fdw: { url: "%s" }
rules:
- !SHARDING
  tables:
    sale:
      actualDataNodes: ds_0.sale_0, ds_1.sale_1, ds_0.sale_2, ds_1.sale_3
      tableStrategy:
        standard: { shardingColumn: id, shardingAlgorithmName: by_id }
  shardingAlgorithms:
    by_id: { type: INLINE, props: { algorithm-expression: "sale_${id %% 4}" } }
- !SINGLE
  tables: [fdw.foreign_sale]
]]

local server = postgres.shared()
local databases = { [0] = server:fresh_database(), server:fresh_database() }
local coordinator = server:fresh_database()

local function add_rows(from, to)
  for shard = 0, SHARDS - 1 do
    local database = databases[shard % 2]
    server:query(database, ("CREATE UNLOGGED TABLE IF NOT EXISTS sale_%d (%s, UNIQUE (id))"):format(shard, COLUMNS))
    server:query(database, ([[INSERT INTO sale_%d SELECT g, abs(hashint8(g)) %% 100, abs(hashint8(g + 1)) / 100.0,
      'sale ' || g FROM generate_series(%d::int8, %d, %d) g]]):format(shard, from + shard, to - 1, SHARDS))
    server:query(database, "VACUUM ANALYZE sale_" .. shard)
  end
end

-- With every setting that helps postgres_fdw. No query here names a key, so the hash is never consulted.
local function create_coordinator()
  local function run(sql, ...) server:query(coordinator, sql:format(...)) end
  run("CREATE EXTENSION postgres_fdw")
  run("ALTER DATABASE %s SET enable_partitionwise_aggregate = on", coordinator)
  run("CREATE TABLE foreign_sale (%s) PARTITION BY HASH (id)", COLUMNS)
  for source = 0, 1 do
    run([[CREATE SERVER ds_%d FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '%s', port '%d', dbname '%s',
      async_capable 'true', use_remote_estimate 'true', fetch_size '10000')]],
      source, server.host, server.port, databases[source])
    run("CREATE USER MAPPING FOR PUBLIC SERVER ds_%d OPTIONS (user '%s', password '%s')",
      source, server.user, server.password)
  end
  for shard = 0, SHARDS - 1 do
    run([[CREATE FOREIGN TABLE sale_%d PARTITION OF foreign_sale
      FOR VALUES WITH (MODULUS %d, REMAINDER %d) SERVER ds_%d]], shard, SHARDS, shard, shard % 2)
  end
  run("ANALYZE foreign_sale")
end

local function resident_mb()
  local file = assert(io.open("/proc/self/status"))
  local kilobytes = file:read("*a"):match("VmRSS:%s*(%d+)")
  file:close()
  return kilobytes / 1024
end

local function stream(session, expected, baseline)
  local started, count, peak = host.now(), 0, 0
  for row in session:rows("SELECT * FROM sale ORDER BY id") do
    assert(row.id == count, "a row is out of order")
    count = count + 1
    if count % 10000 == 0 then peak = math.max(peak, resident_mb()) end
  end
  assert(count == expected, "rows are missing")
  local growth = peak - baseline
  print(("stream %d rows in key order\n  %.2f s, grew %.1f MB  target under %d MB: %s"):format(
    count, host.now() - started, growth, MOST_GROWTH_MB, growth < MOST_GROWTH_MB and "met" or "MISSED"))
end

local function compare(session, title, sql)
  local function case(name, text, at_least)
    local lines = {}
    for i, row in ipairs(assert(session:raw(text)).rows) do lines[i] = table.concat(row, ",") end
    local function run(count)
      for _ = 1, count do assert(session:query(text)) end
    end
    return { name = name, run = run, at_least = at_least, answer = table.concat(lines, "\n") }
  end
  local theirs, ours = case("postgres_fdw", sql:format("foreign_sale")), case("moonshard", sql:format("sale"), 3)
  assert(ours.answer == theirs.answer, "the answers differ")
  harness.compare(title, { theirs, ours }, { rounds = 7 })
end

add_rows(0, ROWS)
create_coordinator()
local rules = RULES:format(server:url(databases[0]), server:url(databases[1]), server:url(coordinator))
local engine = Engine.new(config.parse(rules, "merge_bench.yaml"), host, {})
local session = engine:session()

compare(session, "top 10 by a non-key column", "SELECT * FROM %s ORDER BY amount DESC, id LIMIT 10")
compare(session, "GROUP BY a non-key column",
  "SELECT region, count(*), sum(amount), avg(amount) FROM %s GROUP BY region ORDER BY region")

collectgarbage()
local baseline = resident_mb()
stream(session, ROWS, baseline)
add_rows(ROWS, 10 * ROWS)
stream(session, 10 * ROWS, baseline)

session:close()
engine:close()
server:stop()
