-- A sharded point read in one nginx: engine:query beside pgmoon with the shard picked by hand.
local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local PGMOON = os.getenv("PGMOON")
if not (PGMOON and io.open(PGMOON .. "/pgmoon/init.lua")) then
  print("point read in nginx: not run, since PGMOON does not name a copy of github.com/leafo/pgmoon")
  return
end

local ROWS, CLIENTS, ROUNDS, SECONDS, TARGET = 100000, 32, tonumber(os.getenv("ROUNDS")) or 7, 2, 1.3
local WORKERS = tonumber(os.getenv("WORKERS") or process.run({ "nproc" }).stdout)

local RULES = [[
dataSources:
  ds_0: {url: "%s", maxPoolSize: %d}
  ds_1: {url: "%s", maxPoolSize: %d}
rules:
- !SHARDING
  tables:
    account:
      actualDataNodes: ds_${0..1}.account
      databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}
  shardingAlgorithms:
    by_id: {type: INLINE, props: {algorithm-expression: "ds_${id %% 2}"}}
]]

local HANDLERS = [[
  package.path = %q .. "/?.lua;" .. package.path
  local cjson, pgmoon = require "cjson", require "pgmoon"
  local ROWS, shards, SQL = %d, {}, "SELECT id, name, balance FROM account WHERE id = "
  for i, source in ipairs(engine.rules.sources) do
    shards[i - 1] = {
      host = source.host, port = source.port, database = source.database, user = source.user,
      password = source.password, pool_size = source.pool.size,
    }
  end
  local function by_hand(id, ...)
    local pg = pgmoon.new(shards[id %% 2])
    assert(pg:connect())
    local rows = assert(pg:query(...))
    assert(pg:keepalive())
    return rows
  end
  local reads = {
    pgmoon_literal = function(id) return by_hand(id, SQL .. id) end,
    -- pgmoon sends a number as numeric, which would not use the index.
    pgmoon_parameter = function(id) return by_hand(id, SQL .. "$1::int", id) end,
    moonshard = function(id) return assert(engine:query(SQL .. "$1", id)) end,
  }
  function serve(case)
    local id = math.random(ROWS)
    local row = reads[case](id)[1]
    assert(row.id == id)
    ngx.print(cjson.encode(row))
  end
]]

local CASES = { "pgmoon_literal", "pgmoon_parameter", "moonshard" }

local database = postgres.shared()
local urls = {}
for shard = 0, 1 do
  local name = database:fresh_database()
  database:query(name, "CREATE TABLE account (id int PRIMARY KEY, name text, balance int)")
  database:query(name, ("INSERT INTO account SELECT i, md5(i::text), i FROM generate_series(%d, %d, 2) i"):format(
    shard, ROWS))
  database:query(name, "VACUUM ANALYZE account")
  urls[shard] = database:url(name)
end

local port = nginx.free_port()
local server = nginx.start {
  workers = WORKERS,
  rules = RULES:format(urls[0], CLIENTS, urls[1], CLIENTS),
  init = HANDLERS:format(PGMOON, ROWS),
  http = ([[
    lua_shared_dict moonshard_metrics 1m;
    server {
      listen 127.0.0.1:%d reuseport;
      keepalive_requests 100000000;
      location / { content_by_lua_block { serve(ngx.var.uri:sub(2)) } }
    }]]):format(port),
}

local function cpu_microseconds_below(parent)
  local total = 0
  for child in process.read_file(("/proc/%d/task/%d/children"):format(parent, parent)):gmatch "%d+" do
    local is_alive, figures = pcall(process.read_file, "/proc/" .. child .. "/schedstat")
    if is_alive and figures then total = total + figures:match "%d+" / 1000 end
  end
  return total
end

local postmaster = tonumber(process.read_file(database.directory .. "/data/postmaster.pid"):match "%d+")

local function measure(case)
  local worker, backends = cpu_microseconds_below(server:master()), cpu_microseconds_below(postmaster)
  local report = process.run({
    "wrk", "-t1", "-c" .. CLIENTS, "-d" .. SECONDS, "--timeout", "30", ("http://127.0.0.1:%d/%s"):format(port, case),
  }).stdout
  local requests = tonumber(report:match "(%d+) requests in")
  assert(requests and not report:find "Non%-2xx" and not report:find "Socket errors", report .. server:log():sub(-2000))
  return {
    rate = tonumber(report:match "Requests/sec: *(%S+)"),
    worker = (cpu_microseconds_below(server:master()) - worker) / requests,
    server = (cpu_microseconds_below(postmaster) - backends) / requests,
  }
end

local rounds = {}

local function median(figure_of)
  local figures = {}
  for i, round in ipairs(rounds) do figures[i] = figure_of(round) end
  table.sort(figures)
  return figures[math.ceil(#figures / 2)]
end

-- Round 0 opens the connections and warms the JIT compiler.
for round = 0, ROUNDS do
  rounds[round] = {}
  for _, case in ipairs(CASES) do rounds[round][case] = measure(case) end
end
server:stop()

print(("point read in nginx, %d workers, %d clients; CPU time is per request"):format(WORKERS, CLIENTS))
for _, case in ipairs(CASES) do
  local function figure(name) return median(function(round) return round[case][name] end) end
  print(("  %-18s %8.0f /s   worker %6.1f us   PostgreSQL %6.1f us"):format(
    case, figure "rate", figure "worker", figure "server"))
end
for i = 1, 2 do
  local case = CASES[i]
  local rate = median(function(round) return round.moonshard.rate / round[case].rate end)
  local cpu = median(function(round)
    return (round[case].worker + round[case].server) / (round.moonshard.worker + round.moonshard.server)
  end)
  print(("  against %-17s %.2fx the requests per CPU second, %.2fx per second  target %gx: %s"):format(
    case, cpu, rate, TARGET, rate >= TARGET and "met" or "MISSED"))
end
