local campaign = require "spec.stress.soak.campaign"

describe("nginx under load, with aborted clients, reloads and a shard's restart", function()
  it("crosses no answer, repeats no id, loses no write and leaks nothing", function()
    local tally = campaign.run { disturbed_seconds = 10, steady_seconds = 4 }
    assert.same({}, tally.faults)
    for _, kind in ipairs(campaign.KINDS) do
      assert.is_number(tally.served[kind], kind)
    end
  end)
end)
