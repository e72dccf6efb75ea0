-- The price of consistent reads: small scatter reads and cross-source commits, with `consistent-reads` on and off.
-- ROUNDS and ROUND_SECONDS are optional. Readers and writers each have a process: consistency_load.lua.
local host = require "moonshard.standalone.host"
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local ROUNDS, SECONDS = tonumber(os.getenv "ROUNDS" or 5), tonumber(os.getenv "ROUND_SECONDS" or 2)
local ACCOUNTS, WARM_UP_SECONDS = 100, 1
local RULES = [[
dataSources:
  ds_0: { url: "%s" }
  ds_1: { url: "%s" }
props: { consistent-reads: %s }
rules:
- !SHARDING
  autoTables:
    account: { shardingStrategy: { standard: { shardingColumn: id, shardingAlgorithmName: by_id } } }
  shardingAlgorithms:
    by_id: { type: MOD, props: { sharding-count: 4 } }
]]

local server, folder = postgres.shared(), process.make_folder()
local urls = { server:url(server:fresh_database()), server:url(server:fresh_database()) }
local rules = {
  on = process.write_file(folder .. "/on.yaml", RULES:format(urls[1], urls[2], true)),
  off = process.write_file(folder .. "/off.yaml", RULES:format(urls[1], urls[2], false)),
}
local engine = assert(moonshard.load(rules.on))
assert(engine:query("CREATE TABLE account (id int PRIMARY KEY, balance int NOT NULL)"))
assert(engine:query(("INSERT INTO account SELECT g, 0 FROM generate_series(0, %d) g"):format(ACCOUNTS - 1)))

-- Runs the loads side by side. Returns { rate, torn } for each, by its name.
local function measure(prop, loads)
  assert(engine:query("VACUUM ANALYZE account"))
  local start, children, results = host.now() + WARM_UP_SECONDS, {}, {}
  for _, load in ipairs(loads) do
    children[load] = process.start {
      "build/moonshard", "lua", "spec/bench/consistency_load.lua", rules[prop], load, ACCOUNTS, start, SECONDS,
    }
  end
  for load, wait in pairs(children) do
    local outcome = wait()
    assert(outcome.status == 0, outcome.stderr)
    local done, torn = outcome.stdout:match "(%d+)\t(%d+)"
    results[load] = { rate = done / SECONDS, torn = tonumber(torn) }
  end
  return results
end

local function compare(title, loads, target)
  local rounds, torn = {}, { on = 0, off = 0 }
  for i = 1, ROUNDS do
    rounds[i] = { off = measure("off", loads), on = measure("on", loads) }
    for prop, results in pairs(rounds[i]) do torn[prop] = torn[prop] + results.reads.torn end
  end
  print(title)
  for _, load in ipairs(loads) do
    local function ratio(round) return round.on[load].rate / round.off[load].rate end
    table.sort(rounds, function(a, b) return ratio(a) < ratio(b) end)
    local median = rounds[math.ceil(ROUNDS / 2)]
    print(("  %-8s off %8.0f /s   on %8.0f /s %8.2fx  target %gx: %s"):format(load, median.off[load].rate,
      median.on[load].rate, ratio(median), target, ratio(median) >= target and "met" or "MISSED"))
  end
  print(("  torn reads: %d with the prop off, %d with it on"):format(torn.off, torn.on))
  assert(torn.on == 0, "a consistent read was torn")
end

compare("scatter reads, with no commit running", { "reads" }, 0.65)
compare("scatter reads and cross-source commits, both at full speed", { "reads", "commits" }, 0.4)
engine:close()
process.remove_folder(folder)
