-- The long crash test: build/moonshard lua spec/stress/crash/run.lua [ROUNDS [SEED]]
local campaign = require "spec.stress.crash.campaign"

local rounds, seed = tonumber(arg[1] or 500), tonumber(arg[2] or 1)
local tally = campaign.run { rounds = rounds, seed = seed }
print(("seed %d: %d rounds, from %d combinations of route, step and fault"):format(seed, rounds, tally.trials))
print(("%d acknowledged, %d failed, %d unknown (08007), %d killed; %d transfers beside them"):format(
  tally.acknowledged, tally.failed, tally.unknown, tally.killed, tally.bystanders))
print(("the test's own recovery committed %d branches and rolled back %d"):format(tally.committed, tally.rolled_back))
print(tally.faults[1] and table.concat(tally.faults, "\n") or "no fault")
os.exit(tally.faults[1] and 1 or 0)
