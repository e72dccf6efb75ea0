-- Times 22 analytic queries on four shards in two databases, and on one plain database. LINE_COUNT sets the size.
local fill = require "spec.fixtures.wholesale.fill"
local monotime = require("cqueues").monotime
local queries = require "spec.fixtures.wholesale.queries"
local world = require "spec.support.world"

local lines = tonumber(os.getenv "LINE_COUNT") or 1200000
local w = world.new { rules = "spec/fixtures/wholesale/rules.yaml" }
fill(w, math.floor(lines / 4))

local function milliseconds(run, owner, sql)
  local started = monotime()
  assert(run(owner, sql))
  return (monotime() - started) * 1000
end

-- The better of two runs each, taken in turns so that a noisy machine slows both alike.
local function measure(sql)
  assert(w:same(sql))
  local plain, sharded = math.huge, math.huge
  for _ = 1, 2 do
    plain = math.min(plain, milliseconds(w.reference, w, sql))
    sharded = math.min(sharded, milliseconds(w.session.raw, w.session, sql))
  end
  return plain, sharded
end

local function peak_megabytes()
  local file = assert(io.open "/proc/self/status")
  local kilobytes = file:read("*a"):match "VmHWM:%s*(%d+)"
  file:close()
  return kilobytes / 1024
end

local function report(label, figure, target, is_met)
  print(("%-46s %8s  target %s: %s"):format(label, figure, target, is_met and "met" or "MISSED"))
end

print(("%d lines, in ms\n%-38s %8s %8s %8s"):format(lines, "", "plain", "sharded", "ratio"))
local answered, sum_of_logs, worst = 0, 0, 0
for i, query in ipairs(queries) do
  local ok, plain, sharded = pcall(measure, query[2])
  if ok then
    local ratio = sharded / plain
    answered, sum_of_logs, worst = answered + 1, sum_of_logs + math.log(ratio), math.max(worst, ratio)
    print(("%2d %-35s %8.0f %8.0f %7.1fx"):format(i, query[1], plain, sharded, ratio))
  else
    print(("%2d %-35s FAILED: %s"):format(i, query[1], plain))
  end
end
local mean = math.exp(sum_of_logs / answered)
report("queries answered", answered, #queries, answered == #queries)
report("time against one database, geometric mean", ("%.2fx"):format(mean), "2x", mean <= 2)
report("worst query", ("%.1fx"):format(worst), "8x", worst <= 8)
print(("%-46s %5.0f MB"):format("peak memory of this process", peak_megabytes()))
w:close()
os.exit(answered == #queries)
