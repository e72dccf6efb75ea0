local Campaign = require "spec.differential.campaign"

describe("random SELECTs", function()
  it("give PostgreSQL's answer in every tier", function()
    local campaign, faults = Campaign.new(), {}
    finally(function() campaign:close() end)
    local totals = campaign:run { seed = 1, count = 300, shrink = 3, on_fault = function(text)
      faults[#faults + 1] = text
    end }
    assert.same({}, faults)
    assert.is_true(totals.with_rows > totals.queries / 2)
    for _, tier in ipairs { "relay", "concat", "ordered", "finish", "gather" } do
      assert.is_true((totals.outcomes[tier] or 0) >= 3, tier)
    end
  end)
end)
