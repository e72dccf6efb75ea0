local campaign = require "spec.stress.history.campaign"

describe("many clients in several processes", function()
  it("get one PostgreSQL's answers, through kills, crashes and pauses", function()
    local faults = { "kill-worker", "crash-server", "pause-worker" }
    local tally = campaign.run { faults = faults, rounds = #faults, round_seconds = 1, least = 40, stall = 60 }
    assert.same({}, tally.anomalies)
    for _, name in ipairs { "transfers", "broadcast", "queue" } do assert.is_number(tally.acknowledged[name], name) end
  end)

  it("lose, repeat and misplace nothing in a resharding whose command, worker and server are killed", function()
    local tally = campaign.run {
      workloads = { "copies", "moves" }, faults = { "reshard-crash" }, rounds = 1, workers = 2, clients = 1,
      duty = 0.3, least = 20, stall = 60,
    }
    assert.same({}, tally.anomalies)
    for _, name in ipairs { "copies", "moves" } do assert.is_number(tally.acknowledged[name], name) end
  end)

  it("are caught in a torn read when consistent reads are off", function()
    local function is_torn(round)
      for _, anomaly in ipairs(round.anomalies) do
        if anomaly.kind == "torn read" then return true end
      end
      return false
    end
    assert.is_true(is_torn(campaign.run {
      props = { "consistent-reads: false" }, workloads = { "transfers" }, faults = { "none" },
      rounds = 50, round_seconds = 0, least = 40, stall = 60, on_round = is_torn,
    }))
  end)
end)
