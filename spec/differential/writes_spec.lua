local Campaign = require "spec.differential.writes.campaign"

describe("random writes", function()
  it("do as PostgreSQL does, and leave each row on its node", function()
    local campaign, faults = Campaign.new(), {}
    finally(function() campaign:close() end)
    local totals = campaign:run { seed = 1, count = 210, shrink = 3, on_fault = function(text)
      faults[#faults + 1] = text
    end }
    assert.same({}, faults)
    assert.is_true(totals.outcomes.rows > totals.writes / 4)
    assert.is_true(totals.outcomes["declined 0A000"] < totals.writes / 8)
  end)
end)
