local trust = require "moonshard.exec.trust"

describe("a check that is about to expire", function()
  it("sends a few statements to renew it, and lets the others use it for the rest of its second", function()
    local renewing = {}
    for tick = 1, 11000 do
      local age = tick / 10000
      if not trust.is_usable(0, age) then
        assert.is_false(trust.holds(0, age), "the long path would not check again")
        if age < 1 then table.insert(renewing, age) end
      else
        assert.is_true(age < 1)
      end
    end
    assert.near(0.9, renewing[1], 0.001)
    assert.near(20, #renewing, 1)
  end)

  it("is of no use once it has been withdrawn", function()
    for _ = 1, 2 do
      assert.is_false(trust.is_usable(nil, 5))
      assert.is_false(trust.is_usable(-math.huge, 5))
    end
  end)
end)
