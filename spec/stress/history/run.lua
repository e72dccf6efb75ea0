-- The long history check: build/moonshard lua spec/stress/history/run.lua --help
local argparse = require "argparse"
local campaign = require "spec.stress.history.campaign"
local faults = require "spec.stress.history.faults"
local filter = require("moonshard.util.collections").filter

local EXAMPLES_OF_EACH_KIND = 3
local defaults = campaign.DEFAULTS

local parser = argparse("run.lua", "Runs concurrent clients under faults, and checks what they saw.")
local function number(name, description)
  parser:option("--" .. name, description, tostring(defaults[name:gsub("-", "_")]), tonumber)
end
number("seconds", "How long to go on starting rounds.")
number("seed", "Fixes the operations and the faults.")
number("duty", "The share of each second in which the clients work, to limit the load.")
number("round-seconds", "The length of a round.")
number("workers", "How many processes.")
number("clients", "How many sessions in each process.")
number("pool", "The size of each connection pool.")
number("stall", "The seconds that an operation may take, not counting faults.")
parser:option("--workloads", "Some of: " .. table.concat(defaults.workloads, " ")):args("+")
parser:option("--faults", "Some of: " .. table.concat(defaults.faults, " ")):args("+")
parser:option("--prop", "A prop for the rules, such as 'consistent-reads: false'."):count("*"):target("props")
parser:option("--reshardings", "Play this many rounds, each with a resharding.", nil, tonumber)
local options = parser:parse(arg)
if options.reshardings then
  options.rounds, options.faults = options.reshardings, options.faults or faults.RESHARDINGS
  options.workloads = options.workloads or filter(defaults.workloads, function(name) return name ~= "ddl" end)
end

local function counts(by_name)
  local list = {}
  for name, count in pairs(by_name) do list[#list + 1] = ("%s %d"):format(name, count) end
  table.sort(list)
  return table.concat(list, ", ")
end

local found = {}
function options.on_round(round)
  print(("round %d, %s (%d times): %s; slowest: %s, %.1f s"):format(
    round.number, round.fault, round.outages, counts(round.outcomes), round.slowest.name, round.slowest.seconds))
  local shown = {}
  for _, anomaly in ipairs(round.anomalies) do
    local kind = anomaly.kind
    found[kind], shown[kind] = (found[kind] or 0) + 1, (shown[kind] or 0) + 1
    if shown[kind] <= EXAMPLES_OF_EACH_KIND then print(("  %s: %s"):format(kind, anomaly.text)) end
  end
  io.stdout:flush()
end

local tally = campaign.run(options)
print(("seed %d, acknowledged: %s"):format(options.seed, counts(tally.acknowledged)))
print(next(found) and "FOUND: " .. counts(found) or "no anomaly")
os.exit(next(found) and 1 or 0)
