local Campaign = require "spec.differential.campaign"

describe("random joins over tables of very unequal sizes", function()
  it("give PostgreSQL's answer under every rule", function()
    local campaign, faults = Campaign.new(true), {}
    finally(function() campaign:close() end)
    local totals = campaign:run { seed = 1, count = 240, shrink = 3, on_fault = function(text)
      faults[#faults + 1] = text
    end }
    assert.same({}, faults)
    assert.is_true(totals.with_rows > totals.queries / 3)
    for _, rule in ipairs { "push_filters", "pre_aggregate" } do
      assert.is_true((totals.features["rule " .. rule] or 0) >= 3, rule)
    end
  end)
end)
