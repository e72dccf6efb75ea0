local campaign = require "spec.stress.crash.campaign"

describe("a transfer between two servers", function()
  it("is whole or absent, whatever breaks during its commit", function()
    local tally = campaign.run { seed = 1, rounds = 12, decisive = true }
    assert.same({}, tally.faults)
    assert.equal(12, tally.acknowledged + tally.failed + tally.unknown + tally.killed)
  end)
end)
