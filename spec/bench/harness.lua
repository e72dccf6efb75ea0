-- Times several cases in interleaved rounds, so that a noisy machine slows all alike, and reports their medians.
--
--   local ns = harness.compare("point SELECT", {
--     { name = "parse", run = function(count) for _ = 1, count do ... end end },   -- the first is the baseline
--     { name = "plan", run = ..., at_least = 5 },                                  -- times as fast as the baseline
--   })
local monotime = require("cqueues").monotime

local harness = {}

local ROUNDS = 9
local ROUND_SECONDS = 0.05

local function time(case, count)
  collectgarbage()
  local started = monotime()
  case.run(count)
  return monotime() - started
end

-- Doubling the count until a round is long enough also lets the JIT compile the case.
local function calibrate(case, seconds)
  local count = 1
  case.run(count)
  while time(case, count) < seconds do count = count * 2 end
  return count
end

local function median(samples)
  local sorted = { unpack(samples) }
  table.sort(sorted)
  return sorted[math.ceil(#sorted / 2)]
end

-- Prints a table and returns the nanoseconds per operation and the speed-ups over the baseline, both by case name.
-- `options` may set `rounds` and `seconds` (the least length of a round).
function harness.compare(title, cases, options)
  options = options or {}
  local counts, samples, speedups = {}, {}, {}
  for i, case in ipairs(cases) do
    counts[i], samples[i], speedups[i] = calibrate(case, options.seconds or ROUND_SECONDS), {}, {}
  end
  for round = 1, options.rounds or ROUNDS do
    for i, case in ipairs(cases) do
      samples[i][round] = time(case, counts[i]) / counts[i] * 1e9
      speedups[i][round] = samples[1][round] / samples[i][round]
    end
  end

  print(title)
  local nanoseconds, ratios = {}, {}
  for i, case in ipairs(cases) do
    local each, ratio = median(samples[i]), median(speedups[i])
    nanoseconds[case.name], ratios[case.name] = each, ratio
    local verdict = case.at_least
      and ("  target %gx: %s"):format(case.at_least, ratio >= case.at_least and "met" or "MISSED")
    print(("  %-36s %12.1f ns %12.0f /s %8.2fx%s"):format(case.name, each, 1e9 / each, ratio, verdict or ""))
  end
  return nanoseconds, ratios
end

return harness
