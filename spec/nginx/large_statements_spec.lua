local large = require "spec.support.large_statements"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local TIERS = {
  ["parentheses"] = "finish", ["CASE"] = "finish", ["sums"] = "finish", ["scalar subqueries"] = "gather",
  ["nested WITH"] = "concat",
}

describe("in a coroutine of an nginx worker", function()
  it("1,000 levels are planned, and 20,000 refused", function()
    local server = nginx.start {
      rules = process.read_file "spec/fixtures/rules.yaml",
      files = { ["schema.sql"] = process.read_file "spec/fixtures/schema.sql" },
    }
    finally(function() server:stop() end)

    local function outcome(text)
      return coroutine.wrap(function()
        local plan, _, sqlstate = rawget(_G, "engine"):plan(text)
        return sqlstate or plan.tier
      end)()
    end

    for _, each in ipairs(large.deep) do
      if TIERS[each.name] then
        assert.equal(TIERS[each.name], server:run(outcome, each.sql(1000)), each.name)
        assert.equal("54001", server:run(outcome, each.sql(20000)), each.name)
      end
    end
  end)
end)
