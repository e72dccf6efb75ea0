-- The history checker: runs rounds of concurrent work, each under one kind of fault, and judges what was recorded.
-- The seed fixes each client's operations and the faults. How they interleave is up to the machine.
local Cluster = require "spec.stress.history.cluster"
local Round = require "spec.stress.history.round"
local faults = require "spec.stress.history.faults"
local host = require "moonshard.standalone.host"
local seeded = require "spec.stress.random"
local workloads = require "spec.stress.history.workloads"

local campaign = {}

-- run.lua explains these. `least` is how many operations each worker runs, however slow the machine.
campaign.DEFAULTS = {
  seed = 1, seconds = 60, round_seconds = 10, duty = 1, workers = 3, clients = 2, pool = 10, stall = 10, least = 0,
  workloads = workloads.NAMES, faults = faults.NAMES, props = {},
}

local function is_excused(op, fault)
  for _, pattern in ipairs(fault.excuses) do
    if op.outcome:find(pattern) then return true end
  end
  return op.is_expected or op.is_in_transaction and (fault.excuses_in_transactions or {})[op.outcome]
end

local function seconds_outside_outages(op, outages)
  local seconds = op.ended - op.started
  for _, outage in ipairs(outages) do
    seconds = seconds - math.max(0, math.min(op.ended, outage.ended) - math.max(op.started, outage.started))
  end
  return seconds
end

-- No operation may fail or wait where one PostgreSQL would not have.
local function check_progress(round, fault, report)
  if round.stuck then report("stall", nil, "%s", round.stuck) end
  for _, op in ipairs(round.ops) do
    if op.outcome and op.outcome ~= "ok" and not is_excused(op, fault) then
      report(op.outcome == "40P01" and "needless deadlock" or "needless " .. op.outcome, op, "%s, in %s",
        op.message, op.sql or "a stream")
    end
    if op.ended and seconds_outside_outages(op, round.outages) > round.options.stall then
      report("stall", op, "it took %.1f s", op.ended - op.started)
    end
  end
end

local function judge(round, fault, report)
  check_progress(round, fault, report)
  if fault.finish then fault.finish(round, report) end
  for _, workload in ipairs(round.cluster.workloads) do
    local own = {}
    for _, op in ipairs(round.ops) do
      if op.workload == workload.name then own[#own + 1] = op end
    end
    workload.check(own, round.cluster, report)
  end
end

local function play_round(cluster, random, options, tally)
  tally.rounds = tally.rounds + 1
  local name = options.faults[(tally.rounds - 1) % #options.faults + 1]
  local fault = assert(faults[name], "there is no fault named " .. name)
  cluster:reset()
  if fault.prepare then fault.prepare(cluster, random) end
  local round = Round.run(cluster, fault, random, options)
  cluster:settle()
  local summary = {
    number = tally.rounds, fault = name, outages = #round.outages, outcomes = {}, anomalies = {},
    slowest = { name = "none", seconds = 0 },
  }
  for _, op in ipairs(round.ops) do
    local outcome = op.outcome or "killed"
    summary.outcomes[outcome] = (summary.outcomes[outcome] or 0) + 1
    if op.ended and op.ended - op.started > summary.slowest.seconds then
      summary.slowest = { name = op.name, seconds = op.ended - op.started }
    end
    if outcome == "ok" then tally.acknowledged[op.workload] = (tally.acknowledged[op.workload] or 0) + 1 end
  end
  judge(round, fault, function(kind, op, format, ...)
    local subject = op and ("%s %d%s: "):format(op.name, op.id, op.form and " (" .. op.form .. ")" or "") or ""
    local anomaly = { kind = kind, text = subject .. format:format(...) }
    table.insert(summary.anomalies, anomaly)
    table.insert(tally.anomalies, anomaly)
  end)
  return summary
end

-- Plays `options.rounds` rounds, or else for `options.seconds`. `options.on_round(summary)` may return true to stop.
-- Returns { rounds, anomalies = { { kind, text } }, acknowledged = counts by workload }.
function campaign.run(options)
  setmetatable(options, { __index = campaign.DEFAULTS })
  local cluster = Cluster.open(workloads.load(options.workloads), options)
  local tally, random = { rounds = 0, anomalies = {}, acknowledged = {} }, seeded(options.seed)
  local deadline = host.now() + options.seconds
  local ok, failure = xpcall(function()
    repeat
      local summary = play_round(cluster, random, options, tally)
      if options.on_round and options.on_round(summary) then return end
    until tally.rounds == options.rounds or not options.rounds and host.now() > deadline
  end, function(raised) return debug.traceback(tostring(raised)) end)
  cluster:close()
  assert(ok, failure)
  return tally
end

return campaign
