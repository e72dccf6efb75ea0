local nginx = require "spec.support.nginx"
local postgres = require "spec.support.postgres"
local shop = require "spec.support.shop"

describe("a request that is stopped while closures refer to its stack", function()
  it("keeps that stack, which no later request is given", function()
    local rules = shop.new({ postgres.shared(), postgres.shared() }, "maxPoolSize: 1")
    local server = nginx.start { rules = rules, init = "kept = {}" }
    finally(function() server:stop() end)
    server:begin(function()
      assert(engine:query("SELECT 1"))
      local own = "the first request's"
      function kept.read() return own end
      ngx.exit(200)
    end):response()
    assert.equal("the first request's", server:run(function() return tostring(kept.read()) end))
  end)
end)
