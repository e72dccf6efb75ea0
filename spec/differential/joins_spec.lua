local Campaign = require "spec.differential.campaign"

describe("random joins over tables of very unequal sizes", function()
  it("give PostgreSQL's answer under every rule", function()
    local campaign, faults = Campaign.new(true), {}
    finally(function() campaign:close() end)
    local totals = campaign:run { seed = 1, count = 180, shrink = 3, on_fault = function(text)
      faults[#faults + 1] = text
    end }
    assert.same({}, faults)
    assert.is_true(totals.with_rows > totals.queries / 3)
    for _, feature in ipairs {
      "rule pre_aggregate", "rule deduplicate", "rule push_colocated_subqueries", "sent keys", "sent a small side",
    } do
      assert.is_true((totals.features[feature] or 0) >= 3, feature)
    end
  end)
end)
