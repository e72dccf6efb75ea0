local nginx = require "spec.support.nginx"

-- The tests' own PATH stands for any variable that nginx is started with.
local RULES = 'dataSources: {ds: {url: "postgresql://localhost/shop", password: "$${PATH::default}"}}'

describe("the environment in an nginx worker", function()
  local server
  after_each(function() server:stop() end)

  it("is the master's on a reload, without an env directive", function()
    server = nginx.start { rules = RULES }
    assert.same({ false, os.getenv "PATH" }, { server:run(function()
      assert(_G.engine:reload())
      return os.getenv "PATH" ~= nil, _G.engine.rules.sources[1].password
    end) })
  end)

  it("gives no default where the master's was never seen", function()
    server = nginx.start { files = { ["rules.yaml"] = RULES } }
    assert.matches("cannot tell whether the environment variable PATH is set.*init_by_lua", server:run(function()
      return (select(2, require("moonshard").load(_G.ngx.config.prefix() .. "rules.yaml")))
    end))
  end)
end)
