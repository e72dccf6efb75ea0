-- Eight clients on four shards in two databases, through the Lua API, beside `pgbench -M prepared` on one database.
-- ROUNDS and ROUND_SECONDS set the length, and WORK picks the rows whose name holds that text.
local Engine = require "moonshard.engine"
local config = require "moonshard.config"
local cqueues = require "cqueues"
local host = require "moonshard.standalone.host"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local ROWS, CLIENTS = 100000, 8
local ROUNDS, SECONDS = tonumber(os.getenv "ROUNDS") or 5, tonumber(os.getenv "ROUND_SECONDS") or 2
local WARM_UP_SECONDS = 2
-- Even keys are on ds_0, and odd ones on ds_1.
local RULES = [[
dataSources:
  ds_0: { url: "%s" }
  ds_1: { url: "%s" }
rules:
- !SHARDING
  autoTables:
    account: { shardingStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } } }
    history: { shardingStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } } }
  shardingAlgorithms:
    by_id: { type: MOD, props: { sharding-count: 4 } }
]]
local SETUP = {
  "CREATE TABLE account (id bigint PRIMARY KEY, name text, balance int, score int)",
  "CREATE TABLE history (id bigint NOT NULL, amount int)",
  "INSERT INTO account SELECT g, md5(g::text), 0, g * 7919 % 100003 FROM generate_series(1, " .. ROWS .. ") g",
  "CREATE INDEX account_score ON account (score)",
  "VACUUM ANALYZE account",
}

-- A statement names the key that it takes, and gives or changes one row unless it says otherwise.
local WORK = {
  { name = "point read", target = 0.65, { "SELECT id, name, balance FROM account WHERE id = $1", "id" } },
  { name = "transaction on one shard", target = 0.55,
    { "UPDATE account SET balance = balance + 1 WHERE id = $1", "id" },
    { "SELECT balance FROM account WHERE id = $1", "id" },
    { "INSERT INTO history (id, amount) VALUES ($1, 1)", "id" } },
  { name = "transfer between two sources", target = 0.2,
    { "UPDATE account SET balance = balance - 1 WHERE id = $1", "even" },
    { "UPDATE account SET balance = balance + 1 WHERE id = $1", "odd" } },
  { name = "indexed top 10", target = 0.12,
    { "SELECT id, score FROM account ORDER BY score DESC LIMIT 10", rows = 10 } },
}
local KEYS = {
  id = { script = ("random(1, %d)"):format(ROWS), draw = function() return math.random(ROWS) end },
  even = { script = ("2 * random(1, %d)"):format(ROWS / 2), draw = function() return 2 * math.random(ROWS / 2) end },
  odd = { script = ("2 * random(1, %d) - 1"):format(ROWS / 2),
    draw = function() return 2 * math.random(ROWS / 2) - 1 end },
}

local server = postgres.shared()
local plain = server:fresh_database()
local rules = RULES:format(server:url(server:fresh_database()), server:url(server:fresh_database()))
local engine = Engine.new(config.parse(rules), host, {})
for _, sql in ipairs(SETUP) do
  assert(engine:query(sql))
  server:query(plain, sql)
end

local function script_of(work)
  local settings, statements, is_set = {}, {}, {}
  for i, step in ipairs(work) do
    local key = step[2]
    if key and not is_set[key] then
      settings[#settings + 1], is_set[key] = ("\\set %s %s\n"):format(key, KEYS[key].script), true
    end
    statements[i] = step[1]:gsub("%$1", ":" .. (key or "")) .. ";\n"
  end
  return table.concat(settings) .. (work[2] and "BEGIN;\n%sCOMMIT;\n" or "%s"):format(table.concat(statements))
end

local function pgbench_rate(work)
  local script = os.tmpname()
  process.write_file(script, script_of(work))
  local run = process.run({
    "pgbench", "-n", "-M", "prepared", "-c", CLIENTS, "-T", SECONDS, "-f", script, server:url(plain),
  })
  os.remove(script)
  return assert(tonumber(run.stdout:match("tps = (%S+)")), run.stderr)
end

local function run_steps(work, runner)
  local name, key
  for _, step in ipairs(work) do
    if step[2] ~= name then name, key = step[2], KEYS[step[2]].draw() end
    local rows, message
    if key then rows, message = runner:query(step[1], key) else rows, message = runner:query(step[1]) end
    assert(rows, message)
    assert((rows.affected_rows or #rows) == (step.rows or 1))
  end
  return true
end

---@return number rate
---@return number microseconds of this process's CPU time for each
local function engine_rate(work, seconds)
  local loop, done, started, cpu = cqueues.new(), 0, host.now(), os.clock()
  local function in_transaction(session) return run_steps(work, session) end
  for _ = 1, CLIENTS do
    loop:wrap(function()
      while host.now() < started + seconds do
        if work[2] then assert(engine:transaction(in_transaction)) else run_steps(work, engine) end
        done = done + 1
      end
    end)
  end
  assert(loop:loop())
  return done / (host.now() - started), (os.clock() - cpu) / done * 1e6
end

local function measure(work)
  engine_rate(work, WARM_UP_SECONDS)
  local rounds = {}
  for i = 1, ROUNDS do
    local baseline = pgbench_rate(work)
    local rate, cpu = engine_rate(work, SECONDS)
    rounds[i] = { baseline = baseline, rate = rate, cpu = cpu, share = rate / baseline }
  end
  table.sort(rounds, function(a, b) return a.share < b.share end)
  local median = rounds[math.ceil(ROUNDS / 2)]
  print(("  %-30s %9.0f /s %9.0f /s %7.0f us %6.2f  target %g: %s"):format(work.name, median.baseline, median.rate,
    median.cpu, median.share, work.target, median.share >= work.target and "met" or "MISSED"))
end

print(("%-32s %12s %12s %10s %6s"):format(CLIENTS .. " clients", "one database", "moonshard", "its CPU", "share"))
for _, work in ipairs(WORK) do
  if work.name:find(os.getenv "WORK" or "", 1, true) then measure(work) end
end
