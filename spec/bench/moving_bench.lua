-- Times COPY into two shards against psql into one database, and a resharding to three shards against that COPY.
-- ROWS and ROUNDS set the size.
local monotime = require("cqueues").monotime
local moonshard = require "moonshard"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local reshard = require "moonshard.admin.reshard"

local ROWS, ROUNDS = tonumber(os.getenv "ROWS") or 1000000, tonumber(os.getenv "ROUNDS") or 3
local CREATE = "CREATE TABLE item (id bigint PRIMARY KEY, owner int, price numeric, note text)"
local RULES = [[
%s
dataSources: {%s}
rules:
- !SHARDING
  tables: {item: {databaseStrategy: {standard: {shardingColumn: id, shardingAlgorithmName: by_id}}}}
  shardingAlgorithms: {by_id: {type: MOD, props: {sharding-count: %d}}}
]]

local server, folder = postgres.shared(), process.make_folder()
local data = folder .. "/rows.txt"
local file = assert(io.open(data, "w"))
for id = 1, ROWS do file:write(("%d\t%d\t%d.50\ta note about item %d\n"):format(id, id % 9973, id % 500, id)) end
file:close()

local function write_rules(name, databases, count, previous)
  local sources = {}
  for i = 1, count do sources[i] = ("ds_%d: {url: '%s'}"):format(i - 1, server:url(databases[i])) end
  return process.write_file(folder .. "/" .. name, RULES:format(previous or "", table.concat(sources, ", "), count))
end

local function timed(fn, ...)
  server:query("postgres", "CHECKPOINT")
  local started = monotime()
  fn(...)
  return monotime() - started
end

local function load(...)
  local outcome = process.run { "sh", "-c", 'exec "$@" -c "COPY item FROM STDIN" < "$0"', data, ... }
  assert(outcome.status == 0, outcome.stderr)
end

local function play_round()
  local databases = {}
  for i = 1, 4 do databases[i] = server:fresh_database() end
  local old, plain = write_rules("old.yaml", databases, 2), databases[4]
  server:query(plain, CREATE)
  assert(process.run({ "build/moonshard", "run", old, "-c", CREATE }).status == 0)
  local seconds = { psql = timed(load, server.bin .. "/psql", "-X", server:url(plain)) }
  seconds.copy = timed(load, "build/moonshard", "run", old)
  local engine = assert(moonshard.load(write_rules("new.yaml", databases, 3, "previous: old.yaml")))
  local options = { say = function() end, progress = function() end, no_switch = true }
  seconds.reshard = timed(reshard.run, engine, options)
  options.no_switch = nil
  reshard.run(engine, options)
  assert(engine:query("SELECT count(*) FROM item")[1].count == ROWS)
  engine:close()
  for _, database in ipairs(databases) do server:query("postgres", ("DROP DATABASE %s (FORCE)"):format(database)) end
  return seconds
end

local rounds = {}
for i = 1, ROUNDS do rounds[i] = play_round() end
process.remove_folder(folder)

local function median(value_of)
  local values = {}
  for i, round in ipairs(rounds) do values[i] = value_of(round) end
  table.sort(values)
  return values[math.ceil(#values / 2)]
end

local function report(title, name, baseline, at_most)
  local seconds = median(function(round) return round[name] end)
  local ratio = baseline and median(function(round) return round[name] / round[baseline] end)
  local verdict = ratio and ("  %.2f times the time of %s; at most %g: %s")
    :format(ratio, baseline, at_most, ratio <= at_most and "met" or "MISSED")
  print(("  %-40s %6.2f s %10.0f rows/s%s"):format(title, seconds, ROWS / seconds, verdict or ""))
end

print(("moving %d rows"):format(ROWS))
report("psql into one database", "psql")
report("COPY into two shards", "copy", "psql", 1.25)
report("resharding: copy, index and compare", "reshard", "copy", 3)
